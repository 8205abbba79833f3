"""The grammar never fights a natural way to write a valid call, and the parser loses none."""

import enum
import itertools
import json
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from quantkit.serve.calls.parsing import ReplyParser
from quantkit.serve.grammars.keywords import SchemaError
from quantkit.serve.grammars.schemas import Schema
from tests.serve.replies import QUESTION, STYLES, Speaker, calling, template_of, vocabulary_for
from tests.tiny_models import CHATML

NOTATIONS = ["hermes", "qwen3-coder", "glm", "deepseek-v4", "lfm", "gemma4"]
INTEGER, STRING, NULL = ({"type": kind} for kind in ("integer", "string", "null"))
READ = {"read": {"properties": {"path": STRING, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}}
READ_A = [("read", {"path": "a"})]


class Unit(enum.StrEnum):
    METRE = "m"
    NONE = "none"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Pydantic(BaseModel):
    unit: Unit = Field(Unit.METRE, description="A")
    maybe_unit: Unit | None = None
    maybe: str | None = None
    short: Annotated[str, Field(min_length=5, max_length=6)] | None = None
    either: int | str = 0
    texts: list[str] | Annotated[str, Field(max_length=3)] = ""
    mixed: Literal[1, "a", True] = 1
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    pair: tuple[int, str] = (0, "")
    counts: dict[str, int] = {}
    anything: Any = None
    uuid: UUID | None = None


# What each parameter takes, and what it does not.
PYDANTIC = {
    "unit": (["m", "none"], ["x", 1]),
    "maybe_unit": (["none", None], ["x"]),
    "maybe": (["x", "12", "", None], []),
    "short": (["abcde", None], ["abc", "abcdefg"]),
    "either": ([1, "1x", "true"], []),
    "texts": ([["a", "b"], "ab"], ["abcd", [1]]),
    "mixed": ([1, "a", True], [2, "b"]),
    "pet": ([{"lives": 1, "kind": "cat"}, {"friend": {"kind": "dog"}, "kind": "dog"}], [{"lives": 1}]),
    "pair": ([[1, "a"]], [[1], ["a", 1]]),
    "counts": ([{"a b": 1}], [{"a": "b"}]),
    "anything": (["x", 1.5, [None], {"a": False}], []),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
}
PART = {"type": "object", "additionalProperties": False}
ZOD = {
    "nullable": ({"type": ["string", "null"]}, ["x", None], []),
    "openapi": (INTEGER | {"nullable": True}, [1, None], ["x"]),
    "optional": ({"anyOf": [{"not": {}}, STRING]}, ["12"], []),
    "same": ({"$ref": "#/properties/optional/anyOf/1"}, ["12"], []),
    "wrapped": ({"allOf": [{"$ref": "#/properties/literal"}], "description": "A"}, ["7"], ["8"]),
    "literal": (STRING | {"const": "7"}, ["7"], ["8"]),
    "email": (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z.]+$"}, ["a@b.c"], ["a"]),
    "word": (STRING | {"pattern": r"\b(a)\1"}, ["aa"], []),
    "path": (STRING | {"pattern": r"^\/a|b\d$"}, ["/ax", "xb1"], ["x/a"]),
    "int": (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1, "multipleOf": 2}, [4], [3]),
    "tuple": ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [[1, "a"]], [["a"]]),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [[1, 2]], [["a"]]),
    "record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "both": (
        {"allOf": [PART | {"properties": {name: INTEGER}, "required": [name]} for name in "ab"]},
        [{"b": 1, "a": 2}],
        [{"a": 1}],
    ),
    "decimal": ({"anyOf": [{"type": "number"}, STRING | {"pattern": r"^(?!^[-+.]*$)[\d.]*$"}]}, [1.5], []),
}


def caller(speaker, tools, **options):
    """Gives the arguments that come back when the template writes some, or None if they are forbidden."""
    listen, (name,) = speaker.listener(tools, **options), tools

    def call(arguments):
        text = speaker.render([QUESTION, calling([(name, arguments)])], {}, False)
        heard = listen(text.rpartition("assistant\n")[2].removesuffix("<|im_end|>"))
        return heard and heard[2][0][1]

    return call


