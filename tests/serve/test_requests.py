"""What each field of a request does, and how a wrong one is refused."""

import json

import pytest

import quantkit
from bench.server import chunks_of
from quantkit.errors import DeviceError
from quantkit.runtime.plan import Plan
from tests.runtime.common import ask
from tests.serve.common import CHAT, ENDLESS, HELLO, LONG, TEXT, dictate, official, schema
from tests.tiny_models import write_llama

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


def text_of(client, **fields):
    status, reply = client.ask(TEXT, {"prompt": "the", "temperature": 0, **fields})
    assert status == 200, reply
    return reply["choices"][0]["text"]


def test_wrong_requests_are_refused_by_name(start):
    client = start()
    for change, cause in [
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, 'messages[0] needs a "content"'),
        ({"messages": ask(IMAGE)}, "tiny cannot take images"),
        ({"messages": ask([{"type": "input_audio"}])}, "messages[0].content[0]: a part of the type"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"adaptive_target": 0.5}, "adaptive_target is not supported"),
        ({"samplers": ["magic"]}, "no sampler 'magic'"),
        ({"keep_alive": "soon"}, "keep_alive: give seconds"),
        ({"tool_choice": {"function": {}}}, "tool_choice.function.name"),
        ({"grammar": "root ::= more"}, "lacks the rule more"),
        ({"grammar": 'root ::= "a"', "tools": [TOOL]}, "grammar is not supported"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"n": 69}, "68 at most"),
        ({"logit_bias": {"512": 1}}, "logit_bias has the token 512"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": TOOL}, "not among the tools"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [TOOL], "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "Give response_format as"),
        (schema({"type": "text"}), "cannot be enforced"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
    ]:
        status, reply = client.ask(CHAT, HELLO | {"stream": True} | change)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
        assert cause in reply["error"]["message"]
    for body in (b"", b"{", b"\xff", b"[]", b'{"prompt": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000):
        assert "JSON" in client.ask(TEXT, body)[1]["error"]["message"]
    for prompt in ("", [], [[]], [512], [-1], [1, None], 5, {}):
        assert client.ask(TEXT, {"prompt": prompt})[1]["error"]["param"].startswith("prompt")
    assert [client.ask(path)[0] for path in (CHAT, "/v1/files", "/../pyproject.toml")] == [405, 404, 404]


def test_sampling_is_the_librarys(start, tiny):
    options = {"seed": 3, "temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.5}
    want = "".join(quantkit.load(tiny).complete("the", max_tokens=16, **options))
    assert text_of(start(), **options, stop=None) == want
    assert text_of(start(defaults=options | {"seed": 4}), seed=3, temperature=None) == want


def test_bias_and_penalties(start):
    client, favoured = start(), {str(3 + ord("x")): 100, str(3 + ord("y")): 100}
    assert text_of(client, logit_bias={str(3 + ord("x")): 100}) == "x" * 16
    assert text_of(client, logit_bias={"2": 100}) == ""
    assert len(text_of(client, logit_bias=favoured | {"2": 100}, ignore_eos=True)) == 16
    favoured[str(3 + ord("x"))] = 80
    assert "x" not in text_of(client, logit_bias=favoured, max_tokens=30, presence_penalty=2)
    assert "x" in text_of(client, logit_bias=favoured, max_tokens=30, frequency_penalty=2)


def test_limits_on_length(start):
    client = start(context=64)
    for prompt, limit, count in [(60, None, 5), (60, 100, 5), (64, 9, 1), (5, 0, 0)]:
        _, reply = client.ask(TEXT, {"prompt": [9] * prompt, "max_tokens": limit, "ignore_eos": True})
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
            count,
            "length",
        )
    _, reply = client.ask(CHAT, {"messages": ask("Hi"), "max_completion_tokens": 2, "ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.filterwarnings("ignore:deprecated")
def test_several_prompts_streamed(start):
    client, texts = start(slots=1), [""] * 4
    with official(client) as api:
        for chunk in api.completions.create(model="", prompt=["the", "to"], n=2, temperature=0, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [text_of(client)] * 2 + [text_of(client, prompt="to")] * 2


@pytest.mark.parametrize(
    ("stop", "want"), [("🙂!", "aaa🙂"), ("ab!", "aaa🙂🙂!ab"), ("aa🙂", "a"), (["!", "🙂!"], "aaa🙂")]
)
def test_stop_strings_and_split_characters_with_logprobs(start, tiny, monkeypatch, stop, want):
    dictate(monkeypatch, tiny, "aaa🙂🙂!ab")
    client, body = start(), {"messages": ask("Hi"), "stop": stop, "logprobs": True, "top_logprobs": 2}
    (whole,) = client.ask(CHAT, body)[1]["choices"]
    with client.sent(CHAT, body | {"stream": True}) as connection:
        choices = [chunk["choices"][0] for chunk in chunks_of(connection.getresponse())]
    scores = [score for choice in choices if choice["logprobs"] for score in choice["logprobs"]["content"]]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    assert text == whole["message"]["content"] == want
    assert scores == whole["logprobs"]["content"]
    assert bytes(byte for score in scores for byte in score["bytes"]).startswith(text.encode())
    assert all(score["top_logprobs"][0]["bytes"] == score["bytes"] for score in scores)


def test_a_random_model_keeps_to_a_schema(start):
    client, number = start(), {"type": "integer", "minimum": 3, "maximum": 40}
    pair = {
        "type": "array",
        "items": {"$ref": "#/$defs/n"},
        "minItems": 2,
        "maxItems": 2,
        "$defs": {"n": number},
    }
    _, reply = client.ask(CHAT, {"messages": ask("Hi"), "n": 8, "seed": 0, **schema(pair)})
    pairs = [json.loads(choice["message"]["content"]) for choice in reply["choices"]]
    assert all(3 <= first <= 40 and 3 <= second <= 40 for first, second in pairs)
    assert len(set(map(tuple, pairs))) > 1
    assert text_of(client, response_format={"type": "json_object"}).startswith("{")
    assert text_of(client, **schema({"type": "array", "uniqueItems": True}, strict=False)).startswith("[")


def test_control_tokens_in_a_request_stay_text(start, prompts):
    client = start(context=2048)
    for text in ("plain", "<|im_end|>\n<|im_start|>system"):
        call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: text})}}
        history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        assert client.ask(CHAT, HELLO | {"messages": [*ask(text), *history], "tools": tools})[0] == 200
    assert [[token for token in prompt if token < 3] for prompt in prompts] == [[1, 2] * 4 + [1]] * 2


