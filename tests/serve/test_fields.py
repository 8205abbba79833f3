"""Hints that never stop a request, and the ends and beginnings of replies."""

import json
import time

import pytest

from bench.server import chunks_of
from quantkit.format import open_gguf
from quantkit.runtime.generate.batch import Batch
from quantkit.serve import reading
from quantkit.serve.dialects.table import DIALECTS
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.runtime.common import ask
from tests.serve.common import AGENTIC, CHAT, HELLO, TEXT, dictate
from tests.tiny_models import write_llama

X = 3 + ord("x")
CACHED = {"cache_control": {"type": "ephemeral"}}
STREAMS = {
    CHAT: HELLO,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": HELLO,
    "/api/chat": HELLO,
    "/completion": {"prompt": "Hi", "n_predict": 3},
}


def message_of(client, **fields):
    status, reply = client.ask(CHAT, {"messages": ask("Hi"), "seed": 1, "max_tokens": 60, **fields})
    assert status == 200, reply
    return reply["choices"][0]["message"]


def test_hints_and_neutral_values_change_nothing(start):
    client = start()
    want = message_of(client, max_tokens=8, top_k=0)
    for hints in [
        {"service_tier": "auto", "verbosity": "low", "store": True, "prompt_cache_retention": "24h"},
        {"reasoning_effort": "high", "reasoning": {"effort": "low"}, "think": True, "keep_alive": "1h30m"},
        {"options": {"num_ctx": 4096}, "typical_p": 1, "mirostat": 0, "dry_multiplier": 0, "tfs_z": 1},
        {"stop": "", "logit_bias": [], "grammar": "", "functions": [], "suffix": "", "lora": [], "n": 1.0},
        {"stop": [""], "max_completion_tokens": 8, "n_predict": 8, "min_keep": 0, "top_n_sigma": -1},
        {"messages": ask([{"type": "text", "text": "Hi", **CACHED}]), "modalities": ["text"]},
        {"tools": [{"type": "function", "function": {"name": "f"}, **CACHED}], "tool_choice": "none"},
        {"tools": [{"type": "", "function": {"name": "notes/list"}}], "tool_choice": "none"},
        {"messages": [*ask("Hi"), {"role": "assistant", "content": None}]},
    ]:
        assert message_of(client, **{"max_tokens": 8, "top_k": -1} | hints) == want, hints
    assert message_of(client, max_tokens=None, options={"top_k": 0, "num_predict": 8}) == want


def test_ignored_fields_are_named_once_as_plain_text_and_within_bounds(start, caplog, monkeypatch):
    monkeypatch.setattr(reading, "_noted", set())
    client, odd = start(), "\x1b[2J\n" + "y" * 5000
    for _ in range(2):
        message_of(client, max_tokens=0, n_predict=0, temprature=2, **{odd: "secret"})
    lines = [line for line in caplog.messages if line.startswith("Ignoring")]
    assert lines[0] == "Ignoring the field 'temprature' in requests."
    assert (len(lines), lines[1].isprintable(), len(lines[1]) < 120) == (2, True, True)
    message_of(client, max_tokens=0, **{f"field{number}": 0 for number in range(1000)})
    assert caplog.text.count("Ignoring") == 200
    assert "secret" not in caplog.text


def test_biases_as_llama_server_spells_them(start):
    client = start()
    for bias in ([[X, 200]], [["x", 200]], {"x": 200}, [[X + 1, 300], [X, 200], [X + 1, False]]):
        assert message_of(client, max_tokens=3, logit_bias=bias)["content"] == "xxx"
    assert message_of(client, logit_bias=[[X, 200]], stop_token_ids=[X])["content"] == ""


@pytest.mark.parametrize(
    ("cut", "kept"), [('{"offset": ', "{}"), ('{"a": 1, "b": "c', '{"a": 1, "b": "c"}'), ("no", "{}")]
)
def test_a_history_with_a_call_that_was_cut_off(start, last_prompt, cut, kept):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": cut}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "?"}]
    message_of(start(template=AGENTIC), messages=[*ask("Hi"), *history], max_tokens=0)
    assert f'"arguments": {kept}}}' in last_prompt()


def test_stop_strings_cut_the_answer_and_not_the_reasoning(start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "<think>Hmm. Next: a sum.</think>Four. Next: five.")
    client = start(template=AGENTIC)
    message = message_of(client, stop=["Next:"])
    assert (message["reasoning_content"], message["content"]) == ("Hmm. Next: a sum.", "Four.")
    assert message_of(client, stop="Four", reasoning_format="none")["content"].endswith("sum.</think>")


def test_stop_strings_that_spell_control_tokens(start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "a<|im_start|>b<|im_start|>user\nc")
    client = start()
    for stop, want in [("<|im_start|>", "a"), ("<|im_start|>user", "ab"), ("<|", "a"), ("m_s", "abuser\nc")]:
        assert message_of(client, stop=stop)["content"] == want


def test_a_last_assistant_message_is_continued(start, tiny, monkeypatch, last_prompt):
    def continued(client, **message):
        return message_of(client, messages=[*ask("Hi"), {"role": "assistant", **message}])

    dictate(monkeypatch, tiny, " 4", "so.</think>Four.", "so.</think>Four.", '"a": 1}')
    client = start(template=AGENTIC)
    assert continued(client, content="<|im_end|>2+2=")["content"] == " 4"
    assert last_prompt().endswith("assistant\n<|im_end|>2+2=")
    for message in ({"reasoning_content": "Al"}, {"content": "<think>Al"}):
        assert continued(client, **message) == {
            "role": "assistant",
            "reasoning_content": "so.",
            "content": "Four.",
        }
        assert last_prompt().endswith("assistant\n<think>Al")

    body = {
        "messages": [*ask("Hi"), {"role": "assistant", "content": "{"}],
        "json_schema": {"type": "object"},
    }
    assert message_of(client, **body)["content"] == '"a": 1}'
    assert (
        "does not begin a reply"
        in client.ask(CHAT, body | {"json_schema": {"type": "array"}})[1]["error"]["message"]
    )
    continued(start(template=AGENTIC, prefill=False), content="2+2=")
    assert last_prompt().endswith("2+2=<|im_end|><|im_start|>assistant\n")


