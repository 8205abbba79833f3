"""The official client against `quantkit serve` and a real model."""

import json

import numpy as np
import openai
import pydantic
import pytest

import quantkit
from bench.server import serving
from tests.runtime.common import ask
from tests.serve.common import official

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

QUESTION = {"model": "smol", "messages": ask("What is the capital of France?"), "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "parameters": CITY | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def client(smollm):
    llama_flags = "-c 133072 -fa 1 -a smol --jinja --rope-scaling yarn --yarn-orig-ctx 133072 -ngl 99"
    with serving("-m", smollm(), *llama_flags.split(), "-t", 1) as (client, _), official(client) as api:
        yield api


@pytest.fixture(scope="module")
def model(smollm):
    return quantkit.load(smollm(), threads=1, context=256)


def streamed(client, **request):
    chunks = list(client.chat.completions.create(**request, stream=True))
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1].choices[
        0
    ].finish_reason


def test_chat_whole_and_streamed(client, model):
    assert [one.id for one in client.models.list()] == [client.models.retrieve("smol").id] == ["smol"]
    whole = client.chat.completions.create(**QUESTION, max_tokens=40)
    (choice,), usage = whole.choices, whole.usage
    assert "Paris" in choice.message.content
    assert choice.message.content == "".join(model.chat(QUESTION["messages"], temperature=0))
    assert choice.finish_reason == "stop"
    assert usage.completion_tokens == len(model.tokenizer.encode(choice.message.content)) + 1

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**QUESTION, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert len(chunks) == usage.completion_tokens + 1
    assert (last.choices, last.usage.total_tokens) == ([], usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    for reply in (whole, *chunks, last):  # the client itself checks nothing
        type(reply).model_validate(reply.to_dict())


def test_a_stop_string_that_begins_inside_a_token_and_spans_others(client):
    request = QUESTION | {"stop": ["never", "ance is Pa"]}
    (choice,) = client.chat.completions.create(**request).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of Fr", "stop")
    assert streamed(client, **request) == ("The capital of Fr", "stop")


def test_characters_that_take_several_tokens(client, model):
    text = "🦜鬱"
    assert all(len(model.tokenizer.encode(character)) > 1 for character in text)
    form = {"type": "json_schema", "json_schema": {"name": "bird", "schema": {"const": text}}}
    assert streamed(client, **QUESTION, response_format=form) == (f'"{text}"', "stop")


def test_a_seed_repeats_and_choices_differ(client):
    def replies(seed):
        request = {
            "model": "smol",
            "prompt": "Once",
            "temperature": 1.5,
            "max_tokens": 8,
            "n": 2,
            "seed": seed,
        }
        return [choice.text for choice in client.completions.create(**request).choices]

    assert (first := replies(5)) == replies(5)
    assert len({*first, *replies(6)}) == 4


def test_logprobs_of_a_prompt_and_its_continuation(client, model):
    request = {"model": "smol", "prompt": "One, two, three, four, five, six,", "temperature": 0}
    (choice,) = client.completions.create(**request, max_tokens=2, echo=True, logprobs=2).choices
    assert choice.text == request["prompt"] + " seven,"
    tokens, scores = model.tokenizer.encode(choice.text), choice.logprobs
    logits = model.logits(tokens).astype(np.float64)
    want = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert scores.token_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], want[range(len(tokens) - 1), tokens[1:]], atol=1e-4)
    np.testing.assert_allclose(list(scores.top_logprobs[-1].values()), np.sort(want[-2])[:-3:-1], atol=1e-4)
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))


def test_structured_output(client):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        millions: int = pydantic.Field(ge=1, le=30)

    assert isinstance(
        client.chat.completions.parse(**QUESTION, response_format=Place).choices[0].message.parsed, Place
    )


def test_a_tool_call_and_its_result(client):
    request = QUESTION | {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 60}
    with client.chat.completions.stream(
        **request, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) in ({"city": "Paris"}, {"city": "Rome"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    request |= {"messages": [*QUESTION["messages"], choice.message, result], "max_tokens": 4}
    assert client.chat.completions.create(**request, tool_choice="none").choices[0].message.content


def test_errors_have_their_classes(client):
    with pytest.raises(openai.BadRequestError, match="133073 tokens.*133072 tokens") as caught:  # noqa: RUF043
        client.completions.create(model="smol", prompt=[5] * 133073)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.NotFoundError, match="has smol"):
        client.models.retrieve("other")
