"""Many clients at once, some of which misbehave. Each reply must equal the one that it gets alone."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import psutil

from bench.common import COUNT, FILE, print_table, threads_option
from bench.server import Client, chunks_of, serving

_CHAT = "/v1/chat/completions"
_KINDS = {"whole": 3, "stream": 3, "leave midway": 1, "leave at once": 1, "malformed": 1, "too long": 1}
_WORDS = ["river", "stone", "violin", "garden", "winter", "market", "engine", "letter", "harbour", "candle"]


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
        assert len(set(self._replies)) > questions / 2, "the replies are too alike to tell apart"

    def _words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=count))

    def run(self, requests: int, clients: int) -> Counter[str]:
        """Count the outcomes. A wrong one raises AssertionError."""
        kinds = self._random.choices(list(_KINDS), list(_KINDS.values()), k=requests)
        numbers = [self._random.randrange(len(self._bodies)) for _ in kinds]
        with ThreadPoolExecutor(clients) as pool:
            outcomes = Counter(pool.map(self._request, kinds, numbers))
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

    def _request(self, kind: str, number: int) -> str:
        with self._client.sent(_CHAT, self._body(kind, number)) as connection:
            if kind == "leave at once":
                return kind
            with connection.getresponse() as response:
                if response.status != 200:
                    assert json.load(response)["error"]["message"]
                    assert response.status == 429 or (
                        response.status == 400 and kind in ("malformed", "too long")
                    )
                    return f"{kind}: {response.status}"
                if kind == "whole":
                    text = json.load(response)["choices"][0]["message"]["content"]
                else:
                    text = ""
                    for chunk in chunks_of(response):
                        text += chunk["choices"][0]["delta"].get("content", "")
                        if text and kind == "leave midway":
                            break
        want = self._replies[number]
        assert kind in ("whole", "stream", "leave midway"), f"a request that is {kind} was answered"
        assert text == (want[: len(text)] if kind == "leave midway" else want), (text, want)
        return kind

    def _body(self, kind: str, number: int) -> Any:
        body = self._bodies[number] | {"stream": kind != "whole"}
        if kind == "too long":
            return body | {"messages": [{"role": "user", "content": "many words " * self._context}]}
        if kind == "malformed":
            wrong = {"messages": [], "temperature": "hot", "top_p": 7, "colour": "red", "stop": [1]}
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
    click.echo(f"\nAnonymous memory after each round: {', '.join(f'{size:.1f}' for size in memory)} MiB.")
    for name in ("computed_tokens", "cached_tokens", "preemptions"):
        click.echo(f"{name}: {totals[name + '_total']:,.0f}")


if __name__ == "__main__":
    main()
