"""Drafts change nothing that a client gets, but the timings."""

from concurrent.futures import ThreadPoolExecutor

from quantkit.runtime.options.drafting import Drafting
from tests.runtime.drafts import HEADS, Clock, write_guessable
from tests.serve.common import TEXT

REQUESTS = [
    {"temperature": 0, "logprobs": 2, "presence_penalty": 0.5},
    {"temperature": 0.3, "seed": 4, "stop": ["ea"], "repeat_penalty": 1.2},
    {"temperature": 0, "grammar": "root ::= [a-z ]+", "ignore_eos": False},
]


def test_replies_at_once_are_those_without_drafts(start, tmp_path, monkeypatch):
    path = write_guessable(HEADS["qwen35"], tmp_path / "m.gguf")
    Clock(monkeypatch)

    def replies(types):
        client = start(path, settings={"drafting": Drafting(types=types)})
        bodies = [{"prompt": "the rain", "max_tokens": 60, "ignore_eos": True} | own for own in REQUESTS]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda body: client.ask(TEXT, body)[1], bodies))

    plain, drafted = replies("none"), replies(None)
    assert all("choices" in reply for reply in plain), plain
    assert [reply["choices"] for reply in drafted] == [reply["choices"] for reply in plain]
    assert not any("draft_n" in reply["timings"] for reply in plain)
    assert sum(reply["timings"].get("draft_n_accepted", 0) for reply in drafted) > 10
