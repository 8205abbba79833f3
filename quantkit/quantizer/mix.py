"""A type for each matrix of one model, and the JSON file that keeps it. docs/calibrated.md has the schema."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.errors import ArgumentError, Error, FormatError, UnsupportedError
from quantkit.files import atomic_path, read_text
from quantkit.format import GGUFFile
from quantkit.quantizer.recipes import Recipe
from quantkit.quantizer.roles import places
from quantkit.reference.types import GGMLType, type_named

VERSION = 1
MIXED = Recipe("a mix", None, None)
"""Stands in for a recipe beside a mix."""
_KEYS = ("version", "types")
_REMEDY = "Give a file that --save-mix wrote."


def weight_type_named(name: str) -> GGMLType:
    ggml_type = type_named(name.strip())
    if not ggml_type.is_quantized and ggml_type.name not in ("F32", "F16", "BF16", "F8_E4M3"):
        raise ArgumentError(f"Weights cannot be {ggml_type.name}. Use F32, F16, BF16 or a quantized type.")
    return ggml_type


@dataclass(frozen=True)
class Mix:
    types: Mapping[str, GGMLType]
    source: str = "The mix"

    def check(self, model: GGUFFile) -> None:
        matrices = places(model, has_importance=False)
        strays = [
            f"it has {name[:80]}, which is none of its matrices"
            for name in self.types
            if name not in matrices
        ]
        if faults := strays or [f"it lacks {name}" for name in matrices if name not in self.types]:
            raise ArgumentError(
                f"{self.source} does not suit {model.path}: {faults[0]}. Make one for this model with "
                "--target-size and --save-mix."
            )

    def write(self, path: Path) -> None:
        content = {"version": VERSION, "types": {name: one.name for name, one in self.types.items()}}
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_mix(path: Path) -> Mix:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise FormatError(f"{path} has {repeated[0][:80]!r} twice. Keep one.")
        return dict(pairs)

    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}, is not JSON: {error.msg}. {_REMEDY}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not a mix. {_REMEDY}") from error
    if not isinstance(content, dict) or "version" not in content:
        raise FormatError(f"{path} is not a mix: it states no version. {_REMEDY}")
    if str(version := content["version"]) not in (f"{VERSION}", f"{VERSION}.0"):
        raise UnsupportedError(
            f"{path} has version {str(version)[:20]!r}, and this quantkit reads mixes of version {VERSION}. "
            "Correct it, or check for a newer quantkit."
        )
    if content.keys() != set(_KEYS) or not isinstance(content["types"], dict):
        raise FormatError(f"{path} must have a version, a table of types, and nothing else. {_REMEDY}")
    return Mix(dict(_entries(path, content["types"])), str(path))


def _entries(path: Path, types: dict[str, Any]) -> Iterator[tuple[str, GGMLType]]:
    for name, type_name in types.items():
        try:
            yield name, weight_type_named(str(type_name)[:80])
        except Error as error:
            raise FormatError(f"{path}, {name[:80]}: {error}") from error
