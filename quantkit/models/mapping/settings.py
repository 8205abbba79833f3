"""A checkpoint's JSON files, with every value checked as it is taken."""

import json
import math
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from quantkit.errors import FormatError, UnsupportedError
from quantkit.files import read_text
from quantkit.format import refuse_impostor

_Kind = TypeVar("_Kind")
_Default = TypeVar("_Default")
_REQUIRED: Any = object()
_KIND_NAMES = {
    int: "a positive whole number",
    float: "a positive number",
    str: "a string",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
# What GGUF's 32-bit fields hold.
_LIMITS = {int: 2**31, float: 3e38}


class Settings:
    """A JSON object. A null counts as absent."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self.nulls = {key for key, value in values.items() if value is None}
        self.values = {key: value for key, value in values.items() if value is not None}

    @overload
    def get(self, key: str, kind: type[_Kind]) -> _Kind: ...
    @overload
    def get(self, key: str, kind: type[_Kind], default: _Default) -> _Kind | _Default: ...
    def get(self, key: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """Numbers must be above zero; 8 and 8.0 are the same."""
        if key not in self.values:
            if default is _REQUIRED:
                raise self.damaged(f"it lacks {key!r}")
            return default
        value = self.values[key]
        if kind in _LIMITS:
            in_range = type(value) in _LIMITS and 0 < value < _LIMITS[kind]
            if in_range and (kind is float or value == math.floor(value)):
                return kind(value)
        elif type(value) is kind:
            return value
        raise self.damaged(f"{key!r} should be {_KIND_NAMES[kind]}, but is {reprlib.repr(value)}")

    def count(self, key: str) -> int:
        """A whole number that may be zero, which is also what its absence means."""
        return 0 if self.values.get(key) == 0 else self.get(key, int, 0)

    def changed(self, changes: Mapping[str, object]) -> "Settings":
        return Settings(self.path, {**dict.fromkeys(self.nulls), **self.values, **changes})

    def with_defaults(self, defaults: Mapping[str, object]) -> "Settings":
        """A null stays a null: it is how a file turns off what is on by default."""
        absent = defaults.keys() - self.values.keys() - self.nulls
        return self.changed({key: defaults[key] for key in absent})

    def section(self, key: str) -> "Settings":
        return Settings(self.path, self.get(key, dict, {}))

    def require_neutral(self, neutral: dict[str, tuple[object, ...]]) -> None:
        """Refuse each of these keys unless it is absent or has a value that changes nothing."""
        for key, harmless in neutral.items():
            if key in self.values and self.values[key] not in harmless:
                raise self.unsupported(f"{key} = {reprlib.repr(self.values[key])}")

    def damaged(self, finding: str) -> FormatError:
        return FormatError(f"{self.path} cannot be used: {finding}. Correct it, or download it again.")

    def unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.path} asks for {feature}, which quantkit cannot convert. "
            "Use a GGUF file of this model from its publisher."
        )


def read_json(path: Path) -> Any:
    refuse_impostor(path)
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Settings(path, {}).damaged(f"it is not valid JSON ({error})") from error


def read_settings(path: Path, optional: bool = False) -> Settings:
    if optional and not os.path.lexists(path):
        return Settings(path, {})
    if not isinstance(values := read_json(path), dict):
        raise Settings(path, {}).damaged("it holds no JSON object")
    return Settings(path, values)
