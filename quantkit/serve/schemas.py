"""A request's JSON schema: its limits, its references, and the parts of it that llguidance can be given."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from quantkit.serve.refusals import RequestError

Node = Any
"""A subschema as the client sent it, which may be anything."""

WHITE_SPACE = r" |\n[ \t]{0,20}"  # bounded, or a model that is lost fills the context with it
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
MOST_REPEATS = 2**31 - 2

# docs/serving.md states these. llguidance's stack and time grow with each.
_MOST_OBJECTS, _MOST_PROPERTIES, _MOST_LINKS = 20_000, 2_000, 500
_MOST_COPIES = 10 * _MOST_OBJECTS

# llguidance reads numbers as doubles, and not always as the nearest one.
_SAFE_INTEGER, _SAFE_DIGITS, _SAFE_STEP = 2**53 - 1, 15, 10**8

_LEFT_OUT = ("$defs", "definitions", "$id", "$anchor", "title", "description", "default", "examples")
_BY_NAME = ("properties", "patternProperties")
_INSIDE = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def unenforceable(cause: str) -> RequestError:
    return RequestError(
        f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.", code="invalid_schema"
    )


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
        self._copies = 0

    def takes_text(self, name: str) -> bool:
        """Whether that parameter, in tags, is written without JSON's quotes."""
        kinds = self.properties.get(name, {}).get("type")
        return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)

    @cached_property
    def properties(self) -> dict[str, dict[str, Any]]:
        listed = self.body.get("properties")
        items = listed.items() if isinstance(listed, dict) else ()
        return {name: schema if isinstance(schema, dict) else {} for name, schema in items}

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
        if not isinstance(node, dict):
            return
        for key, value in node.items():
            if key == "$ref":
                yield self.target(value)
            elif key in _BY_NAME and isinstance(value, dict):
                yield from value.values()
            elif key in _INSIDE:
                yield from value if isinstance(value, list) else [value]

    def is_rounded(self, node: Node) -> bool:
        """Whether llguidance would misread a number in it, or in what it refers to."""
        return id(node) in self._rounded

    @cached_property
    def _rounded(self) -> set[int]:
        objects, parents = list(_objects(self.body)), dict[int, list[int]]()
        for node in objects:
            for child in self.children(node):
                parents.setdefault(id(child), []).append(id(node))
        pending = [id(node) for node in objects if any(_is_rounded(*item) for item in node.items())]
        if pending:  # llguidance may follow a reference that `target` cannot
            pending += [id(node) for node in objects if "$ref" in node and self.target(node["$ref"]) is None]
        found = set(pending)
        while pending:
            new = set(parents.get(pending.pop(), ())) - found
            found |= new
            pending += new
        return found

    def rule(self, node: Node) -> str:
        """llguidance's own rule for a part. Bounds that it would misread are moved inward."""
        is_as_sent = node is self.body and not self.is_rounded(node)
        body = node if is_as_sent else self._standalone(node)
        options = {"whitespace_pattern": WHITE_SPACE, "lenient": not self.strict}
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
            if not isinstance(node, dict):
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

        body = copy(root if isinstance(root, dict) else {"allOf": [root]})
        definitions = {str(number): copy(target) for number, target in enumerate(targets)}  # which grows
        draft = {key: self.body[key] for key in ("$schema",) if key in self.body}
        return {**draft, **body, "definitions": definitions}

    def _narrowed(self, key: str, value: Any) -> dict[str, Any]:
        if key == "maxLength":
            return {key: MOST_REPEATS}
        if key in (*LOWER_BOUNDS, *UPPER_BOUNDS):
            is_lower, bound = key in LOWER_BOUNDS, decimal(value)
            if abs(bound) <= _SAFE_INTEGER:
                unit = Decimal(1).scaleb(min(max(bound.adjusted() + 1, 0) - _SAFE_DIGITS, 0))
                return {key: float(bound.quantize(unit, ROUND_CEILING if is_lower else ROUND_FLOOR))}
            if is_lower == (bound < 0):
                return {key: -_SAFE_INTEGER if is_lower else _SAFE_INTEGER}
        if self.strict:
            raise unenforceable(f"its {key} of {json.dumps(value)[:80]} has too many digits for where it is")
        return {}


def decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_rounded(key: str, value: Any) -> bool:
    if key in ("const", "enum"):
        return any(is_number(part) and not _is_safe(part) for part in _parts(value))
    if not is_number(value):
        return False
    if key == "multipleOf":
        return not _is_safe(value) or int(f"{decimal(value):f}".replace(".", "")) > _SAFE_STEP
    if key == "maxLength":
        return bool(value > MOST_REPEATS)
    return key in (*LOWER_BOUNDS, *UPPER_BOUNDS) and not _is_safe(value)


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
