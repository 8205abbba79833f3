"""Tool calls and reasoning, with templates that write calls as the publishers' do."""

import json

import jsonschema
import pytest

from bench.server import chunks_of
from tests.runtime.common import ask
from tests.serve.common import CHAT, dictate
from tests.serve.replies import STYLES, template_of
from tests.tiny_models import CHATML, tokenizer_metadata, write_llama

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = {"city": 'Zü"}\\', "days": 2}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
TAGS = '<parameter=city>\nZü"}\\\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
CALLS = {
    "hermes": '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    "qwen3-coder": "<tool_call>\n<function=NAME>\nTAGS</function>\n</tool_call>",
    "granite": '<|tool_call|>[{"name": "NAME", "arguments": ARGUMENTS}]',
    "llama3": '{"name": "NAME", "parameters": ARGUMENTS}',
    "ministral": "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
}
MARKERS = "<|tool_call|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|channel|> <|message|> <|eom|>"
THINKING = CHATML + "{% if not enable_thinking %}<think></think>{% endif %}"
OPENING = CHATML + "{% if enable_thinking %}<think>\n{% else %}<think></think>{% endif %}"


def joined(deltas):
    """The message that a stream adds up to."""
    calls = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if "id" in part:
            calls.append({"id": part["id"], "type": part["type"], "function": dict(part["function"])})
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    content, reasoning = ("".join(d.get(key, "") for d in deltas) for key in ("content", "reasoning_content"))
    optional = {
        key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value
    }
    return {"role": "assistant", "content": None if calls and not content else content, **optional}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Some markers are control tokens, which replies otherwise hide."""
    keys, markers = tokenizer_metadata(500), MARKERS.split()
    keys["tokenizer.ggml.tokens"] += markers
    keys["tokenizer.ggml.token_type"] += [3] * len(markers)
    path = tmp_path_factory.mktemp("tools") / "m.gguf"
    return write_llama(path, vocab=500 + len(markers), layers=1, metadata=keys, context_length=2048)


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
    forms = {"weather": (JSON, TAGS), "time": ("{}", "")}
    calls = (
        CALLS[style].replace("NAME", n).replace("ARGUMENTS", forms[n][0]).replace("TAGS", forms[n][1])
        for n in names
    )
    return "\n".join(calls)


def history(arguments=JSON):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    results = [{"role": "tool", "tool_call_id": "a1b2c3d4e", "content": text} for text in ("Rain", "Wind")]
    return [*ask("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, *results]


@pytest.mark.parametrize("style", CALLS)
def test_calls_whole_and_streamed(chat, style):
    exchange, names = chat(template_of(*STYLES[style])), ["weather", "time"][: 1 if style == "granite" else 2]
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
    message, finish, _ = exchange(both, tools=TOOLS, tool_choice=TOOLS[0], max_tokens=500)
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
    template = template_of(*STYLES["ministral"], listing="").replace("arguments | tojson", "arguments + ''")
    *_, prompt = chat(template)("Hi", tools=TOOLS, messages=history())
    assert written("ministral", "weather") in prompt
    assert '[TOOL_CALLS]TOOL_NAME[ARGS]{"PARAMETER": "VALUE"}' in prompt


def test_a_template_that_refuses_a_system_message_and_lists_of_types(chat):
    checks = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    checks += (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}"
    )
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": {"type": ["integer", "null"]}}}},
    }
    *_, prompt = chat(checks + "{% endfor %}{% endfor %}" + CHATML)("Hi", tools=[tool])
    assert prompt.startswith("integer<|im_start|>user\nYou can use these tools:")


def test_a_format_that_cannot_be_read_back_is_refused(chat):
    exchange = chat(template_of("", "call NAME {{ c.function.arguments.values() | join(' ') }}", "", ""))
    assert "cannot follow" in exchange("Hi", tools=TOOLS)
    assert exchange("Hi")[0]["content"] == "Hi"


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder"])
def test_a_call_that_was_cut_off_can_be_sent_back(chat, style):
    exchange, call = chat(template_of(*STYLES[style])), written(style, "weather")
    for cut in ('{"offset": ', "", '{"city": "Z', "[1"):
        assert exchange("So.", tools=TOOLS, messages=history(cut))[0]["content"] == "So."
    message, finish, _ = exchange(call, tools=TOOLS, max_tokens=call.index("Z"))
    own = message["tool_calls"][0]["function"]["arguments"]
    assert (finish, JSON.startswith(own), own != JSON) == ("length", True, True)
    assert exchange("So.", tools=TOOLS, messages=history(own))[0]["content"] == "So."


def test_reasoning_in_control_tokens_goes_both_ways(chat):
    blocks = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}<|im_end|>{% endfor %}"
    )
    exchange, earlier = chat(blocks), {"role": "assistant", "content": "So.", "reasoning_content": "If"}
    message, _, prompt = exchange("[THINK]If[/THINK]So.", messages=[*ask("Hi"), earlier, *ask("And?")])
    assert (message, "[THINK]If[/THINK]So." in prompt) == (earlier, True)
    message, _, prompt = exchange(" so[/THINK]So.", messages=[*ask("Hi"), earlier | {"content": ""}])
    assert (message, prompt.endswith("[THINK]If")) == (earlier | {"reasoning_content": " so"}, True)
    assert (
        chat(blocks, splits_reasoning=False)("[THINK]If[/THINK]So.")[0]["content"] == "[THINK]If[/THINK]So."
    )


def test_channels(chat):
    exchange, following = chat(template_of(*STYLES["gpt-oss"])), "<|eom|><|im_start|>assistant\n"
    thought = f"<|channel|>analysis<|message|>If{following}"
    want = {"role": "assistant", "content": "{}", "reasoning_content": "If"}
    for fields in ({}, {"tools": TOOLS}, {"response_format": {"type": "json_object"}}):
        assert exchange(thought + "<|channel|>final<|message|>{}", **fields)[0] == want
    remark = f"<|channel|>commentary<|message|>Wait.{following}"
    call = f"<|channel|>commentary to=functions.weather json<|message|>{JSON}"
    message, finish, _ = exchange(thought + remark + call, tools=TOOLS)
    assert (message["content"], calls_of(message), finish) == (
        "Wait.",
        [("weather", ARGUMENTS)],
        "tool_calls",
    )
    begun = [*ask("Hi"), {"role": "assistant", "content": "2+2="}]
    assert exchange("4", messages=begun, tools=TOOLS)[0]["content"] == "4"


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder", "glm", "lfm", "gemma4"])
def test_a_random_model_makes_only_valid_calls(start, model, style):
    client = start(model, 4096, template=template_of(*STYLES[style], listing="probe_purpose"))
    properties = {
        "unit": {"enum": ["m", "ft", None]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "pair": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2},
    }
    parameters = {"properties": properties, "required": ["code", "unit"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    closed = [*ask("Hi"), {"role": "assistant", "content": " "}] if len(STYLES[style]) == 5 else ask("Hi")
    body = {"messages": closed, "tools": [tool], "tool_choice": tool, "n": 4, "seed": 0, "max_tokens": 2000}
    choices = client.ask(CHAT, body)[1]["choices"]
    for choice in choices:
        assert choice["finish_reason"] == "tool_calls"
        ((_, arguments),) = calls_of(choice["message"])
        jsonschema.validate(arguments, parameters)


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


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder", "llama3", "ministral"])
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
