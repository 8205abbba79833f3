"""A request's JSON schema: its limits, its references, and the parts of it that llguidance can be given."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from quantkit.serve.grammars.keywords import (
    BOUNDS,
    CONSTRAINING,
    KINDS,
    LOWER_BOUNDS,
    Node,
    decimal,
    is_number,
    listed_values,
    merged,
    respelled,
    types,
    unenforceable,
)

WHITE_SPACE = r" |\n[ \t]{0,20}"  # bounded, or a model that is lost fills the context with it
MOST_REPEATS = 2**31 - 2

# docs/tools.md states these. llguidance's stack and time grow with each.
_MOST_OBJECTS, _MOST_PROPERTIES, _MOST_LINKS = 20_000, 2_000, 500
_MOST_COPIES = 10 * _MOST_OBJECTS
_MOST_MERGES, _MOST_MERGE_DEPTH = 2_000, 16  # a recursive schema could go on for ever

# llguidance reads numbers as doubles, and not always as the nearest one.
_SAFE_INTEGER, _SAFE_DIGITS, _SAFE_STEP = 2**53 - 1, 15, 10**8

_LEFT_OUT = (
    "$schema",
    "$defs",
    "definitions",
    "$id",
    "$anchor",
    "title",
    "description",
    "default",
    "examples",
)
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_BY_NAME = ("properties", "patternProperties")
_INSIDE = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def check_limits(schemas: Collection["Schema"]) -> None:
    """For all those of one request."""
    objects = [one for schema in schemas for one in _objects(schema.body)]
    _check(len(objects), _MOST_OBJECTS, "JSON objects")
    listed = [one.get(key) for one in objects for key in ("properties", "required", "prefixItems")]
    widest = max((len(one) for one in listed if isinstance(one, dict | list)), default=0)
    _check(widest, _MOST_PROPERTIES, "properties or items in one place")
    for schema in schemas:
        if any(part in (math.inf, -math.inf) for part in _parts(schema.body)):
            raise unenforceable("it has a number beyond the range of a double")
        targets = [schema.target(reference) for reference in set(_references(schema.body))]
        distinct = {id(target): target for target in targets}  # one may have many spellings
        goes_on = {key: target is None or any(_references(target)) for key, target in distinct.items()}
        links = sum(goes_on[id(target)] for target in targets)
        _check(links, _MOST_LINKS, "$refs that lead to further ones")


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise unenforceable(f"it has {count:,} {what}, and the limit is {limit:,}")


class Schema:
    def __init__(self, body: Mapping[str, Any], strict: bool = True) -> None:
        self.body = body
        self.strict = strict
        """Otherwise keywords that cannot be enforced are left to the model."""
        self._copies = self._merges = 0
        self._plain: dict[int, tuple[Node, Node]] = {}

    def plain(self, node: Node, depth: int = 0) -> Node:
        """The part `respelled`, and with what stands beside a choice or a reference moved into it."""
        if not isinstance(node, dict):
            return node
        if id(node) not in self._plain:
            self._plain[id(node)] = node, (own := respelled(node, self.strict))  # the node keeps its id taken
            if isinstance(own, dict) and depth < _MOST_MERGE_DEPTH and self._merges < _MOST_MERGES:
                self._plain[id(node)] = node, self._merged(own, depth) or own
        return self._plain[id(node)][1]

    def _merged(self, node: Node, depth: int) -> Node:
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node), None)
        rest = {name: node[name] for name in node if name in CONSTRAINING and name != key}
        parts = [self.target(node[key])] if key == "$ref" else node.get(key)
        if not isinstance(parts, list) or not (rest or (key == "allOf" and len(parts) > 1)):
            return None
        self._merges += len(parts)
        if key in ("anyOf", "oneOf"):
            return {key: [{"allOf": [rest, part]} for part in parts]}
        whole = merged([self.followed(part, depth + 1) for part in [rest, *parts]], self.strict)
        return whole and self.plain(whole, depth + 1)

    def followed(self, node: Node, depth: int = 0) -> Node:
        """Plain, and past any references that are all there is to it."""
        for _ in range(_MOST_LINKS + 1):
            node = self.plain(node, depth)
            if not isinstance(node, dict) or node.keys() & CONSTRAINING not in ({"$ref"}, {"allOf"}):
                break
            if len(inner := list(self._inner(node))) != 1 or inner[0] is None:
                break
            node = inner[0]
        return node

    def branches(self, node: Node) -> list[dict[str, Any]]:
        """What a part allows, as parts of one type each."""
        found: list[dict[str, Any]] = []
        pending, seen = [node], set[int]()
        while pending:
            own = self.followed(pending.pop())
            if own is False or id(own) in seen:
                continue
            seen.add(id(own))
            own = own if isinstance(own, dict) else {}
            if len(used := own.keys() & CONSTRAINING) == 1 and used <= {"anyOf", "oneOf"}:
                pending += reversed(list(self._inner(own)))
                continue
            values, kinds = listed_values(own), types(own)
            if values is not None:
                kinds = [*dict.fromkeys(KINDS[type(value)] for value in values)]
            found += [{**own, "type": kind} for kind in kinds]
        return found

    def target(self, reference: Any) -> Node:
        """None if it leads nowhere in this schema."""
        base, _, fragment = unquote(str(reference)).partition("#")
        node = self._named.get(base) if base else self.body
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        for step in fragment.split("/")[1:]:
            if isinstance(node, list) and step.isdecimal() and len(step) < 9 and int(step) < len(node):
                node = node[int(step)]
            else:
                node = (
                    node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
                )
        return node

    @cached_property
    def _named(self) -> dict[str, Node]:
        marks = (("$id", ""), ("$anchor", "#"))
        objects = _objects(self.body)
        return {
            mark + one[key]: one for one in objects for key, mark in marks if isinstance(one.get(key), str)
        }

    def children(self, node: Node) -> Iterator[Node]:
        return self._inner(self.plain(node))

    def _inner(self, node: Node) -> Iterator[Node]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key == "$ref":
                yield self.target(value)
            elif key in _BY_NAME and isinstance(value, dict):
                yield from value.values()
            elif key in _INSIDE:
                yield from value if isinstance(value, list) else [value]

    def suiting_llguidance(self, needs_more: Callable[[dict[str, Any]], bool]) -> set[int]:
        """The ids of the parts that lead to no number that it would misread, nor to one that `needs_more`."""
        nodes, parents, pending = {}, dict[int, list[int]](), [self.body]
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in nodes:
                nodes[id(node)] = self.plain(node) or {}
                for child in self.children(node):
                    parents.setdefault(id(child), []).append(id(node))
                    pending.append(child)
        unsuited = [key for key, node in nodes.items() if needs_more(node) or has_rounded(node)]
        while unsuited:
            if nodes.pop(key := unsuited.pop(), None) is not None:
                unsuited += parents.get(key, ())
        return set(nodes)

    @cached_property
    def _is_fit_as_sent(self) -> bool:
        """If so, llguidance may follow a reference that `target` cannot."""
        return not any(
            has_rounded(one) or respelled(one, self.strict) is not one for one in _objects(self.body)
        )

    def rule(self, node: Node) -> str:
        """llguidance's own rule for a part. Bounds that it would misread are moved inward."""
        body = node if node is self.body and self._is_fit_as_sent else self._standalone(node)
        options = {"whitespace_pattern": WHITE_SPACE, "lenient": not self.strict, **_ESCAPES}
        return "%json " + json.dumps({**body, "x-guidance": options})

    def _standalone(self, root: Node) -> dict[str, Any]:
        """With only the definitions that it uses, and no remarks, so that like parts are compiled once."""
        names: dict[int, str] = {}
        targets: list[Node] = []

        def renamed(reference: Any) -> str:
            if (target := self.target(reference)) is None:
                raise unenforceable(f"the $ref {str(reference)[:80]!r} leads to no part of it")
            if id(target) not in names:
                names[id(target)] = f"#/definitions/{len(targets)}"
                targets.append(target)
            return names[id(target)]

        def copy(node: Node) -> Node:
            self._copies += 1
            _check(self._copies, _MOST_COPIES, "or more parts once its $refs are followed")
            if isinstance(node, list):
                return list(map(copy, node))
            if not isinstance(node := respelled(node, self.strict) if isinstance(node, dict) else node, dict):
                return node
            result: dict[str, Any] = {}
            for key, value in node.items():
                if key == "$ref":
                    result[key] = renamed(value)
                elif key in _BY_NAME and isinstance(value, dict):
                    result[key] = {name: copy(own) for name, own in value.items()}
                elif key in _INSIDE:
                    result[key] = copy(value)
                elif _is_rounded(key, value):
                    result |= self._narrowed(key, value)
                elif key not in _LEFT_OUT:
                    result[key] = value
            return result

        body = own if isinstance(own := copy(root), dict) else {"allOf": [own]}
        definitions = {str(number): copy(target) for number, target in enumerate(targets)}  # which grows
        return {**body, "definitions": definitions}

    def _narrowed(self, key: str, value: Any) -> dict[str, Any]:
        if key == "maxLength":
            return {key: MOST_REPEATS}
        if key in BOUNDS:
            is_lower, bound = key in LOWER_BOUNDS, decimal(value)
            if abs(bound) <= _SAFE_INTEGER:
                unit = Decimal(1).scaleb(min(max(bound.adjusted() + 1, 0) - _SAFE_DIGITS, 0))
                return {key: float(bound.quantize(unit, ROUND_CEILING if is_lower else ROUND_FLOOR))}
            if is_lower == (bound < 0):
                return {key: -_SAFE_INTEGER if is_lower else _SAFE_INTEGER}
        if self.strict:
            raise unenforceable(f"its {key} of {json.dumps(value)[:80]} has too many digits for where it is")
        return {}


def has_rounded(node: dict[str, Any]) -> bool:
    return any(_is_rounded(key, value) for key, value in node.items())


def _is_rounded(key: str, value: Any) -> bool:
    if key in ("const", "enum"):
        return any(is_number(part) and not _is_safe(part) for part in _parts(value))
    if not is_number(value):
        return False
    if key == "multipleOf":
        return not _is_safe(value) or int(f"{decimal(value):f}".replace(".", "")) > _SAFE_STEP
    if key == "maxLength":
        return bool(value > MOST_REPEATS)
    return key in BOUNDS and not _is_safe(value)


def _is_safe(number: float) -> bool:
    if isinstance(number, int):
        return abs(number) <= _SAFE_INTEGER
    whole, _, fraction = f"{decimal(abs(number)):f}".partition(".")
    return len(whole.lstrip("0") + fraction) <= _SAFE_DIGITS


def _parts(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, dict | list):
            pending += part.values() if isinstance(part, dict) else part


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    return (part for part in _parts(value) if isinstance(part, dict))


def _references(value: Any) -> Iterator[str]:
    return (one["$ref"] for one in _objects(value) if isinstance(one.get("$ref"), str))
