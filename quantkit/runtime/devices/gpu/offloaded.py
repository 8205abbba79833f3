"""The GPU launches of nodes whose weights the CPU holds: streamed matrices, and streamed or cached experts.

What is streamed runs in a pause, which makes its launches as the weights arrive.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.offload import ChosenExperts
from quantkit.kernels.cuda import routing, rowwise
from quantkit.kernels.cuda.quantized import Output, quantized_bytes
from quantkit.kernels.gpu.launch import Buffer, Rows
from quantkit.kernels.gpu.matrix import Input, Matrix
from quantkit.runtime.devices.gpu import products
from quantkit.runtime.devices.gpu.conveyor import Load
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.operations import OPERATIONS, Operation
from quantkit.runtime.devices.gpu.slots import BAND_ROWS, Slots, band_bytes
from quantkit.runtime.devices.gpu.taps import fetch

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.lowering import Lowering

_TABLES = 4  # of pairs: see `_Experts._sort`


def operation_of(layout: GpuLayout, node: Node) -> Operation:
    is_offloaded = node in layout.offloaded or isinstance(node, ChosenExperts)
    return (_OFFLOADED if is_offloaded else OPERATIONS)[type(node)]


def _matmul(lowering: "Lowering", node: graph.Matmul) -> None:
    x, out, rows = Input(lowering.floats[node.x]), lowering.results[node], lowering.rows[node]
    addend = None if node.addend is None else lowering.floats[node.addend]

    def stream() -> None:
        gpu, offload = lowering.gpu, lowering.device.offload
        whole, tiles = offload.host.matrix(node.weight, 1), offload.conveyor.tiles
        step = tiles.size // band_bytes(whole.shape) * BAND_ROWS
        bands = [whole.band(first, step) for first in range(0, node.width, step)]
        for number in offload.conveyor.deliver(gpu, [[Load(band, [0], tiles)] for band in bands]):
            matrix = Matrix(shape := bands[number].shape, tiles.part(0, shape.tiled_bytes))
            part = products.from_column(lowering.floats[node], number * step)
            term = products.from_column(addend, number * step) if addend and node.scale == 1 else None
            gpu.run(lowering.kernels.matmul(gpu, matrix, x, rows, part, term, lowering.workspace))

    lowering.tap(node.weight, x, rows, node.x.width)
    lowering.pause(stream)
    if node.scale != 1:
        lowering.add(rowwise.scale(out, lowering.floats[node], node.scale, addend))


def _assign(lowering: "Lowering", node: ChosenExperts | graph.Experts, *outputs: Buffer | None) -> None:
    (ids, weights, *_), pairs = lowering.borrowed, lowering.rows[node] * node.router.used
    table = lowering.device.offload.cache.layers[node.down].table
    lowering.add(routing.assign_pairs(ids, weights, pairs, node.router, table, *outputs))


def _choices(lowering: "Lowering", node: ChosenExperts) -> None:
    products.route(lowering, node, *lowering.borrowed)
    _assign(lowering, node, lowering.floats[node].buffer, None, None)


class _Experts:
    """Computes a node's pairs in runs of at most a step's rows, each of which is added to the result.

    A cached node routes again, as its `ChosenExperts` did. The CPU is at work by then, and hides that.
    """

    def __init__(self, lowering: "Lowering", node: graph.Experts) -> None:
        self._lowering, self._node, self._offload = lowering, node, lowering.device.offload
        self._ids, self._weights, tables, self._gathered, self._results, *self._work = lowering.borrowed
        self._used, self._pairs = node.router.used, lowering.rows[node] * node.router.used
        self._tables = tables
        self._tokens, self._owners, self._slots, self._places = (
            tables.part(4 * self._pairs * index, 4 * self._pairs) for index in range(_TABLES)
        )
        self._addend = None if node.addend is None else lowering.floats[node.addend]
        self._streams = node in lowering.layout.streamed

    @property
    def _fits_graph(self) -> bool:
        return not self._streams and self._pairs <= self._lowering.layout.capacity.rows

    def lower(self) -> None:
        lowering, node, x = self._lowering, self._node, Input(self._lowering.floats[self._node.x])
        products.route(lowering, node, self._ids, self._weights)
        if self._fits_graph:
            _assign(lowering, node, None, self._slots, self._places)
            matrices = self._offload.cache.layers[node.down].slots.matrices
            self._multiply(matrices, x, (self._ids, self._slots), self._pairs, self._used)
            self._add(range(self._pairs), self._addend)
            return
        for name in node.projections:
            lowering.tap(name, x, lowering.rows[node], node.x.width, self._ids, self._used)
        self._add(range(0), self._addend)
        lowering.pause(self._run)

    def _multiply(
        self, matrices: Sequence[Matrix], x: Input, chosen: tuple[Buffer, Buffer], pairs: int, per_input: int
    ) -> Input:
        """Gives the input of `down`."""
        lowering = self._lowering
        inner = products.expert_activation(
            lowering, self._node, matrices, x, *chosen, pairs, per_input, self._work
        )
        products.multiply_pairs(lowering, matrices[-1], inner, chosen[1], pairs, 1, self._results)
        return inner

    def _add(self, places: range, addend: Rows | None) -> None:
        lowering, node = self._lowering, self._node
        biases = lowering.floats[node.down_bias].buffer if node.down_bias else None
        results, choices = Rows(self._results, node.width), (self._ids, self._weights, self._used)
        lowering.add(
            routing.add_pairs(lowering.results[node], addend, results, self._places, places, choices, biases)
        )

    def _run(self) -> None:
        """The cached experts come first, and keep the GPU busy while the first wave is on its way."""
        lowering, node, offload = self._lowering, self._node, self._offload
        ids, cached = (
            lowering.gpu.download(self._ids, (self._pairs,), np.int32),
            offload.cache.layers.get(node.down),
        )
        held = cached.slots.count if cached else 0
        numbers = cached.slot_of.copy() if cached else np.full(node.router.experts, -1, np.int32)
        missing = np.flatnonzero((np.bincount(ids, minlength=len(numbers)) > 0) & (numbers < 0))
        numbers[missing] = held + np.arange(len(missing))
        wave = Slots(lowering.layout.offloaded[node], lowering.device.weights, offload.conveyor.tiles)
        firsts = range(0, len(missing), wave.count)
        bounds = self._sort(ids, numbers[ids], held, wave.count, [*firsts, len(missing)])
        self._seen: list[NDArray[np.float32]] = []
        if cached:
            self._compute(cached.slots, 0, bounds[0])
        if self._streams:
            waves = wave.loads(offload.host, [(missing[n : n + wave.count].tolist(), 0) for n in firsts])
            for number in offload.conveyor.deliver(lowering.gpu, waves):
                self._compute(wave, bounds[number], bounds[number + 1])
            if cached:
                cached.count(ids)
        if self._seen:
            self._show(ids, np.concatenate(self._seen))

    def _sort(
        self, ids: NDArray[np.int32], numbers: NDArray[np.int32], held: int, per_wave: int, firsts: list[int]
    ) -> list[int]:
        """Orders the pairs by their experts' numbers, and gives where each wave's start.

        The GPU gets the token, expert and slot of each place, and the place of each pair.
        """
        order = np.argsort(numbers.astype(np.int16), kind="stable")
        numbers, tables = numbers[order], np.empty((_TABLES, self._pairs), np.int32)
        tables[:3] = (
            order // self._used,
            ids[order],
            np.where(numbers < held, numbers, (numbers - held) % per_wave),
        )
        tables[3, order] = np.arange(self._pairs)
        self._place_of = tables[3]
        self._lowering.gpu.upload(tables, self._tables)
        return [int(bound) for bound in np.searchsorted(numbers, np.add(firsts, held))]

    def _compute(self, slots: Slots, start: int, stop: int) -> None:
        lowering, node, most = self._lowering, self._node, self._lowering.layout.capacity.rows
        for first in range(start, stop, most):
            count, x = min(most, stop - first), Rows(self._gathered, node.x.width)
            tokens, *chosen = (each.part(4 * first) for each in (self._tokens, self._owners, self._slots))
            with lowering.at_once():
                lowering.add(rowwise.pick(Output(count, node.x.width, x), lowering.floats[node.x], tokens))
                inner = self._multiply(slots.matrices, Input(x), (chosen[0], chosen[1]), count, 1)
                self._add(range(first, first + count), lowering.floats[node])
            if node.down in lowering.tapped:
                self._seen.append(fetch(lowering.gpu, inner.floats, count, node.inner_width))

    def _show(self, ids: NDArray[np.int32], by_place: NDArray[np.float32]) -> None:
        """To the taps of `down`, as if all pairs had been computed at once."""
        name, taps, inner = self._node.down, self._lowering.taps, by_place[self._place_of]
        self._seen = []
        if name in taps:
            taps[name](inner)
        for expert in np.unique(ids).tolist():
            if (name, expert) in taps:
                taps[name, expert](inner[ids == expert])


def _expert_sizes(layout: GpuLayout, node: graph.Experts, rows: int) -> list[int]:
    """Ids, weights and tables of all pairs; then a run's input, results, activation, projections and rows."""
    pairs, most = rows * node.router.used, layout.capacity.rows
    activated, results, *others = products.pair_widths(layout.offloaded[node], node)
    widths = node.x.width, results, activated, *others
    return [4 * pairs, 4 * pairs, 4 * _TABLES * pairs, *(4 * most * width for width in widths)]


def _experts_bytes(layout: GpuLayout, node: graph.Experts) -> int:
    return quantized_bytes("f32", layout.capacity.rows, max(node.x.width, node.inner_width))


_OFFLOADED: dict[type[Node], Operation] = {
    graph.Matmul: Operation(_matmul, workspace_bytes=products.matmul_bytes),
    graph.Experts: Operation(
        lambda lowering, node: _Experts(lowering, node).lower(), None, _expert_sizes, _experts_bytes
    ),
    ChosenExperts: Operation(_choices, borrowed=lambda layout, node, rows: [4 * rows * node.router.used] * 2),
}
