"""The projectors with SigLIP's encoder, whose tiles are squares of one size: SmolVLM's and Gemma 3's."""

import math
from itertools import product

from PIL import Image

from quantkit.checks import MAX_IMAGE_TOKENS
from quantkit.format.tensor import MadeTensor
from quantkit.graph import Node, Ops
from quantkit.vision.keys import Keys
from quantkit.vision.projector import POSITION_TABLE, Integers, Projector
from quantkit.vision.tensors import Floats, values_of

_LONGEST_EDGE = 4096  # transformers' limit, whatever a checkpoint asks for
_FRAME = "<fake_token_around_image>"


class _Siglip(Projector):
    def configure(self, keys: Keys) -> None:
        self.size = keys.count("vision.image_size", low=self.patch, high=_LONGEST_EDGE)
        self.side = self.size // self.patch
        self.merge = self.read_merge(keys)
        if self.side % self.merge or (self.side // self.merge) ** 2 > MAX_IMAGE_TOKENS:
            raise keys.invalid("vision.image_size", f"one that squares of {self.merge} patches fill")
        self.usual_tokens = self.least_tokens()
        self.ops.checked(POSITION_TABLE, self.side**2, self.width)

    def read_merge(self, keys: Keys) -> int:
        return keys.count("vision.projector.scale_factor")

    def least_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    def tile_tokens(self, most_tokens: int) -> int:
        return self.least_tokens()

    def positions(self, places: Integers) -> Floats:
        table: Floats = values_of(self.file.tensors[POSITION_TABLE])[places @ (self.side, 1)]
        return table


class Idefics3(_Siglip):
    """An image becomes a grid of tiles, and then one more that shows all of it."""

    decoders = ("llama",)
    placeholder = inline = "<image>"
    resampling = "lanczos"

    def configure(self, keys: Keys) -> None:
        super().configure(keys)
        self._longest = min(keys.count("vision.preproc_image_size", self.size), _LONGEST_EDGE)
        self._splits = keys.count("vision.preproc_max_tiles", 0, low=0, high=1) != 1
        self.usual_tokens *= math.ceil(self._longest / self.size) ** 2 + 1

    def cut(self, picture: Image.Image, most_tokens: int) -> tuple[list[str], list[Image.Image]]:
        size, most_across = self.size, max(math.isqrt(most_tokens // self.least_tokens() - 1), 1)
        longest = min(self._longest, most_across * size) if self._splits else self._longest
        picture = self._scaled(picture, longest, 2)
        texts, tiles = [""], []
        if self._splits and longest > size:
            picture = self._scaled(picture, _round_up(longest, size), size)
            for row, column in product(range(picture.height // size), range(picture.width // size)):
                texts[-1] += "\n" * (row > 0 and column == 0) + f"{_FRAME}<row_{row + 1}_col_{column + 1}>"
                texts.append("")
                tiles.append(picture.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)))
            texts[-1] += "\n\n"
        texts[-1] += f"{_FRAME}<global-img>"
        return [*texts, _FRAME], [*tiles, self.resized(picture, size, size)]

    def _scaled(self, picture: Image.Image, longest: int, unit: int) -> Image.Image:
        """The shorter side keeps its proportion, rounded up to the unit."""
        ratio = picture.width / picture.height
        shorter = _round_up(int(longest / ratio if ratio >= 1 else longest * ratio), unit)
        shorter = shorter or (unit if unit == self.size else 1)
        return self.resized(picture, *((longest, shorter) if ratio >= 1 else (shorter, longest)))

    def project(self, ops: Ops, x: Node, stacked: list[Node]) -> Node:
        return ops.linear(x, "mm.model.fc", self.text_width)


class Gemma3(_Siglip):
    decoders = ("gemma3",)
    placeholder = inline = "<start_of_image>"
    resampling = "bilinear"
    averages = attends_both_ways = True

    def configure(self, keys: Keys) -> None:
        super().configure(keys)
        name = self.ops.checked("mm.input_projection.weight", self.width, self.text_width)
        stored = self.file.tensors[name]
        self.file.tensors[name] = MadeTensor(name, (self.text_width, self.width), lambda: values_of(stored).T)

    def read_merge(self, keys: Keys) -> int:
        if tokens := keys.count("mm.tokens_per_image", 0, low=0, high=self.side**2):  # Ollama's key
            return self.side // math.isqrt(tokens)
        return keys.count("vision.projector.scale_factor", 4)

    def cut(self, picture: Image.Image, most_tokens: int) -> tuple[list[str], list[Image.Image]]:
        return ["\n\n<start_of_image>", "<end_of_image>\n\n"], [self.resized(picture, self.size, self.size)]

    def project(self, ops: Ops, x: Node, stacked: list[Node]) -> Node:
        h = ops.rms_norm(x, "mm.soft_emb_norm", self.epsilon)
        return ops.linear(h, "mm.input_projection", self.text_width)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
