"""Runs a projector's two graphs on one device."""

from collections.abc import Callable

import numpy as np

from quantkit.graph.recording import Recording
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import Step, pages_for
from quantkit.runtime.devices.cpu import memory as cpu_memory
from quantkit.runtime.devices.device import Capacity, Device, Floats
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.images.tokens import Tile
from quantkit.runtime.plan import Plan
from quantkit.vision.projector import Graph, Integers, Projector


def encoder_bytes(projector: Projector, tokens: int, *, on_gpu: bool) -> int:
    """For tiles of up to so many tokens."""
    weights, total = Weights(projector.file), 0
    for graph, capacity in _graphs(projector, tokens):
        ((_, segment),) = Recording(graph, projector.ops, range(0)).cut({0: 0}, {})
        total += (gpu_memory if on_gpu else cpu_memory).footprint(weights, [segment], capacity).total
    return total


def _graphs(projector: Projector, tokens: int) -> list[tuple[Graph, Capacity]]:
    patches = tokens * projector.merge**2
    return [
        (projector.transformer, Capacity(pages_for(patches), patches)),
        (projector.merger, Capacity(1, tokens)),
    ]


class Encoder:
    def __init__(
        self, projector: Projector, tokens: int, new_device: Callable[[Weights, Capacity], Device]
    ) -> None:
        self._projector = projector
        self._transformer, self._merger = (
            Plan(graph, projector.ops, [(new_device(Weights(projector.file), capacity), range(0))])
            for graph, capacity in _graphs(projector, tokens)
        )

    def vectors(self, tile: Tile) -> Floats:
        """A row for each token: what replaces its embedding, then what is added after each first layer."""
        projector = self._projector
        windows = projector.windows(tile.grid)
        order = np.argsort(windows, kind="stable")
        places = projector.places(tile.grid)[order].reshape(-1, 2)
        windows = np.repeat(windows[order], projector.merge**2)
        spans = np.stack([np.searchsorted(windows, windows, side) for side in ("left", "right")], axis=1)
        given = {"patches": projector.patches(tile.pixels, places)}
        with projector.file.reading():
            if (positions := projector.positions(places)) is not None:
                given["positions"] = positions
        states = self._transformer.run(_step(given, spans, places))
        vectors: Floats = self._merger.run(_step({"states": projector.merged(states)}))[np.argsort(order)]
        return vectors


def _step(given: dict[str, Floats], spans: Integers | None = None, places: Integers | None = None) -> Step:
    rows = np.arange(len(next(iter(given.values()))), dtype=np.int64)
    zeros, pages = np.zeros_like(rows), rows[None, : pages_for(len(rows))]
    coordinates = None if places is None else np.pad(places, ((0, 0), (0, 2)))
    return Step(zeros, rows, zeros, pages, rows[:0], spans=spans, coordinates=coordinates, given=given)
