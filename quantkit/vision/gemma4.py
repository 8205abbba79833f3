"""Gemma 4's projector: an image keeps its shape, and is scaled to fill a number of tokens."""

import math

import numpy as np
from PIL import Image

from quantkit.graph import Elementwise, Node, Ops
from quantkit.reference import formulas
from quantkit.reference.decode import decode
from quantkit.reference.formulas import Formula, Number, Read
from quantkit.vision.keys import Keys
from quantkit.vision.projector import POSITION_TABLE, Integers, Pixels, Projector
from quantkit.vision.tensors import Floats, reordered

CAUSAL_WIDTHS = (1536, 2560)
"""Of E2B and E4B, whose images attend as text does. llama.cpp's files have no key for that."""
_PLAIN_NORM = Read(0) * formulas.inverse_rms(Read(0), Number(1))


def _clamped(x: Formula, low: Formula, high: Formula) -> Formula:
    return formulas.minimum(formulas.maximum(x, low), high)


def _standardized(x: Formula, bias: Formula, scale: Formula) -> Formula:
    return (x - bias) * scale


class Gemma4(Projector):
    decoders = ("gemma4",)
    placeholder = inline = "<|image|>"
    resampling = "bicubic"
    averages = has_rms_norms = True

    def configure(self, keys: Keys) -> None:
        self.merge = keys.count("vision.projector.scale_factor", 3, high=8)
        area = (self.patch * self.merge) ** 2
        self.usual_tokens = keys.count("vision.image_max_pixels", 280 * area, low=area, high=1 << 31) // area
        self.attends_both_ways = not keys.get("vision.causal_tokens", bool, self.text_width in CAUSAL_WIDTHS)
        self.activation, self.score_scale = formulas.gelu, 1.0
        self.rope = self.axial_rope(keys, 100.0, (1, 0))
        table = self.file.tensors.get(POSITION_TABLE)
        self._most_patches = max(table.shape[1:2] if table else (), default=0)
        self.ops.checked(POSITION_TABLE, 2, max(self._most_patches, self.merge), self.width)
        for index in range(self.blocks):
            self._pair_halves(f"v.blk.{index}.attn_q", self.heads)
            self._pair_halves(f"v.blk.{index}.attn_k", self.kv_heads)

    def _pair_halves(self, name: str, heads: int) -> None:
        """The file pairs quarters 1 with 2 and 3 with 4 of each head. RoPE's kernels pair its halves."""
        order = np.arange(heads * self.head_size).reshape(heads, 4, -1)[:, [0, 2, 1, 3]].ravel()
        for each, shape in ((name, (len(order), self.width)), (f"{name}_norm", (self.head_size,))):
            tensor = self.file.tensors[self.ops.checked(f"{each}.weight", *shape)]
            self.file.tensors[tensor.name] = reordered(tensor, order[: shape[0]])

    def cut(self, picture: Image.Image, most_tokens: int) -> tuple[list[str], list[Image.Image]]:
        side = self.patch * self.merge
        factor = math.sqrt(most_tokens * side**2 / (picture.width * picture.height))
        most = min(most_tokens, self._most_patches // self.merge)
        width, height = (side * min(max(math.floor(factor * each / side), 1), most) for each in picture.size)
        return ["<|image>", "<image|>"], [self.resized(picture, width, height)]

    def patches(self, pixels: Pixels, places: Integers) -> Floats:
        return 2 * super().patches(pixels, places) - 1

    def positions(self, places: Integers) -> Floats:
        table = self.file.tensors[POSITION_TABLE]
        across, down = (decode(table.data[axis, places[:, 1 - axis]], table.ggml_type) for axis in (0, 1))
        return across + down

    def linear(self, ops: Ops, x: Node, name: str, width: int) -> Node:
        def clamp(values: Node, side: str) -> Node:
            if not ops.has(f"{name}.{side}_min"):
                return values
            return ops.apply(_clamped, values, *(ops.vector(f"{name}.{side}_{x}", 1) for x in ("min", "max")))

        return clamp(ops.linear(clamp(x, "input"), name, width), "output")

    def qkv(self, ops: Ops, h: Node, name: str) -> list[Node]:
        q, k, v = super().qkv(ops, h, name)
        return [
            ops.rms_norm(q, name + "attn_q_norm", self.epsilon, heads=self.heads),
            ops.rms_norm(k, name + "attn_k_norm", self.epsilon, heads=self.kv_heads),
            Elementwise(v.width, (v, self.epsilon), _PLAIN_NORM, self.kv_heads),
        ]

    def project(self, ops: Ops, x: Node, stacked: list[Node]) -> Node:
        x *= math.sqrt(self.width)
        if ops.has("v.std_bias"):
            x = ops.apply(
                _standardized, x, *(ops.vector(f"v.std_{x}", self.width) for x in ("bias", "scale"))
            )
        h = Elementwise(x.width, (x, self.epsilon), _PLAIN_NORM)
        return ops.linear(h, "mm.input_projection", self.text_width)
