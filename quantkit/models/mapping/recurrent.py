"""The tensors and keys of the layers that keep a state: the gated delta rule and Mamba-2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from gguf import MODEL_TENSOR, GGUFWriter
from numpy.typing import NDArray

from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Presence, Slot, Slots

# transformers has two ways to write infinity in JSON.
NO_STEP_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])
_MOST_HEADS = 4096


def convolution(name: str, channels: int, taps: int, bias: Presence | None = None) -> Slot:
    return Slot((channels, taps), f"{name}.weight", bias=bias, source_shape=(channels, 1, taps))


def decay_rate(logarithm: NDArray[np.float32]) -> NDArray[np.float32]:
    """Through float64, so that every machine rounds it alike."""
    with np.errstate(over="ignore"):  # the encoder reports what is not finite
        return np.asarray(-np.exp(logarithm, dtype=np.float64), np.float32)


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    heads: int
    size: int
    taps: int

    @classmethod
    def read(cls, config: Settings) -> "DeltaSizes":
        key_heads, heads = (config.get(f"linear_num_{role}_heads", int) for role in ("key", "value"))
        if heads % key_heads or heads > _MOST_HEADS:
            raise config.damaged(f"{heads:,} value heads cannot share {key_heads:,} key heads")
        size = config.get("linear_key_head_dim", int)
        if config.get("linear_value_head_dim", int) != size:  # one key states both
            raise config.unsupported("a linear_value_head_dim other than linear_key_head_dim")
        if heads * size >= 2**31:
            raise config.damaged(f"its value heads have {heads * size:,} values")
        return cls(key_heads, heads, size, config.get("linear_conv_kernel_dim", int))

    @property
    def values(self) -> int:
        return self.heads * self.size

    @property
    def channels(self) -> int:
        """The queries, keys and values."""
        return 2 * self.key_heads * self.size + self.values

    def add_to(self, writer: GGUFWriter) -> None:
        _add_keys(writer, self.taps, self.size, self.key_heads, self.heads, self.values)

    def tiled(self, size: int, start: int = 0) -> list[range]:
        """The value heads' places in a checkpoint, in the order in which head j has key head j % key_heads.

        Each has `size` places, and `start` places that stay as they are come first.
        """
        order = np.arange(self.heads).reshape(self.key_heads, -1).T.ravel().tolist()
        heads = [range(start + head * size, start + (head + 1) * size) for head in order]
        return [range(start), *heads] if start else heads

    def by_role(self) -> list[list[range]]:
        """The rows of q, k, v and z in a matrix that holds the four for each key head in turn."""
        values = self.values // self.key_heads
        edges = list(accumulate((self.size, self.size, values, values), initial=0))
        firsts = range(0, self.key_heads * edges[-1], edges[-1])
        return [[range(first + start, first + stop) for first in firsts] for start, stop in pairwise(edges)]

    def slots(self, width: int, heads: Sequence[range] = (), values: Sequence[range] = ()) -> Slots:
        """All but the input projections and the convolution. The orders are those of `tiled`."""
        each = (self.heads,)
        return {
            MODEL_TENSOR.SSM_DT: Slot(each, "linear_attn.dt_bias", "bias", columns=heads),
            MODEL_TENSOR.SSM_A: Slot(each, "linear_attn.A_log", "", adjust=decay_rate, columns=heads),
            MODEL_TENSOR.SSM_NORM: Slot((self.size,), "linear_attn.norm.weight"),
            MODEL_TENSOR.SSM_OUT: Slot((width, self.values), "linear_attn.out_proj.weight", columns=values),
        }


def add_mamba2(
    config: Settings,
    writer: GGUFWriter,
    module: str,
    *,
    heads: int,
    inner: int,
    groups: int,
    state: int,
    taps: int,
) -> Slots:
    """`inner` counts the values of all heads."""
    if inner % heads or heads % groups or inner >= 2**31:
        raise config.damaged(f"{inner:,} values cannot make {heads:,} Mamba heads in {groups:,} groups")
    _add_keys(writer, taps, state, groups, heads, inner)
    width, channels, each = config.get("hidden_size", int), inner + 2 * groups * state, (heads,)
    return {
        MODEL_TENSOR.SSM_IN: Slot((inner + channels + heads, width), f"{module}.in_proj.weight"),
        MODEL_TENSOR.SSM_CONV1D: convolution(f"{module}.conv1d", channels, taps, Presence.REQUIRED),
        MODEL_TENSOR.SSM_DT: Slot(each, f"{module}.dt_bias", "bias"),
        MODEL_TENSOR.SSM_A: Slot((heads, 1), f"{module}.A_log", "", adjust=decay_rate, source_shape=each),
        MODEL_TENSOR.SSM_D: Slot((heads, 1), f"{module}.D", "", source_shape=each),
        MODEL_TENSOR.SSM_NORM: Slot(
            (groups, inner // groups), f"{module}.norm.weight", source_shape=(inner,)
        ),
        MODEL_TENSOR.SSM_OUT: Slot((width, inner), f"{module}.out_proj.weight"),
    }


def _add_keys(writer: GGUFWriter, taps: int, state: int, groups: int, heads: int, inner: int) -> None:
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_state_size(state)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(inner)
