"""The keywords of one part of a JSON schema, and the plainest way to write them."""

import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from quantkit.errors import ArgumentError
from quantkit.serve.grammars.number_ranges import Bound

Node = Any
"""A subschema as the client sent it, which may be anything."""

KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
BOUNDS = (*LOWER_BOUNDS, *UPPER_BOUNDS)
TEXT_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
CHOICES = ("$ref", "allOf", "anyOf", "oneOf")
SPELLED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(BOUNDS, (int, float, bool)),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), (list,)),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), (int,)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    "type": (str, list),
    "properties": (dict,),
    "const": tuple(KINDS),
}
"""Those that we can write rules for, with the types of their values."""
LEFT_TO_LLGUIDANCE = ("multipleOf", "patternProperties", "minProperties", "maxProperties")
_UNENFORCED = (
    *("not", "if", "$dynamicRef", "$recursiveRef", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedProperties", "uniqueItems", "contains", "unevaluatedItems"),
)
CONSTRAINING = frozenset((*SPELLED, *LEFT_TO_LLGUIDANCE, *_UNENFORCED))
_NEUTRAL = {"uniqueItems": False, "propertyNames": {"type": "string"}}


class SchemaError(ArgumentError):
    pass


def unenforceable(cause: str) -> SchemaError:
    return SchemaError(f"The JSON schema cannot be enforced: {cause}. Correct or simplify it.")


def decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def types(node: Node) -> list[str]:
    kinds = node.get("type", [kind for kind in KINDS.values() if kind != "integer"])
    return kinds if isinstance(kinds, list) else [kinds]


def listed_values(node: Node) -> list[Any] | None:
    """Those of its `const` or `enum` that its type and bounds allow."""
    listed = [node["const"]] if "const" in node else node.get("enum")
    return [value for value in listed if fits(value, node)] if isinstance(listed, list) else None


def bounds(node: Node) -> Iterator[Bound]:
    for is_lower, (plain, exclusive) in ((True, LOWER_BOUNDS), (False, UPPER_BOUNDS)):
        if is_number(node.get(plain)):  # in draft 4, the other keyword is a flag
            yield Bound(decimal(node[plain]), is_lower, node.get(exclusive) is not True)
        if is_number(node.get(exclusive)):
            yield Bound(decimal(node[exclusive]), is_lower, False)


def fits(value: Any, node: Node) -> bool:
    """By its type and bounds."""
    if not is_number(value):
        return KINDS.get(type(value)) in types(node)
    has_type = "number" in types(node) or ("integer" in types(node) and value % 1 == 0)
    return has_type and all(bound.allows(decimal(value)) for bound in bounds(node))


def is_well_formed(key: str, value: Any) -> bool:
    if type(value) not in SPELLED.get(key, (type(value),)):
        return False
    if key == "type":
        return all(kind in KINDS.values() for kind in types({key: value}))
    return key != "required" or all(isinstance(name, str) for name in value)


def respelled(node: dict[str, Any], strict: bool) -> Node:
    """In the newest draft's words. Unless `strict`, without what cannot be enforced."""
    if node.get("not") in ({}, True):  # zod's undefined
        return False
    own = {key: value for key, value in node.items() if key not in _NEUTRAL or value != _NEUTRAL[key]}
    if isinstance(own.get("items"), list):
        own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", True)
    if not strict:
        own = {
            key: value for key, value in own.items() if key not in _UNENFORCED and is_well_formed(key, value)
        }
        if "pattern" in own and not _is_supported(own["pattern"]):
            del own["pattern"]
        if isinstance(patterns := own.get("patternProperties"), dict) and not all(
            map(_is_supported, patterns)
        ):
            own = {key: own[key] for key in own if key not in ("patternProperties", "additionalProperties")}
    if own.pop("nullable", None) is True:  # OpenAPI's
        return {"anyOf": [own, {"type": "null"}]}
    return node if own.keys() == node.keys() else own


def merged(parts: Sequence[Node], strict: bool) -> Node:
    """One part that says what all of them do, or None if that is not plain to see."""
    whole: dict[str, Any] = {}
    for part in parts:
        if not isinstance(part, dict):
            return None
        for key in (key for key in part if key in CONSTRAINING):
            old, new = whole.setdefault(key, part[key]), part[key]
            if not is_well_formed(key, new):
                return None
            if key == "required":
                whole[key] = [*dict.fromkeys(old + new)]
            elif key == "properties" and all(old.get(name, own) == own for name, own in new.items()):
                whole[key] = old | new
            elif key == "type" and (common := [kind for kind in types(whole) if kind in types(part)]):
                whole[key] = common
            elif old != new:
                return None
    # These two speak of the members that their own part does not list.
    for key, listing in (("additionalProperties", "properties"), ("items", "prefixItems")):
        closed = (part for part in parts if part.get(key, True) is not True)
        if strict and any(len(part.get(listing, ())) < len(whole.get(listing, ())) for part in closed):
            return None
    return whole


@lru_cache(256)
def _is_supported(pattern: str) -> bool:
    """llguidance lacks lookarounds, word boundaries and backreferences."""
    return not LLMatcher.validate_grammar(
        "start: %json " + json.dumps({"type": "string", "pattern": pattern})
    )
