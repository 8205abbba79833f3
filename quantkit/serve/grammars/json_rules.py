"""A JSON schema as rules, for values in JSON or in a notation like it.

llguidance compiles schemas itself, but only to JSON, with properties in the schema's order, and it rounds
long numbers such as 64-bit ids. So what needs more is spelled out here, and every other part is left to it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantkit.serve.grammars.keywords import (
    BOUNDS,
    CHOICES,
    CONSTRAINING,
    SPELLED,
    TEXT_KEYWORDS,
    Node,
    bounds,
    decimal,
    is_well_formed,
    listed_values,
    types,
    unenforceable,
)
from quantkit.serve.grammars.number_ranges import range_terminal
from quantkit.serve.grammars.patterns import any_of
from quantkit.serve.grammars.rules import ANY, Rules, choice, exactly
from quantkit.serve.grammars.schemas import MOST_REPEATS, WHITE_SPACE, Schema, has_rounded
from quantkit.serve.grammars.strings import text_terminal

AFTER_STRING = r",:)\]}"
"""In Python's notation, a quote that none of these follows is part of the string: LFM2 escapes none."""

_MOST_DIGITS = 400  # a double has up to 324
_SPACE = f"/{WHITE_SPACE}/?"
_COMMA = f'{_SPACE} "," {_SPACE}'
_NAME = r"""/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/"""
_BARE_NAME = r"""/[^\s"'<:=,(){}\[\]]([^<:=,(){}\[\]\n]*[^\s<:=,(){}\[\]])?/"""
_PYTHON_STRING = " | ".join(
    rf"/(?s:{q}([^{q}\\]|\\.|({q}\s*)+([^{q}\\\s{AFTER_STRING}]|\\.))*({q}\s*)+)/" for q in "\"'"
)


@dataclass(frozen=True)
class Notation:
    """By default JSON."""

    python: bool = False
    """None, True and False are known too, and strings have either quote."""
    quote: str = ""
    """This stands around strings, which then have no escapes, and keys are bare."""
    keywords: bool = False
    """The outermost object is written as `(key=value)`."""


JSON = Notation()


