"""A JSON schema as rules of llguidance's Lark.

llguidance compiles schemas itself, but rounds long numbers, such as 64-bit ids and bounds. So those are
spelled out here, with the objects and arrays that lead to them, and every other part is left to it.
"""

import json
from collections.abc import Iterator
from typing import Any

from quantkit.serve.number_ranges import Bound, range_terminal
from quantkit.serve.schemas import (
    LOWER_BOUNDS,
    MOST_REPEATS,
    UPPER_BOUNDS,
    WHITE_SPACE,
    Node,
    Schema,
    decimal,
    is_number,
    unenforceable,
)

_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_BOUNDS = (*LOWER_BOUNDS, *UPPER_BOUNDS)
_TEXT_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_CHOICES = ("$ref", "allOf", "anyOf", "oneOf")
_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_BOUNDS, (int, float, bool)),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), (list,)),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(("minItems", "maxItems"), (int,)),
    "type": (str, list),
    "properties": (dict,),
    "$ref": (str,),
    # With no form that is spelled out here, so a part that has one is left to llguidance.
    **dict.fromkeys(("multipleOf", "not", "if", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("patternProperties", "propertyNames", "minProperties", "maxProperties"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"), ()),
    **dict.fromkeys(("uniqueItems", "contains", "additionalItems", "unevaluatedItems"), ()),
}
_MOST_DIGITS = 400  # a double has up to 324
_SPACE, _COMMA = "JSON_SPACE?", 'JSON_SPACE? "," JSON_SPACE?'
_NAME = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'


class JsonRules:
    """For all the schemas of one grammar."""

    def __init__(self) -> None:
        self.lines = [f"JSON_SPACE: /{WHITE_SPACE}/"]
        self._by_body: dict[str, str] = {}
        self._by_node: dict[tuple[Schema, int], str] = {}
        self._pending: list[tuple[str, Schema, Node]] = []

    def rule(self, schema: Schema, node: Node) -> str:
        """The name of the rule for a part of a schema."""
        name = self._name(schema, node)
        while self._pending:
            own, schema, node = self._pending.pop()
            choices = list(self._choices(schema, node)) if _can_spell(schema, node) else [schema.rule(node)]
            if not choices:
                raise unenforceable("a part of it allows no value")
            self.lines.append(f"{own}: {' | '.join(choices)}")
        return name

    def _name(self, schema: Schema, node: Node) -> str:
        if (key := (schema, id(node))) not in self._by_node:
            if schema.is_rounded(node):
                self._by_node[key] = f"exact{len(self._by_node)}"
                self._pending.append((self._by_node[key], schema, node))
            else:
                self._by_node[key] = self._define(schema.rule(node))
        return self._by_node[key]

    def _define(self, body: str, prefix: str = "json") -> str:
        """A prefix in capitals makes a terminal."""
        if body not in self._by_body:
            self._by_body[body] = name = f"{prefix}{len(self._by_body)}"
            self.lines.append(f"{name}: {body}")
        return self._by_body[body]

    def _choices(self, schema: Schema, node: Node) -> Iterator[str]:
        if node.keys() & _CHOICES:
            yield from (self._name(schema, one) for one in schema.children(node) if one is not False)
        elif "const" in node or "enum" in node:
            listed = [node["const"]] if "const" in node else node["enum"]
            if values := [_literal(value) for value in listed if _fits(value, node)]:
                yield self._define(" | ".join(values), "VALUE")
        else:
            for kind in _types(node):
                if kind == "object":
                    yield self._object(schema, node)
                elif kind == "array":
                    yield self._array(schema, node)
                elif kind in ("integer", "number"):
                    yield self._define(range_terminal(_bounds(node), whole=kind == "integer"), "NUMBER")
                else:
                    own = {key: node[key] for key in _TEXT_KEYWORDS if key in node}
                    yield self._define(schema.rule({"type": kind, **own}))

    def _object(self, schema: Schema, node: Node) -> str:
        """Properties come in the schema's order, as in llguidance's objects."""
        others, required = node.get("additionalProperties", True), dict.fromkeys(node.get("required", ()))
        listed = node.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}

        def member(name: str, own: Node) -> str:
            return self._define(f'{name} {_SPACE} ":" {_SPACE} {self._name(schema, own)}')

        # From the last to the first: the members from here on, with and without one before them.
        later = opening = '""'
        if others is not False:
            taken = f" & ~({' | '.join(map(_literal, listed))})" if listed else ""
            name = self._define(_NAME + taken, "NAME")
            later = self._define(f"({_COMMA} {member(name, others)})*")
            opening = self._define(f"({member(name, others)} {later})?")
        for name, own in reversed(listed.items()):
            if name in required:
                opening = self._define(f"{member(_literal(name), own)} {later}")
                later = self._define(f"{_COMMA} {opening}")
            elif own is not False:
                here = self._define(f"{member(_literal(name), own)} {later}")
                opening = self._define(f"{here} | {opening}")
                later = self._define(f"{_COMMA} {here} | {later}")
        return f'"{{" {_SPACE} {opening} {_SPACE} "}}"'

    def _array(self, schema: Schema, node: Node) -> str:
        first, others = node.get("prefixItems", []), node.get("items", True)
        least, most = node.get("minItems", 0), min(node.get("maxItems", MOST_REPEATS), MOST_REPEATS)
        most = min(most, len(first)) if others is False else most
        if not 0 <= least <= most:
            raise unenforceable("an array in it has no possible length")
        first, rest = (first or [others])[:most], '""'
        if most > len(first):
            counts = f"{max(least - len(first), 0)},{most - len(first) if most < MOST_REPEATS else ''}"
            rest = self._define(f"({_COMMA} {self._name(schema, others)}){{{counts}}}")
        for index, own in reversed(list(enumerate(first))):
            items = f"{_COMMA * bool(index)} {self._name(schema, own)} {rest}"
            rest = self._define(items if index < least else f"({items})?")
        return f'"[" {_SPACE} {rest} {_SPACE} "]"'


def _can_spell(schema: Schema, node: Node) -> bool:
    used: set[str] = node.keys() & {*_KEYWORDS, *_TEXT_KEYWORDS, "const"}
    if not all(type(node[key]) in _KEYWORDS[key] for key in used & _KEYWORDS.keys()):
        return False
    if not all(isinstance(name, str) for name in [*node.get("required", ()), *_types(node)]):
        return False
    if any(len(f"{bound.value:f}") > _MOST_DIGITS for bound in _bounds(node)):
        return False
    if used & {"const", "enum"}:
        return used <= {"const", "type", *_BOUNDS} or used <= {"enum", "type", *_BOUNDS}
    if not used & {*_CHOICES}:
        return True
    branches = list(schema.children(node))
    if len(used - {"type"}) > 1 or None in branches:
        return False
    if len(branches) > 1 and ("allOf" in used or ("oneOf" in used and schema.strict)):
        return False
    return "type" not in used or all(
        isinstance(one, dict) and one.get("type") in (node["type"], *_types(node)) for one in branches
    )


def _types(node: Node) -> list[str]:
    kinds = node.get("type", _TYPES)
    return kinds if isinstance(kinds, list) else [kinds]


def _bounds(node: Node) -> Iterator[Bound]:
    for is_lower, (plain, exclusive) in ((True, LOWER_BOUNDS), (False, UPPER_BOUNDS)):
        if is_number(node.get(plain)):  # in draft 4, the other keyword is a flag
            yield Bound(decimal(node[plain]), is_lower, node.get(exclusive) is not True)
        if is_number(node.get(exclusive)):
            yield Bound(decimal(node[exclusive]), is_lower, False)


def _fits(value: Any, node: Node) -> bool:
    if not is_number(value):
        kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
        return kinds[type(value)] in _types(node)
    has_type = "number" in _types(node) or ("integer" in _types(node) and value == int(value))
    return has_type and all(bound.allows(decimal(value)) for bound in _bounds(node))


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f'"[" {_SPACE} {f" {_COMMA} ".join(map(_literal, value))} {_SPACE} "]"'
    if isinstance(value, dict):
        members = (f'{_literal(name)} {_SPACE} ":" {_SPACE} {_literal(own)}' for name, own in value.items())
        return f'"{{" {_SPACE} {f" {_COMMA} ".join(members)} {_SPACE} "}}"'
    if isinstance(value, float):
        return f'("{value!r}" | "{decimal(value):f}")'
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\x7f")