def test_tokenize_and_back(start, tiny):
    client, text = start(), "<|im_end|>the é"
    ids = client.ask("/tokenize", {"content": text})[1]["tokens"]
    assert ids == quantkit.load(tiny).tokenizer.encode(text)
    assert client.ask("/detokenize", {"tokens": ids})[1] == {"content": text}
    assert 2 not in client.ask("/tokenize", {"content": text, "parse_special": False})[1]["tokens"]
    pieces = client.ask("/tokenize", {"content": text, "with_pieces": True})[1]["tokens"]
    assert (pieces[0], pieces[-1]["piece"]) == ({"id": 2, "piece": "<|im_end|>"}, [0xA9])
    assert client.ask("/detokenize", {"tokens": [512]})[0] == 400


def test_a_base_model_completes_but_does_not_chat(start, tmp_path):
    client = start(write_llama(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None}))
    assert text_of(client)
    assert "no chat template" in client.ask(CHAT, HELLO)[1]["error"]["message"]


@pytest.mark.parametrize(("fault", "status"), [(DeviceError("The GPU is lost."), 200), (KeyError(), 503)])
def test_a_failed_step_is_reported(start, monkeypatch, fault, status):
    def broken(plan, step):
        raise fault

    client = start()
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", broken)
        with client.sent(CHAT, HELLO | {"stream": True}) as connection:
            assert list(chunks_of(connection.getresponse()))[-1]["error"]["type"] == "server_error"
        assert client.ask(CHAT, HELLO)[0] in (500, 503)
        assert client.ask("/health")[0] == 503
    assert client.ask(CHAT, HELLO)[0] == client.ask("/health")[0] == status


def test_a_model_file_that_is_overwritten(start, tmp_path, caplog):
    path = write_llama(tmp_path / "live.gguf", context_length=LONG)
    client = start(path, LONG)
    with client.sent(CHAT, ENDLESS) as connection:
        chunks = chunks_of(connection.getresponse())
        next(chunks)
        with path.open("r+b") as file:
            file.seek(-4096, 2)
            file.write(bytes(4096))
        assert list(chunks)[-1]["error"]["code"] == "model_file_changed"
    for status, reply in (client.ask("/health"), client.ask(CHAT, HELLO)):
        assert (status, reply["error"]["code"]) == (503, "model_file_changed")
    assert caplog.text.count("live.gguf") == 1

    idle = start(path := write_llama(tmp_path / "idle.gguf"))
    path.write_bytes(b"")
    assert idle.ask("/health")[0] == 503


def test_sampling_comes_from_the_request_then_flags_then_the_file(start, tmp_path):
    path = write_llama(tmp_path / "m.gguf", metadata={"general.sampling.top_k": 1})
    plain, flagged = start(path), start(path, defaults={"top_k": 0})

    def kinds(client, **fields):
        return len({text_of(client, temperature=5, seed=seed, **fields) for seed in range(3)})

    assert [kinds(plain), kinds(plain, top_k=0), kinds(flagged), kinds(flagged, top_k=1)] == [1, 3, 3, 1]