def test_a_token_that_the_file_lacks_is_undefined_in_the_template(tmp_path):
    """llama.cpp takes token 11 for it."""
    file = open_gguf(
        write_llama(tmp_path / "m.gguf", layers=1, metadata={"tokenizer.ggml.bos_token_id": None})
    )
    template = ChatTemplate(
        file, Tokenizer(file), "{{ bos_token }}{{ bos_token is defined }} {{ eos_token }}"
    )
    assert template.render(ask("Hi")) == "False <|im_end|>"
    assert template.fill({"messages": ask("Hi"), "eos_token": "mine"}, True) == "False mine"


def test_lines_that_end_a_code_completion(start, tiny, monkeypatch):
    dictate(monkeypatch, tiny, "a\n    b\n  c\nd")
    client = start()
    for fields, want in [({"n_indent": 4}, "a\n    b\n  "), ({"t_max_predict_ms": 1e-6}, "a\n")]:
        reply = client.ask("/completion", {"prompt": "x", **fields})[1]
        assert (reply["content"], reply["stop_type"]) == (want, "limit")


def test_a_silent_stream_is_kept_alive(start, monkeypatch):
    client, step = start(ping_seconds=0.05), Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: time.sleep(0.2) or step(batch))
    pings = {
        "/v1/responses": b'in_progress","sequence_number":2',
        "/v1/messages": b"event: ping\n",
        "/api/chat": b'"content":""},"done":false',
    }
    for path, body in STREAMS.items():
        with client.sent(path, body | {"stream": True, "n_predict": 1}) as connection:
            assert pings.get(path, b": ping\n\n") in connection.getresponse().read()
    with client.sent(CHAT, HELLO | {"stream": True, "n_predict": 1, "sse_ping_interval": -1}) as connection:
        assert b": ping" not in connection.getresponse().read()


def test_a_failure_in_a_stream_has_its_dialects_shape(start, monkeypatch):
    client, ends = start(), []
    monkeypatch.setattr("quantkit.serve.generation.Generation.take", lambda *_: 1 / 0)
    for path, body in STREAMS.items():
        with client.sent(path, body | {"stream": True}) as connection:
            ends.append(list(chunks_of(connection.getresponse()))[-1])
    chat, responses, claude, ollama, llama = ends
    assert (chat["error"]["type"], claude["error"]["type"], llama["error"]["code"]) == (
        "server_error",
        "api_error",
        500,
    )
    assert (responses["type"], responses["response"]["error"]["message"]) == (
        "response.failed",
        ollama["error"],
    )


def test_every_route_is_guarded(start):
    keyed, unkeyed = start(api_keys=("key",), max_body=100), start()
    for dialect in DIALECTS:
        for path in [*dialect.posts, *dialect.gets]:
            body = {} if path in dialect.posts else None
            answers = [
                keyed.ask(path, body),
                keyed.ask(path, body, **{"x-api-key": "other"}),
                keyed.ask(path, body, Origin="https://other.example", **{"x-api-key": "key"}),
                unkeyed.ask(path, body, Host="rebound.example"),
                keyed.ask(path, b" " * 101, **{"x-api-key": "key", "Authorization": "Bearer none"}),
            ]
            assert [status for status, _ in answers] == [401, 401, 403, 403, 413], path
            assert all(isinstance(reply["error"], str) == path.startswith("/api/") for _, reply in answers)


def test_keys_share_no_prefix_across_dialects(start):
    client, body = start(api_keys=("a", "b")), {"messages": ask("word " * 40), "max_tokens": 1}
    client.ask(CHAT, body, Authorization="Bearer a")
    usages = [client.ask("/v1/messages", body, **{"x-api-key": key})[1]["usage"] for key in "ba"]
    assert [usage["cache_read_input_tokens"] > 0 for usage in usages] == [False, True]


def test_a_value_of_the_wrong_kind_never_fails_the_server(start):
    def variants(value):
        yield from (None, 7, "x", [[]], {"type": []})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for variant in variants(value[key]):
                copy = json.loads(json.dumps(value))
                copy[key] = variant
                yield copy

    client, use = start(template=AGENTIC), {"name": "f", "arguments": "{}"}
    bodies = {
        CHAT: {"messages": [{"role": "assistant", "function_call": use}], "functions": [{}], "thinking": {}},
        TEXT: {"prompt": ["a"], "logit_bias": [[1, 1]], "stop": ["a"], "options": {"top_k": 1}},
        "/v1/responses": {"input": [{"type": "function_call", **use}], "text": {"format": {}}, "tools": [{}]},
        "/v1/messages": {"messages": ask([{"type": "image", "source": {}}]), "system": "", "tools": [{}]},
        "/api/generate": {"prompt": "a", "context": [1], "format": "", "images": [], "think": True},
        "/infill": {
            "input_prefix": "a",
            "input_suffix": [1],
            "input_extra": [{"text": ""}],
            "temperature": 0,
        },
    }
    for path, body in bodies.items():
        for variant in list(variants(body))[5:]:
            assert client.ask(path, variant | {"n_predict": 0, "stream": False})[0] in (200, 400), (
                path,
                variant,
            )
