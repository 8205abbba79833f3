"""What DeepSeek V4 and GLM-5.3-Flash share: streams that a balanced matrix mixes, and clamped MLPs."""

from collections.abc import Callable

from quantkit.graph import Elementwise, Node, Ops, Router, streams
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.reference.formulas import SILU_GATED, Formula, Read, maximum, minimum, silu

_MOST_ITERATIONS = 1000


def stream_count(config: Config) -> int:
    return config.count("hyper_connection.count", low=2, high=streams.MAX_STREAMS)


def _clamped(limit: float) -> Formula:
    if not limit:
        return SILU_GATED
    return silu(minimum(Read(0), limit)) * minimum(maximum(Read(1), -limit), limit)


class BalancedStreams(Decoder):
    """`width` is that of all the streams, which is what passes from block to block."""

    router: Router
    dense_layers = 0

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self.streams, self.stream_width = stream_count(config), self.width
        self.width *= self.streams
        self.floor = config.number("hyper_connection.epsilon")
        self._iterations = config.count("hyper_connection.sinkhorn_iterations", high=_MOST_ITERATIONS)
        self._expert_width = config.count("expert_feed_forward_length")
        self._shared_width = self._expert_width * config.count("expert_shared_count")
        self._limits = config.numbers("swiglu_clamp_exp", [0.0] * len(self.heads))
        self._shared_limits = config.numbers("swiglu_clamp_shexp", self._limits)

    def embed(self, ops: Ops) -> Node:
        return streams.repeated(ops.embedding("token_embd", self.vocabulary, self.stream_width), self.streams)

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        x = self.branch(ops, x, index, "attn", lambda h: self.attention(ops, h, index))
        return self.branch(ops, x, index, "ffn", lambda h: self.experts(ops, h, index))

    def branch(self, ops: Ops, x: Node, index: int, role: str, compute: Callable[[Node], Node]) -> Node:
        name, n = f"blk.{index}.hc_{role}_", self.streams
        count = n * (n + 2)
        shapes = {"fn": (count, x.width), "scale": (3,), "base": (count,)}
        matrix, scale, base = (ops.vector(f"{name}{part}.weight", *shape) for part, shape in shapes.items())
        numbers = self._iterations, self.floor, self.epsilon
        weights = streams.StreamWeights(count, x, matrix, scale, base, n, *numbers)
        read, write, carry = ops.split(weights, [n, n, n * n])
        h = ops.rms_norm(streams.weighted(x, read), f"blk.{index}.{role}_norm", self.epsilon)
        return streams.written(x, compute(h), write, carry)

    def logits(self, ops: Ops, h: Node) -> Node:
        h = ops.rms_norm(h, "output_norm", self.epsilon)
        return ops.linear(h, "output" if ops.has("output.weight") else "token_embd", self.vocabulary)

    def experts(self, ops: Ops, h: Node, index: int) -> Node:
        if index < self.dense_layers:
            return self._mlp(ops, h, index, self.ffn_widths[index], "")
        logits, bias = self.routing(
            ops, ops.linear(h, f"blk.{index}.ffn_gate_inp", self.router.experts), index
        )
        names, activation = f"blk.{index}.ffn_{{}}_exps", _clamped(self._limits[index])
        routed = ops.experts(h, logits, bias, self.router, names, self._expert_width, activation)
        return self._mlp(ops, h, index, self._shared_width, "_shexp") + routed

    def routing(self, ops: Ops, logits: Node, index: int) -> tuple[Node, Node | None]:
        """What the router takes, and its bias."""
        ops.skip(f"blk.{index}.exp_probs_b_vl.")  # for the rows of images
        return logits, ops.vector(f"blk.{index}.exp_probs_b.bias", logits.width)

    def _mlp(self, ops: Ops, h: Node, index: int, width: int, suffix: str) -> Node:
        gate, up = (ops.linear(h, f"blk.{index}.ffn_{role}{suffix}", width) for role in ("gate", "up"))
        inner = Elementwise(width, (gate, up), _clamped(self._shared_limits[index]))
        return ops.linear(inner, f"blk.{index}.ffn_down{suffix}", h.width)
