"""Many clients of all dialects at once, some of which misbehave. Each must get its reply as if alone."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil

from bench.common import COUNT, FILE, print_table, threads_option
from bench.server import Client, chunks_of, serving

_CHAT = "/v1/chat/completions"
_KINDS = {"whole": 3, "stream": 3, "leave midway": 1, "leave at once": 1, "malformed": 1, "too long": 1}
_ANSWERED = ("whole", "stream", "leave midway")
_WORDS = ["river", "stone", "violin", "garden", "winter", "market", "engine", "letter", "harbour", "candle"]


class _Dialect(NamedTuple):
    path: str
    body: Callable[[dict[str, Any]], dict[str, Any]]
    """From a chat completion's."""
    whole: Callable[[Any], str]
    chunk: Callable[[Any], str]


def _renamed(**names: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda body: {names.get(name, name): value for name, value in body.items()}


def _for_anthropic(body: dict[str, Any]) -> dict[str, Any]:
    system, *messages = body["messages"]
    return body | {"system": system["content"], "messages": messages}


def _for_ollama(body: dict[str, Any]) -> dict[str, Any]:
    options = {"num_predict": body["max_tokens"], "seed": body["seed"]}
    return {"messages": body["messages"], "stream": body["stream"], "options": options}


_DIALECTS = {
    "OpenAI chat": _Dialect(
        _CHAT,
        dict,
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda chunk: chunk["choices"][0]["delta"].get("content", ""),
    ),
    "OpenAI responses": _Dialect(
        "/v1/responses",
        _renamed(messages="input", max_tokens="max_output_tokens"),
        lambda reply: "".join(
            item["content"][0]["text"] for item in reply["output"] if item["type"] == "message"
        ),
        lambda chunk: chunk["delta"] if chunk["type"] == "response.output_text.delta" else "",
    ),
    "Anthropic": _Dialect(
        "/v1/messages",
        _for_anthropic,
        lambda reply: "".join(block.get("text", "") for block in reply["content"]),
        lambda chunk: chunk.get("delta", {}).get("text", ""),
    ),
    "Ollama": _Dialect("/api/chat", _for_ollama, *[lambda reply: reply["message"]["content"]] * 2),
    "llama-server": _Dialect(
        "/completion", _renamed(max_tokens="n_predict"), *[lambda reply: reply["content"]] * 2
    ),
}


class Soak:
    """On the CPU a reply does not depend on what shares its steps, so any text of another would show."""

    def __init__(self, client: Client, context: int, questions: int, seed: int = 0) -> None:
        self._client, self._context, self._random = client, context, random.Random(seed)
        systems = [self._words(count) for count in (2, context // 32, context // 12)]
        self._bodies: list[dict[str, Any]] = [
            {
                "messages": [
                    {"role": "system", "content": self._random.choice(systems)},
                    {"role": "user", "content": f"Write about {self._words(self._random.randint(1, 12))}."},
                ],
                "max_tokens": self._random.randint(4, 48),
                "seed": number,
            }
            for number in range(questions)
        ]
        alone = (client.ask(_CHAT, body | {"cache_prompt": False})[1] for body in self._bodies)
        self._replies = [reply["choices"][0]["message"]["content"] for reply in alone]
        self._prompts = [client.ask("/apply-template", body)[1]["prompt"] for body in self._bodies]
        self.answered = Counter[str]()
        """How many replies of each dialect were compared."""
        assert len(set(self._replies)) > questions / 2, "the replies are too alike to tell apart"

    def _words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=count))

    def run(self, requests: int, clients: int) -> Counter[str]:
        """Count the outcomes. A wrong one raises AssertionError."""
        kinds = self._random.choices(list(_KINDS), list(_KINDS.values()), k=requests)
        numbers = [self._random.randrange(len(self._bodies)) for _ in kinds]
        names = self._random.choices(list(_DIALECTS), k=requests)
        with ThreadPoolExecutor(clients) as pool:
            results = list(pool.map(self._request, kinds, numbers, names))
        self.answered.update(name for name, result in zip(names, results, strict=True) if result in _ANSWERED)
        outcomes = Counter(results)
        for _ in range(3000):
            levels = self._client.metrics()
            if (
                not levels["requests_processing"]
                + levels["requests_waiting"]
                + levels["kv_cache_usage_ratio"]
            ):
                return outcomes
            time.sleep(0.02)
        raise AssertionError(f"the server has not come to rest: {levels}")

    def _request(self, kind: str, number: int, name: str) -> str:
        dialect = _DIALECTS[name]
        with self._client.sent(dialect.path, self._body(kind, number, dialect)) as connection:
            if kind == "leave at once":
                return kind
            with connection.getresponse() as response:
                if response.status != 200:
                    error = json.load(response)["error"]
                    assert error if name == "Ollama" else error["message"]
                    assert isinstance(error, str) == (name == "Ollama")
                    assert response.status == 429 or (
                        response.status == 400 and kind in ("malformed", "too long")
                    )
                    return f"{kind}: {response.status}"
                if kind == "whole":
                    text = dialect.whole(json.load(response))
                else:
                    text = ""
                    for chunk in chunks_of(response):
                        text += dialect.chunk(chunk)
                        if text and kind == "leave midway":
                            break
        text, want = text.lstrip(), self._replies[number].lstrip()  # a completion keeps its first space
        assert kind in _ANSWERED, f"a request that is {kind} was answered"
        assert text == (want[: len(text)] if kind == "leave midway" else want), (text, want)
        return kind

    def _body(self, kind: str, number: int, dialect: _Dialect) -> Any:
        body: dict[str, Any] = self._bodies[number] | {"stream": kind != "whole"}
        prompt = self._prompts[number]
        if kind == "too long":
            prompt = "many words " * self._context
            body["messages"] = [body["messages"][0], {"role": "user", "content": prompt}]
        if dialect.path == "/completion":
            del body["messages"]
            body["prompt"] = prompt
        body = dialect.body(body)
        if kind == "malformed":
            wrong = {"stream": "yes", "temperature": "hot", "top_p": 7, "best_of": 2, "stop": [1]}
            broken = [json.dumps(body).encode()[: 1 + number], b"\xff\xfe", b"[]", b"[" * 5000]
            choices = [*broken, *(body | {name: value} for name, value in wrong.items())]
            return choices[number % len(choices)]
        return body


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE)
@click.option("--requests", type=COUNT, default=500)
@click.option("--clients", type=COUNT, default=16)
@click.option("-c", "context", type=click.IntRange(min=512), default=1024, help="Small, so that it runs out.")
@threads_option
def main(model: Path, requests: int, clients: int, context: int, threads: int) -> None:
    """Send mixed requests to a server of MODEL, in five rounds, and show its memory after each."""
    outcomes, memory = Counter[str](), []
    with serving(model, "-c", context, "-t", threads, "--device", "cpu") as (client, process):
        soak = Soak(client, context, questions=36)
        for number in range(5):
            outcomes += soak.run(len(range(number, requests, 5)), clients)
            used = psutil.Process(process.pid).memory_info()
            memory.append((used.rss - getattr(used, "shared", 0)) / 2**20)
        totals = client.metrics()
    print_table(["Outcome", "Requests"], sorted(outcomes.items()))
    click.echo()
    print_table(["Dialect", "Replies compared"], sorted(soak.answered.items()))
    click.echo(f"\nAnonymous memory after each round: {', '.join(f'{size:.1f}' for size in memory)} MiB.")
    for name in ("computed_tokens", "cached_tokens", "preemptions"):
        click.echo(f"{name}: {totals[name + '_total']:,.0f}")


if __name__ == "__main__":
    main()