class JsonRules:
    """With `ordered`, required properties keep the schema's order."""

    def __init__(
        self, rules: Rules, schema: Schema, notation: Notation = JSON, ordered: bool = False
    ) -> None:
        self._rules, self._schema, self._notation, self._ordered = rules, schema, notation, ordered
        self._left = schema.suiting_llguidance(self._has_free_order) if notation == JSON else set()
        self._names: dict[int, tuple[Node, str]] = {}
        self._pending: list[tuple[str, Node]] = []

    def whole(self) -> str:
        if not self._notation.keywords:
            return self.rule(self._schema.body)
        name = choice([self._object(one, "(=)") for one in objects_of(self._schema)])
        self._spell_pending()
        return name

    def rule(self, node: Node) -> str:
        """The name of the rule for a part of the schema."""
        name = self._name(node)
        self._spell_pending()
        return name

    def _has_free_order(self, node: Node) -> bool:
        listed, required = node.get("properties"), node.get("required")
        if not isinstance(listed, dict) or not listed:
            return False
        is_bound = self._ordered and isinstance(required, list) and len(required) >= len(listed)
        return not is_bound and (len(listed) > 1 or node.get("additionalProperties") is not False)

    def _name(self, node: Node) -> str:
        if id(node) not in self._names:
            if id(node) in self._left:
                name = self._rules.define(self._schema.rule(node))
            else:
                self._rules.lines.append("")  # takes a number for it
                self._pending.append((name := f"part{len(self._rules.lines)}", node))
            self._names[id(node)] = node, name  # the node keeps its id taken
        return self._names[id(node)][1]

    def _spell_pending(self) -> None:
        while self._pending:
            name, node = self._pending.pop()
            if not (choices := list(self._choices(node))):
                raise unenforceable("a part of it allows no value")
            self._rules.lines.append(f"{name}: {' | '.join(choices)}")

    def _choices(self, given: Node) -> Iterator[str]:
        schema, define = self._schema, self._rules.define
        if (node := schema.plain(given)) is False:
            return
        node = {} if node is True else node
        if not _can_spell(schema, node):
            if not self._notation.quote or (isinstance(node, dict) and _is_numeric(node)):
                yield define(schema.rule(given))
                return
            node = spellable(schema, node)
        if (values := listed_values(node)) is not None:
            if values:
                yield define(
                    " | ".join(map(self.literal, values)), "rule" if self._notation.quote else "VALUE"
                )
        elif node.keys() & CHOICES:
            yield from (self._name(one) for one in schema.children(node) if schema.plain(one) is not False)
        else:
            yield from (self._of_type(kind, node) for kind in types(node))

    def _of_type(self, kind: str, node: Node) -> str:
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return self._array(node)
        if kind == "string":
            return self._string({"type": kind} | {key: node[key] for key in TEXT_KEYWORDS if key in node})
        if kind in ("null", "boolean"):
            return choice([*map(self.literal, [None] if kind == "null" else [True, False])])
        own = {"type": kind} | {key: node[key] for key in BOUNDS if key in node}
        if not has_rounded(own):
            return self._rules.define(self._schema.rule(own))
        return self._rules.define(range_terminal(bounds(node), whole=kind == "integer"), "NUMBER")

    def _string(self, node: Node) -> str:
        rules, quote = self._rules, self._notation.quote
        if quote:
            text = rules.without(text_terminal(node, self._schema.strict), quote)
            return f"{rules.sequence(quote)} {rules.until(quote, text)}"
        if not self._notation.python:
            return rules.define(self._schema.rule(node))
        if (text := text_terminal(node, self._schema.strict)) == ANY:
            return rules.define(_PYTHON_STRING, "STRING")
        single = rules.define(rf"""/'/ ({text} & /[^'\\]*/) /'/""", "STRING")
        return f"{rules.define(self._schema.rule(node))} | {single}"

    def _object(self, node: Node, signs: str = "{:}") -> str:
        (opening, equals, closing), define = map(exactly, signs), self._rules.define
        required, optional, others = members_of(self._schema, node)
        is_keyword = signs != "{:}"

        def member(key: str, own: Node) -> str:
            return define(f"{key} {_SPACE} {equals} {_SPACE} {self._name(own)}")

        def each(listed: dict[str, Node]) -> list[str]:
            return [member(self._key(name, is_keyword), own) for name, own in listed.items()]

        other = ""
        if others is not False:
            other = member(self._other_key([*required, *node.get("properties", ())], is_keyword), others)
        # A weak model would make up properties for ever, and never get to those that are required.
        other_waits = self._ordered or "additionalProperties" not in node
        members = self._rules.members(
            each(required), each(optional), other, _COMMA, self._ordered, other_waits
        )
        return f"{opening} {_SPACE} {members} {_SPACE} {closing}"

    def _key(self, name: str, is_keyword: bool = False) -> str:
        if is_keyword:
            return exactly(name)
        if self._notation.quote and name and ":" not in name:
            return choice([exactly(name), self.literal(name)])
        return self.literal(name)

    def _other_key(self, taken: list[str], is_keyword: bool) -> str:
        if is_keyword or self._notation.quote:
            key = _BARE_NAME
        else:
            key = choice([_NAME, _NAME.replace('"', "'")]) if self._notation.python else _NAME
            taken = [text for name in taken for text in self._spellings(name)]
        return self._rules.define(f"{key} & ~/{any_of(taken)}/" if taken else key, "NAME")

    def _array(self, node: Node) -> str:
        first, others = node.get("prefixItems", []), node.get("items", True)
        least, most = node.get("minItems", 0), min(node.get("maxItems", MOST_REPEATS), MOST_REPEATS)
        most = min(most, len(first)) if others is False else most
        if not 0 <= least <= most:
            raise unenforceable("an array in it has no possible length")
        first, rest = (first or [others])[:most], '""'
        if most > len(first):
            counts = f"{max(least - len(first), 0)},{most - len(first) if most < MOST_REPEATS else ''}"
            rest = self._rules.define(f"({_COMMA} {self._name(others)}){{{counts}}}")
        for index, own in reversed(list(enumerate(first))):
            items = f"{_COMMA * bool(index)} {self._name(own)} {rest}"
            rest = self._rules.define(items if index < least else f"({items})?")
        return f'"[" {_SPACE} {rest} {_SPACE} "]"'

    def literal(self, value: Any) -> str:
        if isinstance(value, list):
            return f'"[" {_SPACE} {f" {_COMMA} ".join(map(self.literal, value))} {_SPACE} "]"'
        if isinstance(value, dict):
            members = (
                f'{self._key(key)} {_SPACE} ":" {_SPACE} {self.literal(own)}' for key, own in value.items()
            )
            return f'"{{" {_SPACE} {f" {_COMMA} ".join(members)} {_SPACE} "}}"'
        if isinstance(value, str) and (quote := self._notation.quote):
            return f"{self._rules.sequence(quote)} {exactly(value)} {self._rules.sequence(quote)}"
        return f"/{any_of(self._spellings(value))}/"

    def _spellings(self, value: Any) -> list[str]:
        texts = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        texts += [f"{decimal(value):f}"] if isinstance(value, float) else []
        return [*dict.fromkeys([*texts, repr(value)] if self._notation.python else texts)]


