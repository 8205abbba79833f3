"""Brings images into a decoder: the nodes that take their vectors in, and the steps that carry them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.graph import Node, Ops
from quantkit.graph.recording import Architecture
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.images.tokens import ImageToken, Tile
from quantkit.vision.projector import Integers, Projector, given

_IS_IMAGE = "is image"


def _vectors_name(depth: int) -> str:
    return f"image {depth}"


def _blended(x: Formula, is_image: Formula, vectors: Formula) -> Formula:
    return formulas.multiply_add(x, 1 - is_image, vectors)


class WithImages:
    """A decoder whose embeddings give way to image vectors. To text they add zeros, which changes no bit."""

    def __init__(self, decoder: Architecture, projector: Projector) -> None:
        self._decoder, self._depth = decoder, len(projector.deepstack)
        self.layer_count, self.width, self.vocabulary = decoder.layer_count, decoder.width, decoder.vocabulary

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def embed(self, ops: Ops) -> Node:
        x = self._decoder.embed(ops)
        return ops.apply(_blended, x, given(_IS_IMAGE, 1), given(_vectors_name(0), self.width))

    def layer(self, ops: Ops, x: Node, index: int) -> Node:
        x = self._decoder.layer(ops, x, index)
        return x + given(_vectors_name(index + 1), self.width) if index < self._depth else x

    def head(self, ops: Ops, x: Node) -> Node:
        return self._decoder.head(ops, x)


class ImageRunner:
    """Turns the image tokens of a step into vectors, spans and coordinates for another runner."""

    def __init__(
        self,
        runner: Runner,
        projector: Projector,
        living: Mapping[int, Tile],
        encode: Callable[[Tile], Floats],
    ) -> None:
        self.rows = runner.rows
        self._runner, self._projector, self._living, self._encode = runner, projector, living, encode
        self._unfinished: dict[Tile, Floats] = {}
        """Finished ones are not kept, or a client could time whether another had sent an image."""
        self._lags: dict[int, tuple[Sequence[int], int, int]] = {}
        """For the histories of the last step, by identity: each, its length then, and its lag."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, step: Step) -> Floats:
        if not self._living:
            return self._runner.run(step)
        runs = list(self._runs(step))
        if self._projector.has_coordinates:
            step = replace(step, coordinates=self._coordinates(step, runs))
        if runs and self._projector.attends_both_ways:
            spans = step.positions[:, None] + (0, 1)
            for rows, tile, first in runs:
                assert first + len(rows) == tile.length, "a step must not end within such a tile"
                spans[rows] = step.positions[rows[0]] - first + np.array([0, tile.length])
            step = replace(step, spans=spans)
        if runs:  # Gemma 4 looks up token 0, its padding, for an image's rows
            step = replace(step, tokens=np.maximum(step.tokens, 0), given=self._given(step, runs))
        return self._runner.run(step)

    def _runs(self, step: Step) -> Iterator[tuple[range, Tile, int]]:
        """The rows of each tile in the step, and the place in the tile of their first."""
        stop = 0
        for row in np.flatnonzero(step.tokens < 0).tolist():
            if row < stop:
                continue
            own = np.flatnonzero(step.sequences == step.sequences[row])
            history = step.histories[step.sequences[row]]
            if row == own[0] and history and isinstance(last := history[-1], ImageToken):
                tile, first = last.tile, last.index + 1  # text always parts two tiles
            else:
                tile, first = self._living[step.tokens.item(row)], 0
            stop = min(row + tile.length - first, own[-1] + 1)
            yield range(row, stop), tile, first

    def _given(self, step: Step, runs: list[tuple[range, Tile, int]]) -> dict[str, Floats]:
        shape = 1 + len(self._projector.deepstack), len(step.tokens), self._projector.text_width
        stacked, earlier, self._unfinished = np.zeros(shape, np.float32), self._unfinished, {}
        for rows, tile, first in runs:
            vectors = earlier[tile] if first and tile in earlier else self._encode(tile)
            stacked[:, rows] = (
                vectors[first : first + len(rows)].reshape(len(rows), shape[0], -1).swapaxes(0, 1)
            )
            if first + len(rows) < tile.length:
                self._unfinished[tile] = vectors
        is_image = (step.tokens[:, None] < 0).astype(np.float32)
        return {_IS_IMAGE: is_image, **{_vectors_name(depth): each for depth, each in enumerate(stacked)}}

    def _coordinates(self, step: Step, runs: list[tuple[range, Tile, int]]) -> Integers | None:
        """A tile moves RoPE on only by its longer side, so what follows it lags behind its position."""
        self._lags = {id(history): (history, len(history), self._lag(history)) for history in step.histories}
        lags = np.array([self._lags[id(history)][2] for history in step.histories])[step.sequences]
        if not (runs or lags.any()):
            return None
        coordinates: Integers = np.repeat((step.positions - lags)[:, None], 4, axis=1)
        for rows, tile, first in runs:
            places = np.arange(first, first + len(rows))
            coordinates[rows] -= places[:, None]
            coordinates[rows, 1:3] += np.stack(np.divmod(places, tile.grid[1]), axis=1)
            coordinates[rows.stop :][step.sequences[rows.stop :] == step.sequences[rows[0]]] -= _lag_of(tile)
        return coordinates

    def _lag(self, history: Sequence[int]) -> int:
        """That of its whole tiles. Only what it has gained since the last step is read."""
        _, known, lag = self._lags.get(id(history), (history, 0, 0))
        known, lag = (known, lag) if known <= len(history) else (0, 0)
        tokens = (token for token in history[known:] if isinstance(token, ImageToken))
        return lag + sum(_lag_of(token.tile) for token in tokens if token.index + 1 == token.tile.length)


def _lag_of(tile: Tile) -> int:
    return tile.length - max(tile.grid)
