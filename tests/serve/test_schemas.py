"""Schemas with long numbers, and the limits on their size."""

import json
import operator
import random
from decimal import Decimal

import pytest

from quantkit.format import open_gguf
from quantkit.serve.calls.form import Form
from quantkit.serve.calls.grammar import lark_of
from quantkit.serve.constraint import Constraints
from quantkit.serve.grammars.keywords import SchemaError
from quantkit.serve.grammars.schemas import Schema
from quantkit.text.tokenizer import Tokenizer
from tests.runtime.common import ask
from tests.serve.common import CHAT, HELLO, dictate, schema

ID = 1234567890123456789
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


@pytest.fixture(scope="module")
def judge(tiny):
    """`judge(schema)(text)` gives whether the grammar lets a reply be that text."""
    tokenizer = Tokenizer(open_gguf(tiny))
    constraints = Constraints(tokenizer)

    def of(body, strict=True):
        constraint = constraints.of(lark_of(Form(answer=Schema(body, strict))))

        def allows(text):
            own = constraint.copy()
            try:
                for token in [*tokenizer.encode(text, add_bos=False), tokenizer.eos_id]:
                    own.accept(token)
            except SchemaError:
                return False
            return True

        return allows

    return of


def replies(client, body, **fields):
    status, reply = client.ask(CHAT, {"messages": ask("Hi"), "seed": 0, **schema(body), **fields})
    assert status == 200, reply
    return [json.loads(choice["message"]["content"]) for choice in reply["choices"]]


def test_a_random_model_gives_the_exact_numbers(start):
    client = start()
    for value in (ID, -ID, 2**53 + 1, 10**30 + 1, 0.9762551055929201, 1e-30, {"a": [ID, "é\\", None]}):
        assert replies(client, {"enum": [value]}) == replies(client, {"const": value}) == [value]
    near = {"type": "integer", "exclusiveMinimum": ID, "maximum": ID + 2}
    body = {"type": "object", "properties": {"id": near}, "required": ["id"], "additionalProperties": False}
    assert {one["id"] for one in replies(client, body, n=12, temperature=100)} == {ID + 1, ID + 2}


def test_bounds_are_exact(judge):
    rng = random.Random(0)
    values = [0, 5, -0.5, ID, -ID, 2**63 - 1, -(2**63), 2**64 - 1, 10**20, 3.141592653589793, -1e-20, 1.7e308]
    for _ in range(60):
        low, high = sorted(
            [rng.choice(values[:3]), rng.choice(values[3:])]
            if rng.random() < 0.5
            else rng.sample(values[3:], 2)
        )
        bounds = {rng.choice([*COMPARISONS][:2]): low, rng.choice([*COMPARISONS][2:]): high}
        kind = "integer" if high - low > 2 and rng.random() < 0.5 else "number"
        allows = judge({"type": kind, **bounds})
        texts = ["0", "7", "-7", "0.25", "-0.25"]
        for bound in (f"{Decimal(repr(low)):f}", f"{Decimal(repr(high)):f}"):
            texts += [bound, bound + ("01" if "." in bound else ".01"), bound[:-1] + rng.choice("123456789")]
            texts += [str(int(Decimal(bound)) + step) for step in (-1, 1, 10**17, -(10**17))]
        for text in texts:
            want = all(COMPARISONS[key](Decimal(text), Decimal(repr(one))) for key, one in bounds.items())
            assert allows(text) == (want and (kind == "number" or "." not in text)), (bounds, kind, text)


