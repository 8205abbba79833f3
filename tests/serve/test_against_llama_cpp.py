"""The samplers, GBNF, routes and flags that are llama.cpp's, beside its library and its server."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import pytest

from bench.server import Client, chunks_of
from quantkit.cli.serve import command
from quantkit.format import open_gguf
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.serve.constraint import Constraints
from quantkit.text.tokenizer import Tokenizer
from tests.commands import root_context
from tests.llama_cpp import CHECKOUT
from tests.runtime.common import ask
from tests.serve.common import CHAT

GRAMMARS = [
    'root ::= [a-z]+ "ing" | "a" root "b"',
    '# A comment\r\nroot ::= (item ("," " "?)?){2,4} "\\x41\\u00e9\\n"\r\nitem ::= [^a-w"\\]\\n-] | | .',
    'root ::= Sum_1 "\\"\\\\"\nSum_1 ::= (\n  "(" Sum_1 ")" |\n  [0-9]{1,2} ""\n) ([-+] Sum_1)*'.replace(
        "_", "-"
    ),
    'root ::= "t" <[300]> !<[2]> [é-ü🙂]* "he"',
]


@pytest.fixture
def apply(llama_cpp, tiny):
    def apply(cases):
        paths = {"library": llama_cpp.library("llama"), "header": llama_cpp.prefix / "include" / "llama.h"}
        request = json.dumps({**paths, "model": tiny, "cases": cases}, default=str)
        script = [sys.executable, "-m", "tests.libllama_samplers"]
        done = subprocess.run(script, input=request, capture_output=True, text=True, cwd=CHECKOUT)
        assert not done.returncode, done.stderr[-2000:]
        return [dict(left) for left in json.loads(done.stdout)]

    return apply


def test_samplers_leave_the_same_logits(apply, tiny):
    tokenizer, rng, cases, ours = Tokenizer(open_gguf(tiny)), np.random.default_rng(0), [], []
    for trial in range(40):
        logits = rng.normal(0, 1 + trial % 5, 512).astype(np.float32)
        words = rng.choice(["the", " to", "e", "\n", "##", "x"], 60, p=[0.4, 0.3, 0.15, 0.03, 0.06, 0.06])
        history = [token for word in words for token in tokenizer.encode(str(word))]
        allowed, window, breakers = trial % 4, (64, 20, 500)[trial % 3], ["\n", "##", " t"][: trial % 5]
        dry = {
            "dry_multiplier": 0.8,
            "dry_base": 1.5,
            "dry_allowed_length": allowed,
            "dry_penalty_last_n": window,
        }
        for name, arguments, stage, options in [
            ("typical", [share := 0.2 + trial / 60, 0], "typ_p", {"typical_p": share}),
            ("xtc", [1.0, 0.03, 0, 0], "xtc", {"xtc_probability": 1, "xtc_threshold": 0.03}),
            ("typical", [0.2, keep := 2 + trial], "typ_p", {"typical_p": 0.2, "min_keep": keep}),
            ("top_p", [0.3, keep], "top_p", {"top_p": 0.3, "min_keep": keep}),
            ("min_p", [0.2, keep], "min_p", {"min_p": 0.2, "min_keep": keep}),
            (
                "xtc",
                [1.0, 0.1, 512 - trial % 3, 0],
                "xtc",
                {"xtc_probability": 1, "min_keep": 512 - trial % 3},
            ),
            ("top_n_sigma", [1.5], "top_n_sigma", {"top_n_sigma": 1.5}),
            ("temp_ext", [0.8, 0.9, 1.5], "temperature", {"dynatemp_range": 0.9, "dynatemp_exponent": 1.5}),
            (
                "dry",
                [*dry.values(), breakers, len(breakers)],
                "dry",
                dry | {"dry_sequence_breakers": breakers},
            ),
            ("infill", [], "infill", {}),
        ]:
            given = logits.copy()
            if name == "infill":  # few candidates, some of which begin others; and any chance of an end
                given[:] = -50
                given[rng.choice([3 + ord("e"), 3 + ord("t"), *range(271, 290)], 6)] = rng.normal(0, 1, 6)
                given[2] = -12 + trial / 5
            cases.append((name, arguments, history, given.tolist()))
            ids, scores = Sampler(Sampling(sequence=(stage,), **options), tokenizer).candidates(
                given, history
            )
            ours.append(dict(zip(ids.tolist(), scores.tolist(), strict=True)))
    changed = set()
    for (name, *_, logits), own, theirs in zip(cases, ours, apply(cases), strict=True):
        if name == "infill":  # it keeps every end, however unlikely, or makes one up
            assert (own.keys() - {0, 2} or {"end"}) == (theirs.keys() - {0, 2} or {"end"})
        else:
            assert own == pytest.approx(theirs, rel=1e-4, abs=1e-5), name
        changed |= {name} if list(own.values()) != logits else set()
    assert len(changed) == 8


def test_grammars_allow_the_same_tokens(apply, tiny):
    tokenizer, rng, cases, ours = Tokenizer(open_gguf(tiny)), np.random.default_rng(0), [], []
    constraints, zeros = Constraints(tokenizer), np.zeros(512, np.float32)
    folder = os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")
    published = sorted(Path(folder).parent.glob("grammars/*.gbnf")) if folder else []
    # llama.cpp takes control tokens for their spelling, and bytes that UTF-8 never has, but no NUL.
    compared = set(range(3 + 1, 3 + 128)) | set(range(3 + 256, 512))
    for grammar in [*GRAMMARS, *(path.read_text(encoding="utf-8") for path in published)]:
        first = constraints.of_gbnf(grammar)
        for _ in range(3):
            constraint, history = first.copy(), []
            while len(history) < 20:
                allowed = set(np.flatnonzero(constraint.masked(zeros) == 0).tolist())
                assert [constraint.allows(token) for token in (2, 100, 300)] == [
                    t in allowed for t in (2, 100, 300)
                ]
                cases.append(("grammar", [grammar, "root"], list(history), zeros.tolist()))
                ours.append(allowed & (compared | {2}))
                if not (choices := sorted(allowed & compared)):
                    break
                history.append(int(rng.choice(choices)))
                if constraint.accept(history[-1]):
                    break
    for case, own, theirs in zip(cases, ours, apply(cases), strict=True):
        assert own == theirs.keys() & (compared | {2}), case[1:3]


def test_a_reply_keeps_to_its_grammar(start):
    body = {"messages": ask("Hi"), "grammar": 'root ::= [a-c]{2} "ing" | "<" root ">"', "n": 6, "seed": 0}
    body |= {"temperature": 9, "min_p": 0}
    texts = {choice["message"]["content"] for choice in start().ask(CHAT, body)[1]["choices"]}
    assert len(texts) > 1
    assert all(re.fullmatch("<*[a-c]{2}ing>*", text) and text.count("<") == text.count(">") for text in texts)


@pytest.fixture
def peer(llama_cpp, coder):
    if not (program := llama_cpp.prefix / "bin" / "llama-server").exists():
        pytest.skip("this llama.cpp has no llama-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    flags = f"--host 127.0.0.1 --port {client.port} -c 8192 -np 1 -t 1 --offline --no-warmup".split()
    with subprocess.Popen(
        [program, "-m", coder, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if client.ask("/health")[0] == 200:
                        break
                time.sleep(0.05)
            yield client
        finally:
            process.kill()


def test_llama_servers_routes_give_the_same(start, coder, peer):
    def same(path, body, *fields):
        own, theirs = (one.ask(path, body)[1] for one in (client, peer))
        assert {field: own[field] for field in fields} == {field: theirs[field] for field in fields}
        return own, theirs

    client, greedy = start(coder, 8192), {"temperature": 0, "n_predict": 6, "grammar": "root ::= [a-z ]*"}
    facts = (
        "content",
        "prompt",
        "stop",
        "stop_type",
        "stopping_word",
        "tokens_evaluated",
        "tokens_predicted",
    )
    own, theirs = same("/completion", greedy | {"prompt": ["the", 300], "n_probs": 2}, *facts)
    assert own.keys() >= theirs.keys()
    assert own["timings"].keys() >= theirs["timings"].keys()
    assert own["completion_probabilities"][0].keys() == theirs["completion_probabilities"][0].keys()
    stopped, _ = same("/completion", greedy | {"prompt": ["the", 300], "stop": [own["content"][3:5]]}, *facts)
    assert stopped["stop_type"] == "word"
    with client.sent("/completion", greedy | {"prompt": ["the", 300], "stream": True}) as connection:
        chunks = list(chunks_of(connection.getresponse()))
    assert (
        client.ask("/detokenize", {"tokens": [t for one in chunks for t in one["tokens"]]})[1]["content"]
        == own["content"]
    )

    gap = {
        "input_prefix": "a <|im_end|>",
        "input_suffix": "z",
        "input_extra": [{"filename": "f", "text": "t"}],
    }
    same("/infill", greedy | gap | {"prompt": "b"}, *facts)
    picked = {"prompt": "a", "response_fields": ["content", "generation_settings/n_predict", "absent"]}
    assert dict.__eq__(*same("/completion", greedy | picked))
    for messages in (ask("Hi"), [*ask("Hi"), {"role": "assistant", "content": "2+2="}]):
        same("/apply-template", {"messages": messages}, "prompt")
    own, theirs = same("/props", None, "chat_template", "bos_token", "eos_token", "is_sleeping")
    assert own["default_generation_settings"]["n_ctx"] == theirs["default_generation_settings"]["n_ctx"]
    own, theirs = same("/completion", {"prompt": [5] * 9000})
    assert [own["error"][key] for key in ("code", "type")] == [
        theirs["error"][key] for key in ("code", "type")
    ]


def test_a_gap_in_other_dialects_and_in_a_small_context(start, coder, prompts):
    client, fields = start(coder, 64), {"prompt": "a", "suffix": "z", "n_predict": 0, "stream": False}
    assert client.ask("/v1/completions", fields)[0] == client.ask("/api/generate", fields)[0] == 200
    assert [prompt[-5:] for prompt in prompts] == [[507, 3 + ord("a"), 508, 3 + ord("z"), 509]] * 2
    gap = {"input_prefix": [*range(100, 200)], "input_suffix": [*range(200, 300)], "n_predict": 1}
    assert client.ask("/infill", gap)[0] == 200
    assert prompts[-1] == [507, *range(155, 200), 508, *range(200, 215), 509]
    assert "no fill-in-the-middle" in start().ask("/v1/completions", fields)[1]["error"]["message"]


def test_every_flag_of_llama_server_is_known(llama_cpp):
    """With its value, if it takes one: that must never be taken for a model."""
    if (llama_cpp.prefix / "bin" / "llama-server").exists():
        lines = re.findall(
            r"^(-{1,2}\w.*?)(?: {2,}(?!-| ).*)?$", llama_cpp.run("llama-server", "--help").stdout, re.M
        )
    else:
        lines = []
    if folder := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS"):
        with suppress(OSError):
            lines += re.findall(
                r"^\| `(-.*?)` \|", (Path(folder).parent / "tools/server/README.md").read_text("utf-8"), re.M
            )
    if not lines:
        pytest.skip("there is neither a llama-server nor its source")
    for line in lines:
        names, value = re.fullmatch(r"((?:-[\w.-]+(?:, +)?)+) ?(.*)", line).groups()
        word = "on" if "on" in re.findall(r"\w+", value) else "VALUE"
        for flag in set(re.split(", +", names)) - {"-h", "--help"}:
            try:
                own, _ = command.sorted_out(
                    click.Context(command, root_context()), [flag, *[word] * bool(value), "MODEL"]
                )
            except click.UsageError as error:
                own = ["MODEL"] if "is not supported" in error.message else [error.message]
            assert own in (["MODEL"], [own[0], *[word] * bool(value), "MODEL"]), line
            assert own[0] != word, line
            if own[0] != "MODEL":  # it is one of our options
                option = next(one for one in command.params if own[0] in one.opts + one.secondary_opts)
                assert option.is_flag != bool(value), line
