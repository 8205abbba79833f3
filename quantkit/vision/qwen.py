"""The Qwen family's projectors, which take an image at nearly its own size and shape."""

import math

import numpy as np
from PIL import Image

from quantkit.graph import Node, Ops, Sight
from quantkit.reference import formulas
from quantkit.vision.keys import Keys
from quantkit.vision.projector import POSITION_TABLE, Integers, Projector
from quantkit.vision.tensors import Floats, values_of

_MOST_TOKENS = 4096  # llama.cpp's limit. The publisher's is four times that, at 16 times the attention.
_MAX_PIXELS = 1 << 31


class Qwen2(Projector):
    decoders: tuple[str, ...] = ("qwen2vl",)
    placeholder, inline = "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"
    resampling = "bicubic"
    has_coordinates = True
    least_pixels = 56 * 56

    def configure(self, keys: Keys) -> None:
        self.merge = keys.count("vision.spatial_merge_size", 2, high=8)
        self.rope, area = self.axial_rope(keys, 10000.0, (0, 1)), (self.patch * self.merge) ** 2
        self.least_pixels = keys.count("vision.image_min_pixels", self.least_pixels, high=_MAX_PIXELS)
        self._most_pixels = keys.count("vision.image_max_pixels", _MAX_PIXELS, low=area, high=_MAX_PIXELS)
        self.usual_tokens = min(self._most_pixels // area, _MOST_TOKENS)

    def cut(self, picture: Image.Image, most_tokens: int) -> tuple[list[str], list[Image.Image]]:
        side, area = self.patch * self.merge, picture.width * picture.height
        most = self._most_pixels if most_tokens == self._most_pixels // side**2 else most_tokens * side**2
        counts = [round(length / side) for length in picture.size]
        if math.prod(counts) * side**2 < self.least_pixels:
            counts = [math.ceil(each * math.sqrt(self.least_pixels / area) / side) for each in picture.size]
        if math.prod(counts) > most_tokens:
            counts = [math.floor(each / math.sqrt(area / most) / side) for each in picture.size]
        width, height = (side * min(max(count, 1), most_tokens) for count in counts)
        return ["", ""], [self.resized(picture, width, height)]

    def project(self, ops: Ops, x: Node, stacked: list[Node]) -> Node:
        vectors = self._mlp(ops, x, "mm.0", "mm.2")
        for index, earlier in zip(self.deepstack, stacked, strict=True):
            name = f"v.deepstack.{index}."
            more = self._mlp(ops, self.norm(ops, earlier, name + "norm"), name + "fc1", name + "fc2")
            vectors = ops.join(vectors, more, more.width)
        return vectors

    def _mlp(self, ops: Ops, x: Node, up: str, down: str) -> Node:
        return ops.linear(ops.apply(formulas.exact_gelu, ops.linear(x, up, x.width)), down, self.text_width)


class Qwen25(Qwen2):
    """In most blocks, a patch sees only its own square window."""

    has_rms_norms = True

    def configure(self, keys: Keys) -> None:
        super().configure(keys)
        side = self.patch * self.merge
        self._period = keys.count("vision.n_wa_pattern")
        self._window = keys.count("vision.window_size", 112, low=side) // side

    def sight(self, index: int) -> Sight:
        return Sight.SPAN if (index + 1) % self._period else Sight.SEQUENCE

    def windows(self, grid: tuple[int, int]) -> Integers:
        windows: Integers = np.argwhere(np.ones(grid)) // self._window @ (grid[1], 1)
        return windows


class Qwen3(Qwen2):
    decoders = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    least_pixels = 256 * 256

    def configure(self, keys: Keys) -> None:
        super().configure(keys)
        self._side = keys.count("vision.image_size", low=self.patch) // self.patch
        self.ops.checked(POSITION_TABLE, self._side**2, self.width)
        self.deepstack = tuple(n for n in range(self.blocks) if self.ops.has(f"v.deepstack.{n}.fc1.weight"))

    def positions(self, places: Integers) -> Floats:
        """The table is stretched over the tile, from corner to corner."""
        table = values_of(self.file.tensors[POSITION_TABLE]).reshape(self._side, self._side, -1)
        down, across = (self._shares(count) for count in places.max(axis=0) + 1)
        stretched: Floats = across @ np.tensordot(down, table, 1)
        return stretched[places[:, 0], places[:, 1]]

    def _shares(self, count: int) -> Floats:
        """[count, side]: the weights of linear interpolation."""
        distances = np.linspace(0, self._side - 1, count)[:, None] - np.arange(self._side)
        return np.asarray(np.maximum(1 - abs(distances), 0), np.float32)
