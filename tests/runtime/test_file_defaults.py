"""A file's sampling defaults, suppressed tokens and named templates, in Python, `run` and the server."""

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.model import Model
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.settings import Settings
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.commands import run_cli
from tests.runtime.common import ask
from tests.tiny_models import CHATML, write_llama

KEY = "tokenizer.chat_template"
OWN = {"temp": 1.7, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "penalty_repeat": 1.3, "penalty_last_n": 5}
AS_OPTIONS = {
    "temperature": 1.7,
    "top_k": 7,
    "top_p": 0.9,
    "min_p": 0.01,
    "repeat_penalty": 1.3,
    "repeat_last_n": 5,
}


@pytest.fixture
def write(tmp_path_factory):
    def written(sampling=None, **metadata):
        metadata |= {f"general.sampling.{key}": value for key, value in (sampling or {}).items()}
        return write_llama(tmp_path_factory.mktemp("own") / "own.gguf", width=32, ffn=32, metadata=metadata)

    return written


def reply(path, **options):
    return "".join(quantkit.load(path, backend="reference").chat(ask("hi"), max_tokens=12, seed=1, **options))


def run(path, *flags):
    result = run_cli("run", path, "-p", "hi", "-n", 12, "-s", 1, "--backend", "reference", *flags)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def template_of(path):
    file = quantkit.open(path)
    return ChatTemplate(file, Tokenizer(file))


def test_python_takes_the_files_defaults_under_its_own_options(write):
    own, plain = write(OWN), write()
    assert reply(own) == reply(plain, **AS_OPTIONS) != reply(plain)
    assert reply(own, temperature=0.8) == reply(plain, **AS_OPTIONS | {"temperature": 0.8}) != reply(own)


def test_run_takes_the_files_defaults_under_its_flags(write):
    greedy, plain = write({"temp": 0.0}), write()
    assert run(greedy) == run(plain, "--temp", 0) != run(plain)
    assert run(greedy, "--temp", 0.8) == run(plain)


def test_values_out_of_range_mean_off_as_in_llama_cpp(write):
    stored = {"top_k": gguf.GGUFValue(-1, gguf.GGUFValueType.INT32), "top_p": 1.5, "temp": -1.0}
    assert Sampling.of_file(quantkit.open(write(stored))) == Sampling(temperature=0, top_k=0, top_p=1)


def test_the_rarer_samplers_are_read(write):
    stored = {
        "mirostat": 2,
        "mirostat_tau": 3.0,
        "xtc_probability": 0.5,
        "sequence": "adaptive_p;Temp;top-k;nucleus",
    }
    assert Sampling.of_file(quantkit.open(write(stored))) == Sampling(
        mirostat=2, mirostat_tau=3, xtc_probability=0.5, sequence=("temperature", "top_k", "top_p")
    )


@pytest.mark.parametrize(
    ("key", "value"), [("temp", float("nan")), ("top_k", "many"), ("mirostat", 3), ("sequence", "magic")]
)
def test_an_unusable_default_is_refused_by_name(write, key, value):
    with pytest.raises(quantkit.Error, match=f"general.sampling.{key}"):
        reply(write({key: value}))


def test_suppressed_tokens_are_never_chosen(write):
    letter = 3 + ord("q")
    path = write(**{"tokenizer.ggml.suppress_tokens": [-1, *range(letter), *range(letter + 1, 600)]})
    assert reply(path) == reply(path, temperature=0) == run(path).strip() == "q" * 12


def test_the_template_for_tools(write):
    listing = "{% for tool in tools %}{{ tool }}{% endfor %}tools"
    both = template_of(write(**{f"{KEY}.tool_use": listing, f"{KEY}.rag": "{{ 1 }}"}))
    assert (both.source, both.for_tools.source) == (CHATML, listing)
    for default in (None, "chatml"):
        assert template_of(write(**{KEY: default, f"{KEY}.tool_use": listing})).render(ask("hi")) == "tools"
    plain = template_of(write())
    assert plain.for_tools is plain
    assert template_of(write(**{KEY: "chatml"})).render(ask("hi")) == plain.render(ask("hi"))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [({KEY: "llama3"}, "only names"), ({KEY: None, f"{KEY}.rerank": "{{ 1 }}"}, "rerank")],
)
def test_what_is_no_chat_template(write, metadata, cause):
    with pytest.raises(quantkit.Error, match=cause):
        template_of(write(**metadata))


def test_thinking_is_on_unless_it_is_turned_off(write):
    path = write(**{KEY: "<think>{% if not enable_thinking %}</think>{% endif %}"})
    thinking, not_thinking = write(**{KEY: "<think>"}), write(**{KEY: "<think></think>"})
    assert template_of(path).render(ask("hi")) == "<think>"
    assert reply(path) == reply(thinking) != reply(not_thinking) == reply(path, enable_thinking=False)
    assert run(path) == run(thinking)
    assert run(path, "--reasoning", "off") == run(not_thinking)


def served(path, defaults=None, **fields):
    """The prompt and the text of a chat request's reply."""
    pytest.importorskip("llguidance")
    from quantkit.serve.bodies import ChatBody
    from quantkit.serve.config import Config
    from quantkit.serve.service import Service

    engine = Engine(quantkit.open(path), Settings(backend="reference"))
    service = Service(engine, Config(defaults=defaults or {}))
    body = ChatBody.model_validate({"messages": ask("hi"), "max_tokens": 12, "seed": 1, **fields})
    (generation,) = service.chat(body).generations
    prompt = Model(engine).tokenizer.decode(generation.tokens, special=True)
    while not generation.is_over:
        generation.take(np.array(engine.next_logits(generation.tokens)))
        generation.wanted += 1
    return prompt, "".join(piece.text for piece in generation.pieces)


def test_the_server_puts_the_request_over_its_flags_over_the_file(write):
    own, plain = write(OWN), write()
    assert served(own)[1] == reply(own) != served(plain)[1]
    assert served(own, {"temperature": 0})[1] == reply(own, temperature=0)
    assert served(own, {"temperature": 0}, temperature=0.8)[1] == reply(own, temperature=0.8)


def test_the_server_suppresses_tokens_whatever_their_bias(write):
    letter = 3 + ord("q")
    bias = {"logit_bias": {str(letter): 100.0}}
    assert served(write(), **bias)[1] == "q" * 12
    assert served(write(**{"tokenizer.ggml.suppress_tokens": [letter]}), **bias) == served(
        write(**{"tokenizer.ggml.suppress_tokens": [letter]})
    )


def test_the_server_takes_the_template_for_tools_only_with_tools(write):
    path = write(**{f"{KEY}.tool_use": "for tools:" + CHATML})
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert served(path, tools=tools)[0].startswith("for tools:")
    assert served(path)[0].startswith("<|im_start|>")