def test_what_surrounds_a_long_number_is_still_enforced(judge):
    allows = judge(
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "pattern": "^a+$", "maxLength": 2**63 - 1},
                "id": {"anyOf": [{"$ref": "#/$defs/id"}, {"type": "null"}], "default": 10**30},
                "size": {"type": "number", "maximum": 9},
                "pair": {
                    "type": "array",
                    "prefixItems": [{"type": "boolean"}],
                    "items": INT64,
                    "minItems": 2,
                    "maxItems": 3,
                },
                "more": {"type": "array", "items": {"$ref": "#"}},
            },
            "required": ["id"],
            "additionalProperties": {"type": "boolean"},
            "$defs": {"id": INT64},
        }
    )
    top = 2**63 - 1
    for good in (
        {"id": top},
        {"name": "aa", "id": None, "size": 1.5, "other": True, "last": False},
        {"id": -top - 1, "size": 2},
        {"id": 0, "pair": [True, top, 1], "more": [{"id": 1, "more": []}, {"id": top}]},
    ):
        for layout in ({}, {"indent": 2}, {"separators": ",:"}):
            assert allows(json.dumps(good, **layout)), (good, layout)
    for bad in (
        {},
        {"id": top + 1},
        {"name": "b", "id": 1},
        {"id": 1, "size": 10},
        {"id": 1, "size": True},
        {"id": 1, "other": 1},
        {"id": 1, "pair": [True]},
        {"id": 1, "pair": [1, 1]},
        {"id": 1, "pair": [True, 1, 2, 3]},
        {"id": 1, "more": [{"id": top + 1}]},
    ):
        assert not allows(json.dumps(bad)), bad


def test_what_cannot_be_exact_is_never_wrong(judge):
    even = judge(INT64 | {"multipleOf": 2})
    assert [even(str(number)) for number in (-4, 3, 2**63)] == [True, False, False]
    for body in ({"const": ID, "multipleOf": 1}, {"minimum": ID, "multipleOf": 1}):
        with pytest.raises(SchemaError, match=f"{ID} has too many digits"):
            judge(body)
        assert judge(body, strict=False)(str(ID))
    with pytest.raises(SchemaError, match="leads to no part"):
        judge({"$id": "urn:a/", "$ref": "b", "$defs": {"b": {"$id": "urn:a/b", "const": ID}}})
    with pytest.raises(SchemaError, match="range of a double"):
        judge({"type": "integer", "enum": [ID, float("inf")]})
    with pytest.raises(SchemaError, match="multipleOf"):
        judge({"type": "integer", "multipleOf": 4_000_000_007})


def chain(links, wrap=lambda reference: reference):
    definitions = {str(number): wrap({"$ref": f"#/$defs/{number + 1}"}) for number in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"const": 7}}}


def optional(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(count)}}


def nested(levels, inner=1):
    return nested(levels - 1, {"a": inner}) if levels else inner


def test_large_schemas_work_up_to_the_limits(start, tiny, monkeypatch):
    def deep(node):
        for _ in range(24):
            node = {"type": "array", "items": node}
        return node

    client = start()
    assert replies(client, chain(500)) == [7]
    dictate(monkeypatch, tiny, "[[]]")
    assert replies(client, chain(500, deep)) == [[[]]]  # 12,000 levels
    monkeypatch.undo()
    dictate(monkeypatch, tiny, json.dumps(want := {"p3": 1, "p549": 2}))
    assert replies(client, optional(550)) == replies(client, optional(2000)) == [want]


def test_past_the_limits_is_refused(start):
    client = start(context=4096)
    for body, cause in [
        (chain(1000), "1,000 $refs that lead to further ones, and the limit is 500"),
        (optional(2001), "the limit is 2,000"),
        ({"anyOf": [{}] * 20_000}, "the limit is 20,000"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "integer", "minimum": ID + 1, "maximum": ID}, "cannot be enforced"),
        ({"properties": {"a": INT64, "b": {"$ref": "#/nowhere"}}}, "leads to no part"),
    ]:
        status, reply = client.ask(CHAT, HELLO | schema(body))
        assert (status, cause in reply["error"]["message"]) == (400, True), reply

    def with_arguments(text):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}
        return client.ask(CHAT, HELLO | {"messages": [*ask("Hi"), call]})

    assert with_arguments(json.dumps(nested(200)))[0] == 200
    status, reply = with_arguments('{"a":' * 2000 + "1" + "}" * 2000)
    assert (status, "more than 200 levels" in reply["error"]["message"]) == (400, True)
    tool = {"type": "function", "function": {"name": "f", "parameters": nested(195)}}
    for change in (
        schema({"const": nested(195, ID)}),
        {"tools": [tool]},
        {"chat_template_kwargs": nested(198)},
    ):
        assert client.ask(CHAT, HELLO | change)[0] in (200, 400)
