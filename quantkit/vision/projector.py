"""What all projectors vary: a vision transformer over an image's patches, then a merger of neighbours.

Both are graphs of ordinary nodes, with a row for each patch in the first and for each token in the second.
Attention does not depend on the order of rows, so patches are listed token by token, and the host only has
to reshape or average the first's result for the second.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.format.tensor import MadeTensor
from quantkit.graph import Input, Node, Ops, Sight
from quantkit.graph.rope import Rope
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula
from quantkit.vision.keys import Keys
from quantkit.vision.tensors import Floats, values_of

Integers: TypeAlias = NDArray[np.int64]
Pixels: TypeAlias = NDArray[np.uint8]
"""[height, width, 3] of a tile: an image, or a part of one, at a size that the encoder takes."""

PATCH_MATRIX, POSITION_TABLE = "v.patch_embd.weight", "v.position_embd.weight"
_FILTERS = ("bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class Graph:
    """An architecture with no layers, whose every node is made by one function."""

    embed: Callable[[Ops], Node]
    layer_count = width = vocabulary = 0

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        return x

    def head(self, ops: Ops, x: Node) -> Node:
        return x


def given(name: str, width: int) -> Node:
    """Zeros in a step that does not give them."""
    return Input(
        width,
        lambda step, _: (
            step.given[name] if name in step.given else np.zeros((len(step.tokens), width), np.float32)
        ),
    )


class Projector(ABC):
    """Construction checks every key and tensor, and reads no weight."""

    decoders: tuple[str, ...]
    """The architectures that it goes with."""
    placeholder: str
    inline: str
    """See `ImagePart`."""
    resampling: str
    merge: int
    """A token stands for a square of so many patches a side."""
    usual_tokens: int
    """The most that an image gets, unless the user says otherwise."""
    averages = False
    """Whether the merger takes the mean of a token's patches, or all of them side by side."""
    attends_both_ways = False
    """Whether a tile's tokens see each other in the decoder."""
    has_coordinates = False
    """Whether the decoder's RoPE turns by a token's row and column."""
    has_rms_norms = False
    deepstack: tuple[int, ...] = ()
    """The blocks whose results also reach the decoder, after as many of its first layers."""
    rope: Rope | None = None

    def __init__(self, file: GGUFFile, keys: Keys) -> None:
        """`file` is a view, whose tensors may be replaced."""
        self.file, self.ops = file, Ops(file)
        self.width = keys.count("vision.embedding_length")
        self.text_width = keys.count("vision.projection_dim")
        self.blocks = keys.count("vision.block_count", high=1024)
        self.heads = keys.count("vision.attention.head_count", high=self.width)
        self.kv_heads = keys.count("vision.attention.head_count_kv", self.heads, high=self.heads)
        if self.heads % self.kv_heads:
            raise keys.invalid("vision.attention.head_count_kv", "a divisor of the head count")
        self.head_size = keys.count("vision.attention.head_dim", self.width // self.heads, high=1024)
        self.score_scale: float = self.head_size**-0.5
        self.epsilon = keys.number("vision.attention.layer_norm_epsilon")
        self.patch = keys.count("vision.patch_size", high=256)
        self._mean = np.array(keys.colours("vision.image_mean"), np.float32)
        self._deviation = np.array(keys.colours("vision.image_std", above=0), np.float32)
        self.resampling = keys.get("vision.image_resize_algo", str, self.resampling)
        if self.resampling not in _FILTERS:
            raise keys.invalid("vision.image_resize_algo", f"one of {', '.join(_FILTERS)}")
        self.activation: Callable[[Formula], Formula] = formulas.quick_gelu
        for name in ("silu", "gelu"):
            if keys.get(f"use_{name}", bool, False):
                self.activation = getattr(formulas, name)
        self.configure(keys)
        keys.refuse_unread()
        self._flatten_patch_matrix()
        self.transformer, self.merger = Graph(self._transform), Graph(self._merge)
        for graph in (self.transformer, self.merger):
            graph.embed(self.ops)
        if unused := sorted(file.tensors.keys() - self.ops.used):
            raise UnsupportedError(
                f"{file.path} has {len(unused)} tensor(s), such as {unused[0]}, that quantkit's image "
                "encoder does not use, so its output would be wrong. Use the model's own projector."
            )

    def check_fit(self, model: GGUFFile) -> None:
        width = model.metadata.get(f"{model.architecture}.embedding_length")
        if model.architecture not in self.decoders or width != self.text_width:
            raise ArgumentError(
                f"{self.file.path} is for a {' or '.join(self.decoders)} model of width {self.text_width}, "
                f"but {model.path} is a {model.architecture} of width {width}. Give its own projector."
            )
        sections = {f"{model.architecture}.rope.{key}" for key in ("dimension_sections", "mrope_section")}
        if self.has_coordinates and sections.isdisjoint(model.metadata):
            raise ArgumentError(
                f"{model.path} lacks rope.dimension_sections, which images need. Convert it again."
            )

    @abstractmethod
    def configure(self, keys: Keys) -> None:
        """Read the family's own keys, and check the tensors that only the host reads."""

    @abstractmethod
    def cut(self, picture: Image.Image, most_tokens: int) -> tuple[list[str], list[Image.Image]]:
        """The texts before, between and after an image's tiles, and those tiles."""

    @abstractmethod
    def project(self, ops: Ops, x: Node, stacked: list[Node]) -> Node:
        """The merger. `stacked` has the results of the `deepstack` blocks, and their vectors come last."""

    def tile_tokens(self, most_tokens: int) -> int:
        """The most in one tile."""
        return most_tokens

    def least_tokens(self) -> int:
        return 1

    def positions(self, places: Integers) -> Floats | None:
        """What is added to the patches in these [rows, columns] of a tile."""
        return None

    def windows(self, grid: tuple[int, int]) -> Integers:
        """For each token, the window within which its patches attend in some blocks."""
        return np.zeros(grid[0] * grid[1], np.int64)

    def sight(self, index: int) -> Sight:
        return Sight.SEQUENCE

    def resized(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), Image.Resampling[self.resampling.upper()])

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        side = self.patch * self.merge
        return pixels.shape[0] // side, pixels.shape[1] // side

    def places(self, grid: tuple[int, int]) -> Integers:
        """[tokens, patches of a token, 2]: each patch's row and column."""
        corners, within = (np.argwhere(np.ones(shape)) for shape in (grid, (self.merge, self.merge)))
        return corners[:, None] * self.merge + within

    def patches(self, pixels: Pixels, places: Integers) -> Floats:
        """A row for each, with its colours one after another."""
        rows, columns = places.max(axis=0) + 1
        cropped = pixels[: rows * self.patch, : columns * self.patch]
        picked = cropped.reshape(rows, self.patch, columns, self.patch, 3)[places[:, 0], :, places[:, 1]]
        values = np.asarray((picked / np.float32(255) - self._mean) / self._deviation, np.float32)
        return values.transpose(0, 3, 1, 2).reshape(len(places), -1)

    def merged(self, states: Floats) -> Floats:
        """The merger's input, from the transformer's result."""
        states = states.reshape(-1, self.merge**2, 1 + len(self.deepstack), self.width)
        joined: Floats = states.mean(axis=1) if self.averages else states.swapaxes(1, 2)
        return joined.reshape(len(states), -1)

    def _flatten_patch_matrix(self) -> None:
        """Qwen has a second for a video's next frame, which for an image is the same frame."""
        tensors, shape = self.file.tensors, (self.width, 3, self.patch, self.patch)
        names = [PATCH_MATRIX, *filter(self.ops.has, [f"{PATCH_MATRIX}.1"])]
        frames = [tensors[self.ops.checked(name, *shape)] for name in names]
        tensors[PATCH_MATRIX] = MadeTensor(
            PATCH_MATRIX, (self.width, 3 * self.patch**2), lambda: np.sum([*map(values_of, frames)], axis=0)
        )

    def _transform(self, ops: Ops) -> Node:
        x = self.linear(ops, given("patches", 3 * self.patch**2), "v.patch_embd", self.width)
        if ops.has(POSITION_TABLE):
            x += given("positions", self.width)
        stacked = []
        for index in range(self.blocks):
            name = f"v.blk.{index}."
            h = self.attention(ops, self.norm(ops, x, name + "ln1"), name, index)
            x += self._norm_if_any(ops, h, name + "attn_post_norm")
            h = self._feed_forward(ops, self.norm(ops, x, name + "ln2"), name)
            x += self._norm_if_any(ops, h, name + "ffn_post_norm")
            if ops.has(name + "out_scale.weight"):
                x *= ops.vector(name + "out_scale.weight", 1)
            stacked += [x] * (index in self.deepstack)
        x = self._norm_if_any(ops, x, "v.post_ln")
        for earlier in stacked:
            x = ops.join(x, earlier, self.width)
        return x

    def _merge(self, ops: Ops) -> Node:
        widths = [self.width * (1 if self.averages else self.merge**2)] * (1 + len(self.deepstack))
        states = given("states", sum(widths))
        x, *stacked = ops.split(states, widths) if self.deepstack else [states]
        return self.project(ops, x, stacked)

    def norm(self, ops: Ops, x: Node, name: str) -> Node:
        return (ops.rms_norm if self.has_rms_norms else ops.layer_norm)(x, name, self.epsilon)

    def _norm_if_any(self, ops: Ops, x: Node, name: str) -> Node:
        return self.norm(ops, x, name) if ops.has(f"{name}.weight") else x

    def linear(self, ops: Ops, x: Node, name: str, width: int) -> Node:
        return ops.linear(x, name, width)

    def qkv(self, ops: Ops, h: Node, name: str) -> list[Node]:
        widths = [count * self.head_size for count in (self.heads, self.kv_heads, self.kv_heads)]
        if ops.has(name + "attn_qkv.weight"):
            return ops.split(self.linear(ops, h, name + "attn_qkv", sum(widths)), widths)
        return [self.linear(ops, h, f"{name}attn_{x}", width) for x, width in zip("qkv", widths, strict=True)]

    def attention(self, ops: Ops, h: Node, name: str, index: int) -> Node:
        """A block's keys and values are not needed after it, so all share one cache."""
        q, k, v = self.qkv(ops, h, name)
        h = ops.attention(
            q,
            k,
            v,
            layer=0,
            kv_heads=self.kv_heads,
            rope=self.rope,
            scale=self.score_scale,
            sight=self.sight(index),
        )
        return self.linear(ops, h, name + "attn_out", self.width)

    def _feed_forward(self, ops: Ops, h: Node, name: str) -> Node:
        up, down = name + "ffn_up", name + "ffn_down"
        if self._rows(up) == self.width != self._rows(down):  # early converters mixed up their names
            up, down = down, up
        inner = self.linear(ops, h, up, self._rows(up))
        if ops.has(name + "ffn_gate.weight"):
            inner *= ops.apply(self.activation, self.linear(ops, h, name + "ffn_gate", inner.width))
        else:
            inner = ops.apply(self.activation, inner)
        return self.linear(ops, inner, down, self.width)

    def _rows(self, name: str) -> int:
        tensor = self.file.tensors.get(f"{name}.weight")
        return max(tensor.shape[:1], default=1) if tensor else 1

    def axial_rope(self, keys: Keys, base: float, axes: tuple[int, int]) -> Rope:
        """Half of a head's pairs turn by each of a patch's coordinates."""
        if self.head_size % 4:
            raise keys.invalid("vision.attention.head_count", "one that gives heads of a multiple of 4")
        count = self.head_size // 4
        frequencies = np.tile(base ** (-np.arange(count) / count), 2)
        return Rope(frequencies, 1.0, neox=True, axes=(axes[0],) * count + (axes[1],) * count)
