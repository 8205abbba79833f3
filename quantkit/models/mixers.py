"""What a hybrid model has in place of attention in most blocks. Each keeps a state of fixed size."""

import math
from collections.abc import Sequence
from typing import Protocol

from quantkit.graph import CausalConv, DeltaRule, Node, Ops
from quantkit.models.config import MAX_HEAD_SIZE, Config
from quantkit.models.projections import projections
from quantkit.reference.formulas import Formula, sigmoid, softplus

MAX_TAPS = 16  # real models have 3 or 4, and kernels unroll over them


class Mixer(Protocol):
    def __call__(self, ops: Ops, h: Node, index: int) -> Node: ...


class ShortConv:
    """LFM2's convolution between two gates."""

    def __init__(self, config: Config) -> None:
        self.taps = config.count("shortconv.l_cache", low=2, high=MAX_TAPS)

    def __call__(self, ops: Ops, h: Node, index: int) -> Node:
        name = f"blk.{index}.shortconv."
        b, c, x = ops.split(ops.linear(h, name + "in_proj", 3 * h.width), [h.width] * 3)
        y = ops.causal_conv(b * x, name + "conv", self.taps, layer=index, silu=False)
        return ops.linear(c * y, name + "out_proj", h.width)


class _StateSpace:
    """The keys that the delta rule borrows from Mamba-2. Its groups are key heads."""

    def __init__(self, config: Config, epsilon: float) -> None:
        self.epsilon = epsilon
        self.taps = config.count("ssm.conv_kernel", low=2, high=MAX_TAPS)
        self.state_size = config.count("ssm.state_size", high=MAX_HEAD_SIZE)
        self.heads = config.count("ssm.time_step_rank")
        self.groups = config.count("ssm.group_count")
        self.inner_width = config.count("ssm.inner_size", high=self.heads * MAX_HEAD_SIZE)
        if self.inner_width % self.heads:
            raise config.invalid("ssm.inner_size", f"a multiple of the {self.heads} heads")
        if self.heads % self.groups:
            raise config.invalid("ssm.group_count", f"a divisor of the {self.heads} heads")
        self.key_width = self.groups * self.state_size
        self.channels = self.inner_width + 2 * self.key_width


class Mamba2(_StateSpace):
    def __call__(self, ops: Ops, h: Node, index: int) -> Node:
        name, widths = f"blk.{index}.ssm_", [self.inner_width, self.channels, self.heads]
        z, xbc, dt = ops.split(ops.linear(h, name + "in", sum(widths)), widths)
        dt = ops.softplus(dt + ops.vector(name + "dt.bias", self.heads))
        # llama.cpp cannot run without this bias, so a file that lacks it is damaged.
        xbc = ops.causal_conv(xbc, name + "conv1d", self.taps, layer=index, silu=True, needs_bias=True)
        x, b, c = ops.split(xbc, [self.inner_width, self.key_width, self.key_width])
        a, d = (ops.vector(name + role, self.heads, 1) for role in "ad")
        y = ops.gated(z, ops.mamba2(x, b, c, dt, a, d, groups=self.groups, layer=index))
        y = ops.rms_norm(y, name + "norm", self.epsilon, heads=self.groups, full_gain=True)
        return ops.linear(y, name + "out", h.width)


class DeltaNet(_StateSpace):
    """Qwen3.5's gated delta net."""

    tiled = True

    def __call__(self, ops: Ops, h: Node, index: int) -> Node:
        name = f"blk.{index}."
        qkv, z = self.inputs(ops, h, name)
        beta, alpha = self.rates(ops, h, name)
        dt = ops.softplus(alpha + ops.vector(name + "ssm_dt.bias", self.heads))
        log_decay = dt * ops.vector(name + "ssm_a", self.heads)
        beta = ops.sigmoid(beta)  # only now, so that no stage stands between the products
        qkv = ops.causal_conv(qkv, name + "ssm_conv1d", self.taps, layer=index, silu=True)
        q, k, v = ops.split(qkv, [self.key_width, self.key_width, self.inner_width])
        y = ops.delta_rule(
            q,
            k,
            v,
            log_decay,
            beta,
            key_heads=self.groups,
            tiled=self.tiled,
            epsilon=self.epsilon,
            layer=index,
        )
        y = ops.rms_norm(y, name + "ssm_norm", self.epsilon, heads=self.heads)
        return ops.linear(self.gated(ops, z, y), name + "ssm_out", h.width)

    def gated(self, ops: Ops, gate: Node, y: Node) -> Node:
        return ops.gated(gate, y)

    def inputs(self, ops: Ops, h: Node, name: str) -> list[Node]:
        """What is convolved, and the gate of the result."""
        widths = {"attn_qkv": self.channels, "attn_gate": self.inner_width}
        return projections(ops, h, name, widths, fused="attn_qkv_gate")

    def rates(self, ops: Ops, h: Node, name: str) -> list[Node]:
        """What decides how much each head learns, and how much it forgets."""
        widths = {"ssm_beta": self.heads, "ssm_alpha": self.heads}
        return projections(ops, h, name, widths, fused="ssm_beta_alpha")


def _bounded_decay(x: Formula, bias: Formula, rate: Formula, bound: Formula) -> Formula:
    return sigmoid(-(x + bias) * rate) * bound


def _free_decay(x: Formula, bias: Formula, rate: Formula) -> Formula:
    return softplus(x + bias) * rate


class ChannelDeltaNet:
    """Kimi's delta attention, in which each channel of a key fades at its own rate."""

    def __init__(self, config: Config, heads: Sequence[int], epsilon: float) -> None:
        self._heads, self._epsilon = heads, epsilon
        self._taps = config.count("ssm.conv_kernel", low=2, high=MAX_TAPS)
        self._size = config.count("kda.head_dim", low=2, high=MAX_HEAD_SIZE)
        config.allow(key := "kda.gate_lower_bound")
        self._bound = config.file.get(config.whole_name(key), float) if config.has(key) else -math.inf
        if not self._bound <= 0:
            raise config.invalid(key, "0 or less")

    def __call__(self, ops: Ops, h: Node, index: int) -> Node:
        name, heads = f"blk.{index}.", self._heads[index]
        width = heads * self._size
        qkv = projections(ops, h, name + "attn_", dict.fromkeys("qkv", width), fused="qkv")
        lows = {role: ops.linear(h, f"{name}ssm_{role}_a", self._size) for role in "fg"}
        beta = ops.linear(h, name + "ssm_beta", heads)
        forget, gate = (ops.linear(low, f"{name}ssm_{role}_b", width) for role, low in lows.items())
        kernels = (ops.vector(f"{name}ssm_conv1d_{role}.weight", width, 1, self._taps) for role in "qkv")
        q, k, v = (
            CausalConv(width, x, kernel, None, True, index, number)
            for number, (x, kernel) in enumerate(zip(qkv, kernels, strict=True))
        )
        rates = forget, ops.vector(name + "ssm_dt.bias", width), ops.vector(name + "ssm_a", heads)
        is_free = math.isinf(self._bound)
        log_decay = (
            ops.apply(_free_decay, *rates) if is_free else ops.apply(_bounded_decay, *rates, self._bound)
        )
        y: Node = DeltaRule(width, q, k, v, log_decay, ops.sigmoid(beta), heads, False, 1e-6, index)
        y = ops.rms_norm(y, name + "ssm_norm", self._epsilon, heads=heads)
        return ops.linear(y * ops.sigmoid(gate), name + "attn_output", h.width)
