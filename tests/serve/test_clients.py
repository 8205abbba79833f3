"""The vendors' own clients against a server whose model is told what to say."""

import asyncio
import json

import anthropic
import ollama
import openai
import pydantic
import pytest

from quantkit.serve.generation import Generation
from tests.runtime.common import ask
from tests.serve.common import AGENTIC, dictate, official

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ROME, OSLO = (
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Rome", "Oslo")
)
CALLING = f"<think>Hm.</think>Wait.{ROME}\n{OSLO}"
HISTORY = (
    f"<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nHi<|im_end|><|im_start|>assistant\n"
    f"<think>Hm.</think>Wait.{ROME}{OSLO}<|im_end|><|im_start|>tool weather\nSun<|im_end|>"
    "<|im_start|>tool weather\nSnow<|im_end|><|im_start|>assistant\n"
)
"""What the reply above and its results must make of the next prompt, in every dialect."""
RESULTS = ("Sun", "Snow")


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture
def client(start):
    return start(context=2048, template=AGENTIC, api_keys=("key",))


@pytest.fixture
def say(monkeypatch, tiny):
    def say(*texts):
        monkeypatch.setattr(Generation, "take", take)
        dictate(monkeypatch, tiny, *texts)

    take = Generation.take
    return say


def checked(reply):
    """The clients themselves check nothing."""
    type(reply).model_validate(reply.to_dict())
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_responses(client, say, last_prompt, stream):
    def respond(**request):
        request = {"model": "any", "instructions": "Be brief.", "store": False, **request}
        if not stream:
            return checked(api.responses.create(**request))
        events = list(map(checked, api.responses.create(**request, stream=True)))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        final = events[-1].response
        assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
        for item in final.output:
            deltas = [one.delta for one in events if one.type.endswith(".delta") and one.item_id == item.id]
            assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
        return final

    tools = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "web_search"}]
    with official(client, "key") as api:
        say(CALLING, "Fine.")
        reply = respond(input="Hi", tools=tools, reasoning={"effort": "high", "summary": "auto"})
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm.", "Wait.", "completed")
        assert [json.loads(call.arguments)["city"] for call in calls] == ["Rome", "Oslo"]
        assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": text}
            for call, text in zip(calls, RESULTS, strict=True)
        ]
        request = {"input": [*ask("Hi"), *reply.output, *results], "tools": tools}
        reply = respond(**request, max_output_tokens=2)
        assert last_prompt().endswith(HISTORY)
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        counted = api.responses.input_tokens.count(**request, instructions="Be brief.")
        assert counted.input_tokens == reply.usage.input_tokens


def test_responses_helpers_and_errors(client, say):
    with official(client, "key") as api:
        say('{"city": "Rome"}', 'No {"city": "Rome"}')
        with api.responses.stream(model="any", input="Hi", text_format=Place) as stream:
            assert stream.get_final_response().output_parsed == Place(city="Rome")
        reply = api.responses.create(
            input="Hi",
            text={"format": {"type": "json_object"}},
            max_output_tokens=3,
            top_logprobs=2,
            extra_body={"logit_bias": {"{": 50}},  # or chance may begin it with white space
        )
        assert reply.output_text.startswith("{")
        assert len(reply.output[0].content[0].logprobs[0].top_logprobs) == 2
        with pytest.raises(openai.BadRequestError, match="stores nothing"):
            api.responses.create(input="Hi", previous_response_id="resp_1")


