"""Tool calls and reasoning, with templates that write calls as the publishers' do."""

import json

import pytest

from bench.server import chunks_of
from quantkit.serve.parsing import joined
from tests.runtime.common import ask
from tests.serve.common import CHAT, dictate
from tests.tiny_models import CHATML, tokenizer_metadata, write_llama

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = {"city": 'Zü"}\\', "days": 2}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
TAGS = '<parameter=city>\nZü"}\\\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
BEGIN, CALL, SEP, END, ENDS = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
# What comes before the calls, each call, what is between two, and what comes after.
STYLES = {
    "hermes": ("", f"<tool_call>\n{OBJECT}\n</tool_call>", "\n", ""),
    "qwen3-coder": ("", "<tool_call>\n<function=NAME>\nTAGS</function>\n</tool_call>", "\n", ""),
    "granite": ("<|tool_call|>[", OBJECT, ", ", "]"),
    "nemotron": ("<TOOLCALL>[", OBJECT, ", ", "]</TOOLCALL>"),
    "llama3": ("", '{"name": "NAME", "parameters": ARGUMENTS}', None, ""),
    "mistral": ("[TOOL_CALLS][", OBJECT[:-1] + ', "id": "a1b2c3d4e"}', ", ", "]"),
    "mistral-small": ("", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]ARGUMENTS", "", ""),
    "devstral": ("", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", ""),
    "deepseek-r1": (BEGIN, f"{CALL}function{SEP}NAME\n```json\nARGUMENTS\n```{END}", "\n", ENDS),
    "deepseek-v3.1": (BEGIN, f"{CALL}NAME{SEP}ARGUMENTS{END}", "", ENDS),
}
THINKING = CHATML + "{% if not enable_thinking %}<think></think>{% endif %}"
OPENING = CHATML + "{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}"


def template_of(before, call, between, after, arguments="arguments | tojson", listing="{{ tools | tojson }}"):
    tags = "{% for k, v in c.function.arguments | items %}"
    tags += "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
    call = call.replace("NAME", "{{ c.function.name }}").replace("TAGS", tags)
    call = call.replace("ARGUMENTS", f"{{{{ c.function.{arguments} }}}}")
    calls = f"{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{after}"
    return (
        listing + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Some markers are control tokens, which replies otherwise hide."""
    keys, markers = tokenizer_metadata(500), ["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", BEGIN, SEP]
    keys["tokenizer.ggml.tokens"] += markers
    keys["tokenizer.ggml.token_type"] += [3] * len(markers)
    path = tmp_path_factory.mktemp("tools") / "m.gguf"
    return write_llama(path, vocab=505, layers=1, metadata=keys, context_length=2048)


@pytest.fixture
def chat(start, model, monkeypatch, prompts):
    """`chat(template)(reply, **fields)` gives the message, the reason for its end, and the prompt."""

    def with_template(template, **config):
        client = start(model, 2048, template=template, **config)

        def exchange(reply, **fields):
            body = {"messages": ask("Hi"), "temperature": 0, "max_tokens": 300, **fields}
            with monkeypatch.context() as patch:
                dictate(patch, model, reply)
                status, whole = client.ask(CHAT, body)
                if status != 200:
                    return whole["error"]["message"]
                with client.sent(CHAT, body | {"stream": True}) as connection:
                    choices = [chunk["choices"][0] for chunk in chunks_of(connection.getresponse())]
            message, streamed = (
                whole["choices"][0]["message"],
                joined([choice["delta"] for choice in choices]),
            )
            ids = {call.pop("id") for one in (message, streamed) for call in one.get("tool_calls", ())}
            assert len(ids) == 2 * len(message.get("tool_calls", ()))
            assert (message, whole["choices"][0]["finish_reason"]) == (streamed, choices[-1]["finish_reason"])
            prompt = client.ask("/detokenize", {"tokens": prompts[-1]})[1]["content"]
            return message, choices[-1]["finish_reason"], prompt

        return exchange

    return with_template


def calls_of(message):
    functions = [call["function"] for call in message["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def written(style, *names):
    before, call, between, after = STYLES[style]
    forms = {"weather": (JSON, TAGS), "time": ("{}", "")}
    calls = [
        call.replace("NAME", n).replace("ARGUMENTS", forms[n][0]).replace("TAGS", forms[n][1]) for n in names
    ]
    return before + (between or "").join(calls) + after


def history():
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": JSON}}
    results = [{"role": "tool", "tool_call_id": "a1b2c3d4e", "content": text} for text in ("Rain", "Wind")]
    return [*ask("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, *results]


@pytest.mark.parametrize("style", STYLES)
def test_calls_in_each_format(chat, style):
    exchange, names = chat(template_of(*STYLES[style])), ["weather", "time"][: 1 if style == "llama3" else 2]
    message, finish, prompt = exchange(
        "One moment.\n" + written(style, *names), tools=TOOLS, messages=history()
    )
    assert (message["content"], finish) == ("One moment.", "tool_calls")
    assert calls_of(message) == [("weather", ARGUMENTS), ("time", {})][: len(names)]
    assert written(style, "weather") in prompt

    text = '{"name": "Bob"} <tool \n'
    assert exchange(text, tools=TOOLS)[:2] == ({"role": "assistant", "content": text}, "stop")
    assert calls_of(exchange(written(style, "time"), tools=TOOLS, tool_choice="required")[0]) == [
        ("time", {})
    ]


def test_tool_choice_binds_the_model(chat):
    exchange, both = chat(template_of(*STYLES["hermes"])), written("hermes", "time", "time")
    assert len(calls_of(exchange(both, tools=TOOLS, parallel_tool_calls=False)[0])) == 1
    message, finish, _ = exchange(both, tools=TOOLS, tool_choice=TOOLS[0], max_tokens=70)
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == (None, "weather")
    message, finish, prompt = exchange(both, tools=TOOLS, tool_choice="none")
    assert (message["content"], finish, "weather" in prompt) == (both, "stop", False)
    message, finish, _ = exchange(both, tools=TOOLS, max_tokens=14)
    assert (finish, both.startswith(message["content"])) == ("length", True)


def test_a_template_without_tools_is_told_of_them(chat):
    message, _, prompt = chat(CHATML)(written("hermes", "time"), tools=TOOLS, messages=history())
    assert calls_of(message) == [("time", {})]
    assert prompt.startswith('<|im_start|>system\nYou can use these tools:\n{"name": "weather"')
    assert f"assistant\n{written('hermes', 'weather')}<|im_end|>" in prompt
    assert "user\n<tool_response>\nRain\n</tool_response>\n<tool_response>\nWind\n" in prompt


def test_a_template_that_lists_tools_but_drops_calls(chat):
    template = "{% if tools %}Start with <|tool_call|>: {{ tools | tojson }}{% endif %}" + CHATML
    message, _, prompt = chat(template)(written("granite", "time"), tools=TOOLS, messages=history())
    assert calls_of(message) == [("time", {})]
    assert f"{written('granite', 'weather')}<|im_end|>\n<|im_start|>tool\nRain" in prompt


def test_a_template_that_takes_arguments_as_text_and_lists_no_tools(chat):
    template = template_of(*STYLES["deepseek-r1"], arguments="arguments + ''", listing="")
    *_, prompt = chat(template)("Hi", tools=TOOLS, messages=history())
    assert written("deepseek-r1", "weather") in prompt
    assert f"{BEGIN}{CALL}function{SEP}TOOL_NAME" in prompt


def test_an_unknown_format_is_refused(chat):
    assert "none of the known forms" in chat(template_of("", "call NAME(ARGUMENTS)", "", ""))(
        "Hi", tools=TOOLS
    )


def test_reasoning_is_set_apart(chat):
    exchange, want = chat(THINKING), {"role": "assistant", "content": "So.", "reasoning_content": "If </a"}
    assert exchange("<think>\nIf </a\n</think>\n\nSo.")[0] == want
    assert chat(OPENING)("If </a\n</think>\n\nSo.")[0] == want  # thinking is on unless it is turned off
    both = chat(OPENING + "{# reasoning_effort #}")
    assert both("So.", reasoning_effort="none")[0] == {"role": "assistant", "content": "So."}
    assert exchange("<think>If </a")[0] == want | {"content": ""}
    assert exchange(" <thin <think>")[0]["content"] == " <thin <think>"
    assert exchange("So.", chat_template_kwargs={"enable_thinking": False})[2].endswith("<think></think>")
    assert (
        chat(THINKING, splits_reasoning=False)("<think>If</think>So.")[0]["content"] == "<think>If</think>So."
    )


def test_reasoning_comes_before_a_schema_or_a_call(chat):
    exchange, thought = chat(THINKING), "Use <tool_call> or {"
    message, *_ = exchange(f"<think>{thought}</think>\n\n{{}}", response_format={"type": "json_object"})
    assert (message["reasoning_content"], message["content"]) == (thought, "{}")
    for template, opening, fields in ((THINKING, "<think>", {}), (OPENING, "", {"tool_choice": "required"})):
        message, *_ = chat(template)(
            f"{opening}{thought}</think>\n\n{written('hermes', 'time')}", tools=TOOLS, **fields
        )
        assert (message["reasoning_content"], calls_of(message)) == (thought, [("time", {})])
    text = f"<think>{written('hermes', 'time')}</think>\n\nNo."
    assert chat(THINKING, splits_reasoning=False)(text, tools=TOOLS)[0] == {
        "role": "assistant",
        "content": text,
    }


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder", "llama3", "devstral"])
def test_a_stop_string_ends_text_but_never_a_call(chat, style):
    exchange, call = chat(template_of(*STYLES[style])), written(style, "weather")
    message, finish, _ = exchange("So. " + call, tools=TOOLS, stop=["ü", "}", '"', "\n", "weather", "<", "["])
    assert (message["content"], calls_of(message), finish) == ("So.", [("weather", ARGUMENTS)], "tool_calls")
    for text, stop in (
        ("So. Zü " + call, " Z"),
        ("So." + call[:2], call[:2]),
    ):
        message, finish, _ = exchange(text, tools=TOOLS, stop=stop)
        assert (message, finish) == ({"role": "assistant", "content": text.partition(stop)[0]}, "stop")


def test_a_stop_string_never_breaks_a_json_reply(chat):
    message, finish, _ = chat(CHATML)(JSON, response_format={"type": "json_object"}, stop=["ü", "}"])
    assert (json.loads(message["content"]), finish) == (ARGUMENTS, "stop")


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder"])
def test_long_numbers_in_calls_keep_their_digits(chat, style):
    days = {"anyOf": [{"$ref": "#/$defs/id"}, {"type": "null"}]}
    parameters = {
        "properties": PROPERTIES | {"days": days},
        "$defs": {"id": {"enum": [2**60 + 1, 2**60 + 2]}},
    }
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    call = written(style, "weather").replace("2", str(2**60 + 1))
    message, *_ = chat(template_of(*STYLES[style]))(call, tools=[tool])
    assert calls_of(message) == [("weather", ARGUMENTS | {"days": 2**60 + 1})]
