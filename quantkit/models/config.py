"""An architecture's keys, checked as they are read, together with the user's overrides."""

import logging
import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from quantkit.checks import MAX_CONTEXT
from quantkit.errors import ArgumentError, FormatError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import unhonoured
from quantkit.graph import Ops
from quantkit.graph.rope import NO_ROPE, SCALINGS, Rope, Scaling
from quantkit.reference.decode import decode

_LOG = logging.getLogger("quantkit")
_Kind = TypeVar("_Kind")

# Several times what real models need. Kernels unroll over a head, and lists are as long as the layers.
MAX_LAYERS = 4096
MAX_HEAD_SIZE = 2048
_MAX_COUNT = 1 << 31


def _is_same(value: object, other: object) -> bool:
    if isinstance(value, float) and isinstance(other, float):
        return math.isclose(value, other, rel_tol=1e-4)
    return value == other


class Overrides(Protocol):
    """The user's options that outrank a file's keys."""

    @property
    def rope_scaling(self) -> str | None: ...
    @property
    def rope_scale(self) -> float | None: ...
    @property
    def rope_freq_base(self) -> float | None: ...
    @property
    def yarn_orig_ctx(self) -> int | None: ...

    def context_for(self, trained: int) -> int: ...


class Config:
    """Keys are given without the architecture's prefix."""

    def __init__(self, file: GGUFFile, settings: Overrides) -> None:
        self.file = file
        self.read: set[str] = set()
        """Whole names. A key that is not here once the architecture is built may refuse the file."""
        self._aliases: dict[str, str] = {}
        self._assumed: dict[str, Any] = {}
        self._settings = settings
        self._trained_context = self.count("context_length")
        self.context = settings.context_for(self._trained_context)
        self.reach = min(self._trained_context, MAX_CONTEXT)
        """The longest context that the model runs well, which the default one never passes."""
        if self.context > MAX_CONTEXT:
            raise ArgumentError(
                f"{file.path} states a context of {self.context:,} tokens. Give a smaller one (-c)."
            )

    def whole_name(self, key: str) -> str:
        return f"{self.file.architecture}.{self._aliases.get(key, key)}"

    def _raw(self, key: str) -> Any:
        self.read.add(self.whole_name(key))
        return self.file.metadata.get(self.whole_name(key))

    def _get(self, key: str, kind: type[_Kind], default: _Kind | None) -> _Kind:
        if key in self._assumed:
            default = self._assumed[key]
        if self._raw(key) is None and default is not None:
            return default
        return self.file.get(self.whole_name(key), kind)

    def has(self, key: str) -> bool:
        """This does not count as reading it."""
        return self.whole_name(key) in self.file.metadata

    def alias(self, key: str, other: str) -> None:
        """Take `other` as a name for `key`. If the file has both and they differ, `other` stays unread."""
        if self.has(other) and not self.has(key):
            self._aliases[key] = other
        elif self.file.metadata.get(self.whole_name(other)) == self.file.metadata.get(self.whole_name(key)):
            self.allow(other)

    def assume(self, values: Mapping[str, Any]) -> None:
        """For keys that the file lacks, in place of the usual defaults."""
        self._assumed |= values

    def allow(self, key: str) -> None:
        """Accept a key that has no bearing on this model, whatever its value."""
        self.read.add(self.whole_name(key))

    def expect(self, key: str, *neutral: object) -> None:
        """Refuse the file if it has the key with any other value."""
        value = self._raw(key)
        if value is not None and not any(_is_same(value, each) for each in neutral):
            raise unhonoured(self.file, self.whole_name(key))

    def invalid(self, key: str, expected: str) -> FormatError:
        found = (
            reprlib.repr(self.file.metadata[self.whole_name(key)])
            if self.whole_name(key) in self.file.metadata
            else "absent"
        )
        return FormatError(
            f"{self.file.path}: metadata key {self.whole_name(key)} is {found}, but should be {expected}. "
            "Download or convert the model again."
        )

    def count(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_COUNT) -> int:
        value = self._get(key, int, default)
        if not low <= value <= high:
            raise self.invalid(key, f"from {low} to {high:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, float, default)
        if not 0 <= value < 1e38:
            raise self.invalid(key, "a finite number of 0 or more")
        return value

    def per_layer(
        self, key: str, layers: int, default: list[int] | None = None, *, low: int = 1
    ) -> list[int]:
        """A count that the file gives once, or layer by layer with zeros allowed."""
        value = self._raw(key) if self.has(key) else default
        if not isinstance(value, list):
            return [self.count(key, low=low)] * layers
        if len(value) != layers or not all(type(count) is int and count >= 0 for count in value):
            raise self.invalid(key, f"a count for each of {layers} layers")
        return value

    def numbers(self, key: str, default: list[float]) -> list[float]:
        """A number that the file gives once, or layer by layer."""
        value = self._raw(key) if self.has(key) else default
        if not isinstance(value, list):
            return [self.number(key)] * len(default)
        if len(value) != len(default) or not all(isinstance(n, int | float) and 0 <= n < 1e38 for n in value):
            raise self.invalid(key, f"a finite number of 0 or more for each of {len(default)} layers")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, bool, default)

    def flags(self, key: str, default: list[bool]) -> list[bool]:
        """A flag that the file gives once, or layer by layer."""
        value = self._raw(key) if self.has(key) else default
        flags = value if isinstance(value, list) else [value] * len(default)
        if len(flags) != len(default) or not all(isinstance(flag, int) for flag in flags):
            raise self.invalid(key, f"a flag for each of {len(default)} layers")
        return [bool(flag) for flag in flags]

    def pattern(self, key: str, layers: int, period: int | None, lacking: int = -1) -> list[bool]:
        """A flag for each layer. The file lists them, or gives a period in which one layer lacks it."""
        value = self._raw(key)
        if not isinstance(value, list):
            period = self.count(key, period, low=0)
            return [not period or (index - lacking) % period > 0 for index in range(layers)]
        if len(value) != layers or not all(isinstance(flag, int) for flag in value):
            raise self.invalid(key, f"a period, or a flag for each of {layers} layers")
        return [bool(flag) for flag in value]

    def any_layer_has(self, tensor: str) -> bool:
        """An optional tensor is in all layers or none, so that losing one does not pass unseen."""
        return any(name.endswith(f".{tensor}") for name in self.file.tensors)

    def vocabulary(self) -> int:
        embedding = self.file.tensors.get("token_embd.weight")
        return max(1, math.prod(embedding.shape[:-1])) if embedding else 1  # Ops reports a missing tensor

    def rope(self, ops: Ops, head_size: int, *, neox: bool, table: str = "rope_freqs") -> Rope:
        """`table` is the tensor that divides the frequencies, if the file has it."""
        divisors = np.ones(self.rotated_pairs("rope.dimension_count", head_size, head_size), np.float32)
        if ops.has(name := f"{table}.weight"):
            tensor = self.file.tensors[ops.checked(name, len(divisors))]
            divisors = decode(tensor.data, tensor.ggml_type).reshape(-1)
            if not (divisors > 0).all():
                raise FormatError(f"{self.file.path}: {name} is not all positive. Download it again.")
        magnitude = self.number("rope.scaling.attn_factor", 1.0)
        return replace(Rope.scaled(self.base, divisors, self.scaling, magnitude), neox=neox)

    def rotated_pairs(self, key: str, default: int, head_size: int) -> int:
        if (rotated := self.count(key, default, low=2, high=head_size)) % 2:
            raise self.invalid(key, "even")
        return rotated // 2

    def no_rope(self) -> Rope:
        """For a model that does not encode positions, though converters write its RoPE keys all the same."""
        self.read.update(key for key in self.file.metadata if key.startswith(self.whole_name("rope.")))
        self.expect("attention.rope_pattern", False, [False] * self.count("block_count"))
        self.warn_of_idle_rope_options("This model has no RoPE")
        return NO_ROPE

    def warn_of_idle_rope_options(self, cause: str) -> None:
        asked = self._settings
        if asked.rope_scaling or asked.rope_scale or asked.rope_freq_base or asked.yarn_orig_ctx:
            _LOG.warning(f"{cause}, so the RoPE options have no effect.")

    def stored_base(self, key: str, default: float = 10000.0) -> float:
        if (base := self.number(key, default)) <= 1:
            raise self.invalid(key, "above 1")
        return base

    @property
    def base(self) -> float:
        if self._settings.rope_freq_base:
            self.allow("rope.freq_base")
            return float(self._settings.rope_freq_base)
        return self.stored_base("rope.freq_base")

    @cached_property
    def scaling(self) -> Scaling:
        """The one in force, which is reported once."""
        asked, stored_kind = self._settings, self._get("rope.scaling.type", str, "linear")
        kind = asked.rope_scaling.lower() if asked.rope_scaling else stored_kind
        if kind == "none" and asked.rope_scale is not None and not asked.rope_scaling:
            kind = "linear"
        if kind not in SCALINGS:
            raise UnsupportedError(
                f"{self.file.path} uses the RoPE scaling {kind!r}, which quantkit lacks. Use a model with "
                f"one of: {', '.join(SCALINGS)}."
            )
        if asked.yarn_orig_ctx is not None and kind != "yarn":
            raise ArgumentError(
                "An original context is used only by YaRN. Add --rope-scaling yarn, or leave it out."
            )
        if asked.rope_scale is not None and kind == "none":
            raise ArgumentError("A RoPE scale has no effect with a scaling of none. Leave one of them out.")
        stored_original = self.count("rope.scaling.original_context_length", 0, low=0)
        stored = self.number("rope.scaling.factor", self.number("rope.scale_linear", 0.0)) or 1.0
        original = asked.yarn_orig_ctx or stored_original or self._trained_context
        if kind == stored_kind == "linear" and not stored_original:  # the stated context is the stretched one
            original = max(1, round(original / max(stored, 1.0)))
        factor = stored if kind == stored_kind != "none" and not asked.yarn_orig_ctx else 1.0
        if asked.rope_scale:
            factor = float(asked.rope_scale)
        elif kind != "none" and (asked.rope_scaling or asked.yarn_orig_ctx):
            factor = max(factor, self.context / original)  # asking for scaling must not leave it too small
        scaling = self._with_yarn_keys(Scaling(kind, factor, original), stored)
        if factor != 1 or asked.rope_scaling or asked.yarn_orig_ctx or asked.rope_freq_base:
            _LOG.info("RoPE scaling: %s. Frequency base: %s.", scaling, f"{self.base:,.10g}")
        self._check_reach(scaling, 1.0 if stored_kind == "none" else stored, stored_original)
        return scaling

    def _with_yarn_keys(self, scaling: Scaling, stored_factor: float) -> Scaling:
        prefix = "rope.scaling.yarn_"
        if scaling.kind != "yarn":
            for name in ("beta_fast", "beta_slow", "truncate", "ext_factor", "attn_factor"):
                self.allow(prefix + name)
            return scaling
        self.expect(prefix + "ext_factor", 1, -1)  # -1 is llama.cpp's "not set"
        # Two settings share this key: one replaces the usual magnitude, and one multiplies it. Some models
        # have the inverse for the latter, which llama.cpp and transformers both leave out.
        usual = replace(scaling, factor=stored_factor).sharpening()
        self.expect(prefix + "attn_factor", 1, usual, 1 / usual)
        return replace(
            scaling,
            beta_fast=self.number(prefix + "beta_fast", 0.0) or scaling.beta_fast,
            beta_slow=self.number(prefix + "beta_slow", 0.0) or scaling.beta_slow,
            truncate=self.flag(prefix + "truncate", True),
        )

    def _check_reach(self, scaling: Scaling, stored_factor: float, stored_original: int) -> None:
        """The stated context counts on the file's own scaling, so a weaker one falls short of it."""
        reach = max(self._trained_context, round(scaling.original_context * scaling.factor))
        remedy = "a larger --rope-scale" if self._settings.rope_scale else "--rope-scaling yarn"
        if scaling.factor < stored_factor:
            remedy = "leave the RoPE options out"
            unscaled = stored_original or self._trained_context / stored_factor
            reach = round(max(unscaled, self._settings.yarn_orig_ctx or 0) * scaling.factor)
        self.reach = min(self.reach, reach)
        if self.context > reach:
            _LOG.warning(
                "The context of %s tokens is beyond the %s that the model handles, so late tokens will be "
                "poor. Use a smaller context, or %s.",
                f"{self.context:,}",
                f"{reach:,}",
                remedy,
            )
