"""An image's places in a prompt are negative ids that come from a hash of it.

The cache, which knows prompts by their ids, then reuses an image only for the same pixels. Each id is also
an object that holds its tile, so the pixels live exactly as long as a prompt or a cached page needs them.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    pixels: NDArray[np.uint8]
    grid: tuple[int, int]
    """Its rows and columns of tokens."""

    @property
    def length(self) -> int:
        return self.grid[0] * self.grid[1]


class ImageToken(int):
    tile: Tile
    index: int
    """Its place in the tile."""


class Tiles:
    """Makes their tokens, and finds a tile again by the bare id of its first."""

    def __init__(self, projector_identity: bytes) -> None:
        self._salt = projector_identity
        self.living: WeakValueDictionary[int, Tile] = WeakValueDictionary()

    def tokens(self, tile: Tile) -> list[int]:
        digest = hashlib.shake_256(self._salt + repr(tile.pixels.shape).encode())
        digest.update(tile.pixels.data)
        tokens = list(
            map(ImageToken, (np.frombuffer(digest.digest(8 * tile.length), "<i8") | -1 << 63).tolist())
        )
        tile = self.living.setdefault(int(tokens[0]), tile)
        for index, token in enumerate(tokens):
            token.tile, token.index = tile, index
        return list(tokens)


def outside_images(tokens: Sequence[int], stop: int) -> int:
    """`stop`, or the start of the tile that it would cut."""
    return (
        stop - token.index if stop < len(tokens) and isinstance(token := tokens[stop], ImageToken) else stop
    )
