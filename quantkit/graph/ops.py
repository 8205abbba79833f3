"""What an architecture is written against. It records plain nodes, and `fusion.py` joins them afterwards."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

from quantkit.errors import FormatError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph.attention import Attention, Sight
from quantkit.graph.derived import tensor_of
from quantkit.graph.experts import Experts
from quantkit.graph.hadamard import Rotation
from quantkit.graph.low_rank import adapted_product, adapted_rows
from quantkit.graph.nodes import (
    CacheShape,
    Columns,
    Elementwise,
    Embedding,
    HeadMatmul,
    Join,
    LogitRows,
    Matmul,
    Node,
    Operand,
    RmsNorm,
    Vector,
    elementwise,
)
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.graph.rope import NO_ROPE, Rope
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula, Read
from quantkit.reference.router import Router

_CACHE_SCALES = (".attn_k.k_scale", ".attn_v.v_scale")


class Ops:
    """Records nodes, and checks the type and shape of each tensor that they name. No data is read."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        # These are the scales of an FP8 cache.
        self.used = {name for name in (file.tensors if file else ()) if name.endswith(_CACHE_SCALES)}

    @cached_property
    def _rotation(self) -> Rotation:
        return Rotation(self._file)

    def has(self, name: str) -> bool:
        return name in self._file.tensors

    def checked(self, name: str, *shape: int) -> str:
        remedy = "The file is damaged or was converted wrongly; download or convert it again."
        if not self.has(name):
            raise FormatError(f"{self._file.path} lacks the tensor {name}. {remedy}")
        tensor = self._file.tensors[name]
        _ = tensor.ggml_type  # refuses what cannot be decoded
        if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != (1,) * (
            len(tensor.shape) - len(shape)
        ) + shape:
            raise FormatError(
                f"{self._file.path}: tensor {name} has shape {list(tensor.shape)}, but the metadata implies "
                f"{list(shape)}. {remedy}"
            )
        self.used.add(name)
        return name

    def skip(self, prefix: str) -> None:
        """Accept tensors that play no part in the output, of whatever type."""
        self.used.update(name for name in self._file.tensors if name.startswith(prefix))

    def embedding(self, name: str, vocabulary: int, width: int) -> Node:
        if self.has(f"{name}.scale"):  # a tied head would apply it, and the lookup would not
            raise UnsupportedError(
                f"{self._file.path} scales its embedding ({name}.scale), which neither quantkit nor "
                "llama.cpp can run. Convert the checkpoint again."
            )
        weight = self.checked(f"{name}.weight", vocabulary, width)
        rows = self._rotation.embedded(Embedding(width, weight), weight)
        return adapted_rows(self._file, self.checked, rows, vocabulary, weight)

    def vector(self, name: str, *shape: int) -> Vector:
        return Vector(math.prod(shape), self.checked(name, *shape))

    def rms_norm(
        self, x: Node, name: str, epsilon: float, *, heads: int = 1, full_gain: bool = False
    ) -> Node:
        """The heads share one gain, unless it is a full one, which has a row for each."""
        shape = (heads, x.width // heads) if full_gain else (x.width // heads,)
        return RmsNorm(x.width, x, self.vector(f"{name}.weight", *shape), epsilon, heads if full_gain else 1)

    def layer_norm(self, x: Node, name: str, epsilon: float, *, needs_bias: bool = True) -> Node:
        """Of whole rows, with `name.weight`, and `name.bias` if the file has it."""
        y = self.rms_norm(self.apply(formulas.centred, x), name, epsilon)
        return y + bias if (bias := self._bias(name, x.width, needs_bias)) else y

    def linear(self, x: Node, name: str, width: int, *, needs_bias: bool = False) -> Node:
        """Multiply by `name.weight`, then apply `name.scale` and `name.bias` if the file has them."""
        bias = self._bias(name, width, needs_bias)
        weight = self.checked(f"{name}.weight", width, x.width)
        y: Node = Matmul(width, self._rotation.input(x, weight), weight)
        if scale := self._scale(name, 1):
            y *= scale
        y = adapted_product(self._file, self.checked, y, x, weight)
        return y + bias if bias else y

    def _bias(self, name: str, width: int, is_needed: bool) -> Vector | None:
        return self.vector(f"{name}.bias", width) if is_needed or self.has(f"{name}.bias") else None

    def _scale(self, name: str, matrices: int) -> Vector | None:
        if self.has(f"{name}.input_scale"):  # only for runtimes that round activations to 4 or 8 bits
            self.used.add(f"{name}.input_scale")
        return self.vector(f"{name}.scale", matrices) if self.has(f"{name}.scale") else None

    def head_linear(self, x: Node, weight: str) -> Node:
        """`weight` is checked already, or derived from one that is."""
        heads, rows, columns = (1, 1, *tensor_of(self._file, weight).shape)[-3:]
        return HeadMatmul(heads * rows, x, weight, heads, columns)

    def split(self, x: Node, widths: list[int], *, heads: int = 1) -> list[Node]:
        """Each head of x holds one head of each part, in order."""
        parts = zip(widths, accumulate(widths, initial=0), strict=False)
        if heads == 1:
            return [Columns(width, x, first) for width, first in parts]
        stride = x.width // heads
        return [Elementwise(width, (x,), Read(0, stride, 1, first // heads), heads) for width, first in parts]

    def join(self, front: Node, back: Node, count: int, *, heads: int = 1) -> Node:
        """Add to each head of `front` the last `count` values of `back`'s."""
        return Join(front.width + heads * count, front, back, heads)

    def apply(self, function: Callable[..., Formula], *operands: Operand) -> Node:
        """Any function of formulas (`reference/formulas.py`), value by value."""
        return elementwise(function, *operands)

    def sigmoid(self, x: Node) -> Node:
        return self.apply(formulas.sigmoid, x)

    def softplus(self, x: Node) -> Node:
        return self.apply(formulas.softplus, x)

    def silu(self, x: Node) -> Node:
        return self.apply(formulas.silu, x)

    def relu_squared(self, x: Node) -> Node:
        return self.apply(formulas.relu_squared, x)

    def gated(self, gate: Node, up: Node, *, gelu: bool = False) -> Node:
        return Elementwise(gate.width, (gate, up), formulas.GELU_GATED if gelu else formulas.SILU_GATED)

    def soft_cap(self, x: Node, cap: float) -> Node:
        return self.apply(formulas.soft_cap, x, cap) if cap else x

    def experts(
        self,
        x: Node,
        logits: Node,
        bias: Node | None,
        router: Router,
        names: str,
        inner_width: int,
        activation: Formula = formulas.SILU_GATED,
        *,
        needs_bias: bool = False,
    ) -> Node:
        """`names` has {} in the place of gate, up, gate_up and down.

        `activation` reads the gate and then up; or only up, if there is no gate.
        """
        count, is_gated = router.experts, len(activation.reads) == 2
        tables: dict[str, Any] = {}

        def stack(role: str, rows: int, columns: int) -> str:
            name = names.format(role)
            weight, scale = self.checked(f"{name}.weight", count, rows, columns), self._scale(name, count)
            tables.update({f"{part}_scale": scale for part in role.split("_")})
            if needs_bias:
                tables[f"{role}_bias"] = self.vector(f"{name}.bias", count, rows)
            return weight

        is_fused = is_gated and not needs_bias and self.has(names.format("gate_up") + ".weight")
        gate = stack("gate", inner_width, x.width) if is_gated and not is_fused else None
        up = stack("gate_up", 2 * inner_width, x.width) if is_fused else stack("up", inner_width, x.width)
        down = stack("down", x.width, inner_width)
        x = self._rotation.input(x, *filter(None, (gate, up)))
        tables |= self._rotation.of_experts(down, inner_width)
        return Experts(
            x.width, x, logits, bias, router, gate, up, down, inner_width, None, activation, **tables
        )

    def attention(
        self,
        q: Node,
        k: Node,
        v: Node,
        *,
        layer: int,
        kv_heads: int,
        rope: Rope | None,
        scale: float,
        window: int | None = None,
        sight: Sight = Sight.CAUSAL,
        sinks: Vector | None = None,
        soft_cap: float = 0.0,
    ) -> Attention:
        width, rope = q.width // k.width * v.width, rope or NO_ROPE
        return Attention(width, q, k, v, layer, kv_heads, rope, scale, window, sight, sinks, soft_cap)

    def shared_attention(
        self,
        q: Node,
        source: CacheShape,
        *,
        rope: Rope | None,
        scale: float,
        sight: Sight = Sight.CAUSAL,
        sinks: Vector | None = None,
        soft_cap: float = 0.0,
    ) -> Attention:
        """Attend to the keys and values of the earlier attention whose `cache` equals `source`."""
        width, rope = q.width // source.key_size * source.value_size, rope or NO_ROPE
        options = source.window, sight, sinks, soft_cap, source
        return Attention(width, q, None, None, source.layer, source.kv_heads, rope, scale, *options)

    def latent_attention(
        self, q: Node, k: Node, value_size: int, *, layer: int, rope: Rope, scale: float
    ) -> Node:
        return Attention(q.width // k.width * value_size, q, k, None, layer, 1, rope, scale)

    def causal_conv(
        self, x: Node, name: str, taps: int, *, layer: int, silu: bool, needs_bias: bool = False
    ) -> Node:
        """Convolve with `name.weight`, and add `name.bias` if the file has it."""
        kernel = self.vector(f"{name}.weight", x.width, taps)
        return CausalConv(x.width, x, kernel, self._bias(name, x.width, needs_bias), silu, layer)

    def delta_rule(
        self,
        q: Node,
        k: Node,
        v: Node,
        log_decay: Node,
        beta: Node,
        *,
        key_heads: int,
        tiled: bool,
        epsilon: float,
        layer: int,
    ) -> Node:
        return DeltaRule(v.width, q, k, v, log_decay, beta, key_heads, tiled, epsilon, layer)

    def mamba2(
        self, x: Node, b: Node, c: Node, dt: Node, a: Vector, d: Vector, *, groups: int, layer: int
    ) -> Node:
        return Mamba2(x.width, x, b, c, dt, a, d, groups, layer)

    def logit_rows(self, x: Node) -> Node:
        return LogitRows(x.width, x)
