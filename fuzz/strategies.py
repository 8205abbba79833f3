"""Well-formed inputs with wrong values in them, which mutating bytes seldom reaches."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hypothesis import strategies as st

from quantkit.convert.editing import copied_tensors
from quantkit.format import TensorSource, open_gguf
from quantkit.format.key_text import parse_field
from quantkit.format.values import Field
from quantkit.format.writer import pack_header
from tests.convert.families import FAMILIES, write_family
from tests.format import raw
from tests.tiny_models import CASES

_COUNTS = [0, 1, 2, 3, 32, 255, 4096, 65536, 2**31 - 1, 2**31, 2**32 - 1]
_JSON_VALUES: list[object] = [
    *(*_COUNTS, -1, 10**30, 0.5, 1e-320, 1e38, float("nan"), float("inf"), True, None),
    *("", "x", "\ud800", "../x", [], [0], [[]], ["x", "x"], [{}], {}, {"type": []}),
]
_KEY_VALUES = [
    *map(str, _COUNTS),
    *("int64:-1", "uint64:18446744073709551615", "float32:1e-45", "float32:9e37", "float64:1e-320", "true"),
    *(
        "string:",
        "string:llama",
        "string:yarn",
        "[0]",
        "[0, 0]",
        "[4294967295, 1]",
        "[0.5, 2]",
        '[""]',
        "[[1]]",
    ),
]
_PATTERN_PIECES = r". .* .? \w+ [^!]* (?:.|\w) w{99} [[:digit:]] | $ ! (?!) (?<=.) \1 (?a)(?u) w{9999999} ("


def _values(depth: int = 2) -> st.SearchStrategy[tuple[int, Any]]:
    leaves = {
        raw.U8: st.integers(0, 255),
        raw.U32: st.sampled_from(_COUNTS),
        raw.F32: st.floats(width=32),
        raw.STRING: st.binary(max_size=9) | st.just(bytes(range(8))),
    }
    arrays = st.one_of(
        [st.tuples(st.just(kind), st.lists(items, max_size=3)) for kind, items in leaves.items()]
    )
    nested = st.tuples(st.just(raw.ARRAY), st.lists(arrays, max_size=2))
    return st.one_of([st.tuples(st.just(k), v) for k, v in {**leaves, raw.ARRAY: arrays | nested}.items()])


def header() -> st.SearchStrategy[bytes]:
    names = st.sampled_from(["general.alignment", "general.architecture", "split.count", "k"]) | st.binary(
        max_size=3
    )
    keys = st.builds(lambda name, value: raw.key(name, *value), names, _values())
    sizes = st.lists(st.sampled_from([0, 1, 1, 32, 128, 256, 2**24, 2**48]), max_size=9)
    tensors = st.builds(raw.Raw, names, sizes, st.integers(0, 44), st.integers(0, 600).map(bytes))
    return st.builds(raw.pack, st.lists(tensors, max_size=3), st.lists(keys, max_size=3))


def rules() -> st.SearchStrategy[bytes]:
    pieces = st.lists(st.sampled_from(_PATTERN_PIECES.split()), min_size=1, max_size=4).map("".join)
    patterns = st.recursive(
        pieces, lambda inner: st.builds("({}){}{}".format, inner, st.sampled_from(["*", "+", "{99}"]), pieces)
    )
    return patterns.map(lambda text: f"rules: [{{match: '{text}', device: cpu}}]".encode())


@cache
def _tiny_header(name: str) -> tuple[dict[str, Field], list[TensorSource]]:
    with tempfile.TemporaryDirectory() as folder:
        path = CASES[name].write(Path(folder, "m.gguf"), vocab=272, types="Q4_0")
        with open_gguf(path) as file:
            return file.metadata.fields, copied_tensors(file)


@st.composite
def model(draw: st.DrawFn) -> bytes:
    whole = _tiny_header(draw(st.sampled_from(list(CASES))))
    fields, tensors = dict(whole[0]), list(whole[1])
    for key in draw(st.sets(st.sampled_from(list(fields)), min_size=1, max_size=2)):
        if text := draw(st.sampled_from([*_KEY_VALUES, None])):
            fields[key] = parse_field("", text, None)
        else:
            del fields[key]
    if draw(st.integers(0, 3)) == 3:
        index, shape = (
            draw(st.integers(0, len(tensors) - 1)),
            draw(st.lists(st.sampled_from([0, 1, 256]), max_size=4)),
        )
        tensors[index] = replace(tensors[index], shape=tuple(shape), stated_bytes=1 << 34)
    return pack_header(Path(), fields, tensors)


@cache
def _small_files(family: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        write_family(Path(folder), family)
        names = ("config.json", "tokenizer.json", "tokenizer_config.json")
        return json.dumps({name: json.loads(Path(folder, name).read_bytes()) for name in names})


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container with a key or index of it. Of a vocabulary, only the first few."""
    if isinstance(value, dict | list):
        keys = list(value if isinstance(value, dict) else range(len(value)))
        for key in keys[: 2 if len(keys) > 100 or isinstance(value, list) else None]:
            yield value, key
            yield from _places(value[key])


@st.composite
def checkpoint(draw: st.DrawFn) -> bytes:
    files = json.loads(_small_files(draw(st.sampled_from(list(FAMILIES)))))
    places = list(_places(files))
    for index in draw(st.sets(st.integers(0, len(places) - 1), min_size=1, max_size=2)):
        container, key = places[index]
        container[key] = draw(st.sampled_from(_JSON_VALUES))
    return json.dumps(files).encode()


STRATEGIES: dict[str, Callable[[], st.SearchStrategy[bytes]]] = {
    "header": header,
    "rules": rules,
    "model": model,
    "checkpoint": checkpoint,
}
