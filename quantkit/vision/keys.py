"""A projector's keys, checked as they are read. One that is left unread, and could matter, refuses it."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from quantkit.errors import FormatError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import matches, refuse_unused

_Kind = TypeVar("_Kind")
_MAX_COUNT = 1 << 16
# The widths of the feed-forward part come from the tensors: Qwen2-VL's key has another number.
_HARMLESS = (
    "has_* *projector_type audio.* gen.* text.* vision.feed_forward_length vision.image_size "
    "vision.is_deepstack_layers"
)
_NEUTRAL = {"minicpmv_version": (0,), "use_silu use_gelu": (False,), "vision.mm_patch_merge_type": ("flat",)}


class Keys:
    """They are given without the prefix. `assumed` has values for those that the file may lack."""

    def __init__(self, file: GGUFFile, prefix: str = "clip.", assumed: Mapping[str, Any] | None = None):
        self._file, self._prefix, self._assumed = file, prefix, assumed or {}
        self._read: set[str] = set()

    def get(self, key: str, kind: type[_Kind], default: _Kind | None = None) -> _Kind:
        self._read.add(name := self._prefix + key)
        default = self._assumed.get(key, default)
        return self._file.get(name, kind) if default is None else self._file.get(name, kind, default)

    def count(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_COUNT) -> int:
        if not low <= (value := self.get(key, int, default)) <= high:
            raise self.invalid(key, f"from {low} to {high:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.invalid(key, "a positive number")
        return value

    def colours(self, key: str, above: float = -math.inf) -> list[float]:
        values = self.get(key, list)
        if len(values) != 3 or not all(type(one) is float and above < one < math.inf for one in values):
            raise self.invalid(key, "a number for each of three colours")
        return values

    def invalid(self, key: str, expected: str) -> FormatError:
        found = reprlib.repr(self._file.metadata.get(self._prefix + key, "absent"))
        return FormatError(
            f"{self._file.path}: metadata key {self._prefix}{key} is {found}, but should be {expected}. "
            "Download or convert the projector again."
        )

    def refuse_unread(self) -> None:
        unread = (key for key in self._file.metadata if key.startswith("clip.") and key not in self._read)
        keys = [key for key in unread if not matches(key.removeprefix("clip."), _HARMLESS)]
        refuse_unused(self._file, keys, _NEUTRAL, "clip.")