def check_values(call, cases):
    for name, (good, bad) in cases.items():
        for value in good:
            assert json.dumps(call({name: value})) == json.dumps({name: value})
        for value in bad:
            assert call({name: value}) is None, (name, value)


@pytest.mark.parametrize("style", NOTATIONS)
def test_properties_come_in_any_order(speaker, style):
    call = caller(speaker(style), READ)
    for order in itertools.permutations({"limit": 5, "offset": 2, "path": "a"}.items()):
        assert call(dict(order)) == dict(order)
    assert call({"limit": 5}) is call({}) is call({"path": "a", "limit": "x"}) is None
    wide = {f"p{number}": INTEGER for number in range(70)}
    call = caller(speaker(style), {"f": {"properties": wide, "required": ["p5"]}})
    assert call(arguments := {"p69": 1, "p5": 2, "p0": 3}) == arguments
    assert call({"p0": 1}) is None


def test_no_property_comes_twice(speaker):
    listen = speaker("ministral").listener(READ)
    assert listen('[TOOL_CALLS]read[ARGS]{"path": "a", "limit": 1, "limit": 2}') is None


def test_properties_that_nobody_asked_for_wait_for_the_required(speaker):
    call = caller(speaker("hermes"), READ)
    assert [call({"path": "a", "x": 1}), call({"x": 1, "path": "a"})] == [{"path": "a", "x": 1}, None]


def test_an_answer_keeps_only_its_required_properties_in_order(speaker):
    listen = speaker("hermes").listener({}, {"type": "object", **READ["read"], "required": ["path", "limit"]})
    for names in itertools.permutations(values := {"limit": 5, "offset": 2, "path": "a"}):
        heard = listen(json.dumps({name: values[name] for name in names}))
        assert bool(heard) == (names.index("path") < names.index("limit"))


@pytest.mark.parametrize("style", NOTATIONS)
def test_the_types_of_pydantic(speaker, style):
    check_values(caller(speaker(style), {"f": Pydantic.model_json_schema()}, strict=True), PYDANTIC)
    call = caller(speaker(style), {"f": Dog.model_json_schema()})  # its root is a $ref
    assert call(arguments := {"friend": {"kind": "dog"}, "kind": "dog"}) == arguments


@pytest.mark.parametrize("style", NOTATIONS)
def test_the_types_of_zod(speaker, style):
    tool = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {k: v[0] for k, v in ZOD.items()},
    }
    check_values(caller(speaker(style), {"f": tool}), {name: case[1:] for name, case in ZOD.items()})
    with pytest.raises(SchemaError, match=r"look-around|pattern"):
        speaker(style).listener({"f": {"properties": {"email": ZOD["email"][0]}}}, strict=True)


@pytest.mark.parametrize("style", NOTATIONS)
def test_arguments_that_the_schema_does_not_list(speaker, style):
    call = caller(speaker(style), {"f": {"properties": {"a": STRING}, "additionalProperties": INTEGER}})
    assert call(arguments := {"b": 1, "a": "2", "ab": 3}) == arguments
    assert call({"b": "x"}) is None
    either = {"properties": {"a": STRING, "b": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    call = caller(speaker(style), {"f": either})
    assert [call({"b": 1}), call({"a": "1"}), call({})] == [{"b": 1}, {"a": "1"}, None]


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("llama3", '{"type": "function", "name": "read", "parameters": {"path": "a"}}'),
        ("llama3", '{"name":"read","parameters":{"path":"a"}}'),
        ("llama3", '<|python_tag|>{\n  "name": "read",\n  "arguments": {\n    "path": "a"\n  }\n}'),
        ("hermes", '<tool_call>{"name":"read","arguments":{"path":"\\u0061"}}</tool_call>\n'),
        ("hermes", '<tool_call>\n{"arguments": {"path": "a"}, "name": "read"}\n</tool_call>'),
        ("qwen3-coder", "<function=read>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3-coder", "<function=read><parameter=path>a</parameter></function>"),
        ("mistral", '[TOOL_CALLS] [{"name": "read", "arguments": {"path": "a"}}]'),
        ("mistral-small", '[TOOL_CALLS]read[ARGS]{"path": "a"}'),
        ("kimi", '<|one|>functions.read:12<|tool_call_argument_begin|>{"path": "a"}<|done|>'),
        ("lfm", "<|tool_call_start|>[read(\n  path = 'a'\n)]<|tool_call_end|>"),
        ("lfm", r"<|tool_call_start|>[read(path='\x61')]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>call:read{<|q|>path<|q|>: <|q|>a<|q|>}<tool_call|>"),
        ("gpt-oss", '<|channel|>analysis to=functions.read <|constrain|>json<|message|>{"path":"a"}'),
    ],
)
def test_other_ways_to_write_a_call(speaker, style, reply):
    for must_call in (False, True):
        assert speaker(style).listener(READ, must_call=must_call)(reply) == ("", "", READ_A)