def test_the_agents_sdk_with_its_defaults(client, say, last_prompt, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send its traces to OpenAI
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{client.port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Gives the weather in a city."""
        asked.append(city)
        return {"Rome": "Sun", "Oslo": "Snow"}[city]

    async def converse():
        agent, script = (
            agents.Agent("Guide", instructions="Be brief.", tools=[weather]),
            (f"<think>Hm.</think>{ROME}", OSLO, "Go south."),
        )
        say(*script)
        whole = await agents.Runner.run(agent, "Hi")
        say(*script)
        streamed = agents.Runner.run_streamed(agent, "Hi")
        async for _ in streamed.stream_events():
            pass
        return whole.final_output, streamed.final_output

    assert asyncio.run(converse()) == ("Go south.", "Go south.")
    assert asked == ["Rome", "Oslo"] * 2
    assert (
        f"</think>{ROME}<|im_end|><|im_start|>tool weather\nSun<|im_end|><|im_start|>assistant\n{OSLO}"
        in last_prompt()
    )


def test_chat_with_the_older_functions(client, say, last_prompt):
    request = {
        "model": "any",
        "functions": [{"name": "weather", "parameters": CITY}],
        "function_call": "auto",
    }
    with official(client, "key") as api:
        say(ROME, ROME, "Fine.")
        (choice,) = checked(api.chat.completions.create(**request, messages=ask("Hi"))).choices
        call = choice.message.function_call
        assert (choice.finish_reason, call.name, call.arguments) == (
            "function_call",
            "weather",
            '{"city": "Rome"}',
        )
        chunks = api.chat.completions.create(**request, messages=ask("Hi"), stream=True)
        parts = filter(None, (checked(chunk).choices[0].delta.function_call for chunk in chunks))
        assert "".join(part.arguments for part in parts) == call.arguments
        result = {"role": "function", "name": "weather", "content": "Sun"}
        api.chat.completions.create(**request, messages=[*ask("Hi"), choice.message, result])
    assert f"{ROME}<|im_end|><|im_start|>tool weather\nSun" in last_prompt()


def claude(client, key="key"):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{client.port}", api_key=key, max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(client, say, last_prompt, stream):
    def create(**request):
        request = {"model": "any", "max_tokens": 300, **request}
        if not stream:
            return checked(api.messages.create(**request))
        with api.messages.stream(**request) as events:
            return events.get_final_message()

    cached = {"cache_control": {"type": "ephemeral"}}
    request = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=a5145;"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        "tools": [{"name": "weather", "input_schema": CITY, **cached}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    with claude(client) as api:
        say(CALLING, "One. Two.")
        reply = create(**request, messages=ask("Hi"))
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert [call.input for call in calls] == [{"city": "Rome"}, {"city": "Oslo"}]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
            for call, text in zip(calls, RESULTS, strict=True)
        ]
        request["messages"] = [*ask("Hi"), {"role": "assistant", "content": reply.content}, *ask(results)]
        reply = create(**request, stop_sequences=[" Tw"])
        assert last_prompt().endswith(HISTORY)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
            "One.",
            "stop_sequence",
            " Tw",
        )
        assert reply.usage.cache_read_input_tokens > 0
        total = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert api.messages.count_tokens(model="any", **request).input_tokens == total

        say(ROME)
        forced = {"tool_choice": {"type": "tool", "name": "weather"}, "thinking": {"type": "disabled"}}
        assert create(**request | forced, max_tokens=45).stop_reason == "max_tokens"
        assert last_prompt().endswith("<think></think>")


def test_anthropics_formats_and_errors(client, say):
    request, long = {"model": "any", "max_tokens": 50, "messages": ask("Hi")}, ask("é" * 2000)
    with claude(client, "wrong") as api, pytest.raises(anthropic.AuthenticationError) as caught:
        api.messages.create(**request)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    with claude(client) as api:
        say('{"city": "Rome"}')
        assert api.messages.parse(**request, output_format=Place).parsed_output == Place(city="Rome")
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            api.messages.create(**request | {"messages": long})
        assert api.messages.count_tokens(model="any", messages=long).input_tokens > 4000


def llama(client, key="key"):
    return ollama.Client(f"http://127.0.0.1:{client.port}", headers={"Authorization": f"Bearer {key}"})


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_chat(client, say, last_prompt, stream):
    def weather(city: str):
        """Gives the weather in a city."""

    def chat(messages, **request):
        reply = api.chat("tiny:latest", messages, tools=[weather], stream=stream, keep_alive="5m", **request)
        chunks = list(reply) if stream else [reply]
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        texts = {
            key: "".join(chunk.message.get(key) or "" for chunk in chunks) for key in ("content", "thinking")
        }
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
        return ollama.Message(role="assistant", **texts, tool_calls=calls), chunks[-1]

    with llama(client) as api:
        say(CALLING, "One. Two.", ROME)
        messages = [{"role": "system", "content": "Be brief."}, *ask("Hi")]
        message, last = chat(messages, think=True)
        assert (message.thinking, message.content, last.done_reason) == ("Hm.", "Wait.", "stop")
        assert [call.function.arguments for call in message.tool_calls] == [
            {"city": "Rome"},
            {"city": "Oslo"},
        ]
        assert last.total_duration > last.eval_duration > last.eval_count > 0
        messages += [
            message,
            *({"role": "tool", "tool_name": "weather", "content": text} for text in RESULTS),
        ]
        assert (
            chat(messages, options={"stop": [" Tw"], "num_ctx": 8192, "num_predict": -2})[0].content == "One."
        )
        assert last_prompt().endswith(HISTORY)
        message, last = chat(messages, think=False, options={"num_predict": 45})
        assert (message.tool_calls, last.done_reason) == ([], "length")  # half a call must not be run
        assert last_prompt().endswith("<think></think>")


def test_ollama_generate_and_the_list_of_models(client, say, last_prompt):
    with llama(client) as api:
        say("<think>Hm.</think>So.")
        reply = api.generate("tiny", "Hi", system="Be brief.", logprobs=True)
        assert (reply.thinking, reply.response, len(reply.logprobs)) == ("Hm.", "So.", reply.eval_count - 1)
        chunks = list(api.generate("tiny", "Why?", context=reply.context, stream=True))
        assert "".join(chunk.response for chunk in chunks) == "So."
        assert last_prompt().endswith("So.<|im_end|><|im_start|>user\nWhy?<|im_end|><|im_start|>assistant\n")
        assert api.generate("tiny", "Raw", raw=True, options={"num_predict": 1}).eval_count == 1
        assert last_prompt() == "Raw"
        for form in ("json", CITY):
            assert (
                api.generate("tiny", "Hi", format=form, think=False, options={"num_predict": 2}).response[0]
                == "{"
            )
        assert api.generate("tiny").done_reason == "load"

        (entry,), shown = api.list().models, api.show("tiny")
        assert (entry.model, entry.details.family, api.ps().models[0].context_length) == (
            "tiny",
            "llama",
            2048,
        )
        assert (shown.modelinfo["llama.context_length"], shown.template) == (2048, AGENTIC)
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert api.pull("tiny").status == "success"
        with pytest.raises(ollama.ResponseError, match="'owner/other' was not found") as caught:
            api.pull("owner/other")
        assert caught.value.status_code == 404
    with llama(client, "wrong") as api, pytest.raises(ollama.ResponseError, match=r"^The API key"):
        api.list()
