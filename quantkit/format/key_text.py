"""Turns the text of `--set KEY=VALUE` into a metadata value of the right type."""

import json
import math
import re
import struct
from typing import Any

from quantkit.errors import ArgumentError
from quantkit.format.values import SCALARS, U64, Array, Field, ValueType

# The first four are the spellings of llama.cpp's --override-kv.
_TYPE_NAMES = {"int": ValueType.UINT32, "float": ValueType.FLOAT32, "str": ValueType.STRING} | {
    kind.name.lower(): kind for kind in ValueType if kind is not ValueType.ARRAY
}
_FLOATS = (ValueType.FLOAT32, ValueType.FLOAT64)
# Readers insist on these keys' types, which "10000" or "1.5" alone would not give.
_STANDARD_KEYS = {
    ValueType.STRING: r"^general\.(?!file_type|quantization_version|alignment|sampling\."
    r"|tags|languages|datasets|.*count$)|^tokenizer\.(chat_template(\..+)?|ggml\.(model|pre))$|\.scaling\.type$",
    ValueType.FLOAT32: r"(freq_base(_swa)?|epsilon|softcapping|[._](scale|factor|multiplier)|scale_linear"
    r"|beta_(fast|slow)|clamp_kqv|alibi_bias|sampling\.(temp|top_p|min_p|penalty_repeat))$",
    ValueType.BOOL: r"^tokenizer\.ggml\.(add|remove)_|\.expert_weights_norm$|\.causal$|\.finetuned$",
    ValueType.INT32: r"^general\.sampling\.(top_k|penalty_last_n|mirostat)$",
}


def parse_field(key: str, text: str, old: Field | None) -> Field:
    """The type is the one stated as TYPE:VALUE, else the key's present one, else what the text looks like."""
    name, colon, rest = text.partition(":")
    kind = _TYPE_NAMES.get(name.lower()) if colon else None
    is_list = old is not None and isinstance(old.value, Array)
    if kind is not None:
        text, is_list = rest, False
        if name.lower() == "int" and old and old.type.name.startswith(("INT", "UINT")):
            kind = old.type
    elif old:
        kind = old.value.item_type if isinstance(old.value, Array) else old.type
    else:
        kind = next((kind for kind, keys in _STANDARD_KEYS.items() if re.search(keys, key)), None)
    try:
        if kind is ValueType.STRING and not is_list:
            return Field(kind, text)
        value = _literal(text)
        if is_list and not isinstance(value, list):
            raise ValueError("it is an array, to be written in JSON like [1, 2]")
        if isinstance(value, list):
            if old and not is_list and text is not rest:
                raise ValueError(f"it is one {old.type.name.lower()}")
            return Field(ValueType.ARRAY, _array(value, kind))
        kind = _kind_of([value]) if kind is None else kind
        _packed(value, kind)
        return Field(kind, _scalar(value, kind))
    except (ValueError, OverflowError, RecursionError) as error:
        raise ArgumentError(
            f"{key} cannot be {text[:60]!r}: {error}. Change the value, or state another type, as in "
            "KEY=float32:1.5."
        ) from None


def _literal(text: str) -> Any:
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if re.fullmatch(r"[+-]?[0-9]+", word):
        return int(word)
    if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", word):
        return float(word)
    return json.loads(text) if word.startswith("[") else text


def _kind_of(items: list[Any]) -> ValueType:
    if not items:
        raise ValueError("an empty array shows no type")
    if all(type(item) is int for item in items):
        if min(items) >= 0 and max(items) < 1 << 32:
            return ValueType.UINT32
        return ValueType.INT32 if -(1 << 31) <= min(items) <= max(items) < 1 << 31 else ValueType.INT64
    kinds = {bool: ValueType.BOOL, str: ValueType.STRING, list: ValueType.ARRAY}
    return kinds.get(type(items[0]), ValueType.FLOAT32)


def _array(items: list[Any], kind: ValueType | None) -> Array:
    kind = _kind_of(items) if kind is None else kind
    if kind is ValueType.ARRAY:
        if not all(isinstance(item, list) for item in items):
            raise ValueError("its items are arrays")
        return Array(kind, len(items), [_array(item, None) for item in items])
    return Array(kind, len(items), b"".join(_packed(item, kind) for item in items))


def _scalar(value: Any, kind: ValueType) -> Any:
    """As it will be read back."""
    return value if kind is ValueType.STRING else SCALARS[kind].unpack(_packed(value, kind))[0]


def _packed(value: Any, kind: ValueType) -> bytes:
    if kind is ValueType.STRING and isinstance(value, str):
        raw = value.encode("utf-8", "surrogateescape")
        return U64.pack(len(raw)) + raw
    if kind is ValueType.BOOL:
        fits = type(value) in (bool, int) and value in (0, 1)
    elif kind in _FLOATS:
        fits = type(value) in (int, float) and math.isfinite(value)
    else:
        fits = type(value) is int and kind is not ValueType.STRING
    if not fits:
        raise ValueError(f"its type is {kind.name.lower()}")
    try:
        return SCALARS[kind].pack(value)
    except (struct.error, OverflowError):
        raise ValueError(f"that is beyond the range of {kind.name.lower()}") from None