def test_what_only_looks_like_a_call_is_text(speaker):
    for style, text in (
        ("qwen3-coder", "#include <functional> <function=other>"),
        ("llama3", '{"name": "Bob"}'),
    ):
        assert speaker(style).listener(READ)(text) == ("", text, [])
    text = '[THINK]If[/THINK][TOOL_CALLS]read[ARGS]{"path": "a"}'
    listen = speaker("ministral").listener(READ)
    assert listen(text) == ("If", "", READ_A)
    assert listen(text, literal=[(0, len(text))]) == ("", text, [])  # in ordinary tokens
    text = "<|tool_call>call:read{path:<|q|>a<|q|>b<|q|>}<tool_call|>"
    inner = text.index("a<|q|>") + 1
    assert speaker("gemma4").listener(READ)(text, [(inner, inner + 5)])[2] == [("read", {"path": "a<|q|>b"})]


def test_strings_that_hold_their_own_delimiters(speaker):
    for style, text in (("qwen3-coder", "<parameter>x</parameter>\n<tool_call>"), ("minicpm", "<p>x</p>")):
        assert caller(speaker(style), READ)({"path": text}) == {"path": text}
    reply = r"""<|tool_call_start|>[read(path='f(\'a\', "b")\n\\\d')]<|tool_call_end|>"""
    assert speaker("lfm").listener(READ)(reply)[2] == [("read", {"path": "f('a', \"b\")\n\\\\d"})]


def test_a_call_ends_reasoning_that_was_left_open(speaker):
    for style, reply in (
        (
            "qwen3-coder",
            "<think>If\n<tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>\n</function>",
        ),
        ("ministral", '[THINK]If[TOOL_CALLS]read[ARGS]{"path": "a"}'),
    ):
        assert speaker(style).listener(READ)(reply) == ("If", "", READ_A)


def test_the_tokens_tell_the_format_where_the_template_does_not(tmp_path):
    for tokens, call, text in (
        (["<|tool_call_start|>", "<|tool_call_end|>"], '[read(path="a")]', "Reading."),
        (["<|tool_call|>", "<|/tool_call|>"], '[{"name": "read", "arguments": {"path": "a"}}]', ""),
    ):
        own = Speaker(vocabulary_for(tmp_path / f"{len(text)}.gguf", CHATML, tokens), CHATML)
        assert own.listener(READ)(call.join(tokens) + text) == ("", text, READ_A)
        assert call.join(tokens) in own.render([QUESTION, calling(READ_A)], READ)


def test_ids_are_given_the_form_that_the_template_needs(speaker, tmp_path):
    history = [QUESTION, calling(READ_A * 2), {"role": "tool", "tool_call_id": "call_1", "content": "So"}]
    assert "<|one|>functions.read:1<|" in speaker("kimi").render(history, READ)
    source = template_of(*STYLES["mistral"]).replace(
        "{{ c.id }}", "{{ c.id if c.id | length == 9 else raise_exception('id') }}"
    )
    source += "{{ messages[-1].tool_call_id }}"
    prompt = Speaker(vocabulary_for(tmp_path / "v.gguf", source), source).render(history, READ)
    assert f'"id": "{prompt[-9:]}"}}]' in prompt


def test_a_long_argument_is_passed_on_as_it_comes(speaker):
    form = speaker("qwen3-coder").style.form("start", None, {"read": Schema(READ["read"])})
    parser = ReplyParser(form, True)
    parser.feed("<function=read>\n<parameter=path>\nx")
    assert parser.feed(' "y"') == [{"tool_calls": [{"index": 0, "function": {"arguments": r" \"y\""}}]}]