def objects_of(schema: Schema) -> list[Node]:
    """The forms that a tool's arguments can take, for where llguidance's JSON will not do."""
    objects = [spellable(schema, one) for one in schema.branches(schema.body) if one["type"] == "object"]
    if not objects:
        raise unenforceable("it allows no object")
    # Tools seldom forbid further parameters, but few take any.
    return [{"additionalProperties": "properties" not in one} | one for one in objects]


def members_of(schema: Schema, node: Node) -> tuple[dict[str, Node], dict[str, Node], Node]:
    """An object's required properties, its optional ones, and the schema of any others."""
    others, names = node.get("additionalProperties", True), dict.fromkeys(node.get("required", ()))
    listed = node.get("properties", {})
    listed = listed | {name: others for name in names if name not in listed}
    optional = {
        name: own for name, own in listed.items() if name not in names and schema.plain(own) is not False
    }
    return {name: own for name, own in listed.items() if name in names}, optional, others


def spellable(schema: Schema, node: Node) -> Node:
    """Without the keywords that only llguidance's JSON can enforce."""
    if not isinstance(node, dict):
        raise unenforceable("a part of it is neither an object nor a boolean")
    used = [key for key in node if key in CONSTRAINING]
    kept = {
        key: node[key]
        for key in used
        if key in SPELLED and key not in CHOICES and is_well_formed(key, node[key])
    }
    if schema.strict and (lost := [key for key in used if key not in kept]):
        raise unenforceable(f"this model's calls are not JSON, and its {lost[0]} cannot be held to there")
    return kept | {"additionalProperties": True} if "patternProperties" in node else kept


def _is_numeric(node: Node) -> bool:
    return all(kind in ("integer", "number", "null") for kind in types(node))


def _can_spell(schema: Schema, node: Node) -> bool:
    if not isinstance(node, dict):
        return False
    used = node.keys() & CONSTRAINING
    if not all(key in SPELLED and is_well_formed(key, node[key]) for key in used):
        return False
    if any(len(f"{bound.value:f}") > _MOST_DIGITS for bound in bounds(node)):
        return False
    if used & {"const", "enum"}:
        return used <= {"const", "type", *BOUNDS} or used <= {"enum", "type", *BOUNDS}
    if not used & {*CHOICES}:
        return True
    branches = list(schema.children(node))
    if len(used) > 1 or None in branches:
        return False
    if len(branches) > 1 and "oneOf" in used and schema.strict:
        return _are_told_apart([schema.followed(one) for one in branches])
    return len(branches) == 1 or "allOf" not in used


def _are_told_apart(branches: list[Node]) -> bool:
    """Whether they are objects that each require their own constant under one name."""

    def constants(node: Node) -> dict[str, str]:
        listed, required = (
            (node.get("properties"), node.get("required")) if isinstance(node, dict) else (0, 0)
        )
        if not (isinstance(listed, dict) and isinstance(required, list) and types(node) == ["object"]):
            return {}
        own = {
            name: one.get("const")
            for name, one in listed.items()
            if name in required and isinstance(one, dict)
        }
        return {name: value for name, value in own.items() if isinstance(value, str)}

    tags = list(map(constants, branches))
    return any(len({own[name] for own in tags if name in own}) == len(tags) for name in tags[0])
