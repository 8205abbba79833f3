"""Lowers nodes to one table of CPU kernel calls."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.compiler.jit import Argument, Kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, round_up, zero_rows
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.kernels.cpu.pieces import columnwise, piece_count
from quantkit.kernels.cpu.shapes import Batches
from quantkit.runtime.devices.cpu import sparse
from quantkit.runtime.devices.cpu.attention import add_attention
from quantkit.runtime.devices.cpu.experts import add_experts
from quantkit.runtime.devices.cpu.hadamard import add_hadamard
from quantkit.runtime.devices.cpu.recurrent import add_recurrent
from quantkit.runtime.devices.cpu.step import StepArrays
from quantkit.runtime.devices.cpu.workspace import Quantized, Workspace
from quantkit.runtime.devices.device import Floats, Taps

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.device import CpuDevice

_Forms: TypeAlias = tuple[Floats, Quantized | None]
"""Rows as floats, and as int8 if a quantized matrix multiplies them."""


class Passage(NamedTuple):
    """A segment's stages, and the stages before which a tap is to be shown its rows."""

    start: int
    stop: int
    pauses: list[tuple[int, Callable[[], None]]]


class Lowering:
    def __init__(self, device: "CpuDevice", segments: Sequence[Segment], taps: Taps) -> None:
        self.stages = Program(device.threads)
        self.step = StepArrays(device.capacity)
        self.device, self.taps = device, taps
        self._space = Workspace(device.weights, segments, device.capacity, current_target().has_amx)
        self.floats, self.scratch = dict(self._space.floats), self._space.scratch
        self.counts = {
            node: self.step.kept_rows if node in segment.kept else self.step.all_rows
            for segment in segments
            for node in (*segment.inputs, *segment.nodes)
        }
        self._pauses: list[tuple[int, Callable[[], None]]] = []

    def rows_of(self, node: Node) -> Floats:
        return self.floats[node][: self.counts[node].rows[0], : node.width]

    def add(self, segment: Segment) -> Passage:
        start, self._pauses = len(self.stages), []
        for node in segment.inputs:
            self.finish(node)
        for node in segment.nodes:
            _LOWERINGS[type(node)](self, node)
        return Passage(start, len(self.stages), self._pauses)

    def forms(self, node: Node) -> _Forms:
        return self.floats[node], self._space.quantized.get(node)

    def add_rowwise(
        self, node: Node, kernel: Kernel, *inputs: Argument, jobs: int = 1, **constants: object
    ) -> None:
        call = rowwise.call(kernel, self.forms(node), node.width, *inputs, **constants)
        self.stages.add(call, jobs, self.counts[node].rows)

    def finish(self, node: Node) -> None:
        """Only row-wise kernels pad and quantize their result for the matmuls that read it."""
        if node in self._space.multiplied:
            self.add_rowwise(node, rowwise.copy, self.floats[node])

    def add_formula(self, node: graph.Rowwise) -> None:
        operands = [self.floats[each] if isinstance(each, Node) else each for each in node.operands]
        if node.formula.uses_heads:
            size = node.width // node.heads if node.heads > 1 else 0
            self.add_rowwise(node, rowwise.elementwise, *operands, formula=node.formula, size=size)
        else:
            self.add_rowwise(node, columnwise, *operands, jobs=piece_count(node.width), formula=node.formula)

    def add_product(self, name: str, out: Floats, forms: _Forms, batches: Batches, **options: Any) -> None:
        matrix = self.device.matrix(name)
        x = forms[1] if matrix.ggml_type.is_quantized else forms[0]
        assert x is not None
        self.stages.add(matrix.multiply(out, x, batches, **options), matrix.jobs, batches.count, matrix.data)

    def tap(self, key: str | tuple[str, int], rows: Callable[[], Floats]) -> None:
        def show() -> None:
            if len(seen := rows()) or isinstance(key, str):
                self.taps[key](seen)

        if key in self.taps:
            self._pauses.append((len(self.stages), show))


def _add_vector(lowering: Lowering, node: graph.Vector) -> None:
    row = lowering.device.vector(node.weight)
    lowering.floats[node] = np.broadcast_to(row, (lowering.device.capacity.rows, row.shape[1]))


def _add_columns(lowering: Lowering, node: graph.Columns) -> None:
    lowering.floats[node] = lowering.floats[node.x][:, node.first :]


def _add_join(lowering: Lowering, node: graph.Join) -> None:
    size, front, back = (each.width // node.heads for each in (node, node.front, node.back))
    parts = lowering.floats[node.front], front, lowering.floats[node.back][:, back - (size - front) :], back
    lowering.add_rowwise(node, rowwise.join, *parts, sizes=(front, size - front))


def _add_logit_rows(lowering: Lowering, node: graph.LogitRows) -> None:
    lowering.add_rowwise(node, rowwise.pick, lowering.floats[node.x], lowering.step.logit_rows)


def _add_embedding(lowering: Lowering, node: graph.Embedding) -> None:
    gather = lowering.device.matrix(node.weight).gather(lowering.floats[node], lowering.step.tokens)
    lowering.stages.add(gather, times=lowering.counts[node].rows)
    lowering.finish(node)


def _add_matmul(lowering: Lowering, node: graph.Matmul) -> None:
    floats, batches = lowering.floats, lowering.counts[node].batches()
    lowering.tap(node.weight, lambda: lowering.rows_of(node.x))
    options = {"addend": floats[node.addend] if node.addend else None, "scale": node.scale}
    lowering.add_product(node.weight, floats[node], lowering.forms(node.x), batches, **options)
    lowering.finish(node)


def _add_head_matmul(lowering: Lowering, node: graph.HeadMatmul) -> None:
    arrays, count = lowering.scratch[node], lowering.counts[node]
    forms, stride, size = lowering.forms(node.x), node.x.width // node.heads, node.width // node.heads
    lowering.tap(node.weight, lambda: lowering.rows_of(node.x))
    if arrays.x is not None:
        padded = round_up(node.columns, GROUP)
        parts, sizes = (forms[0], stride, zero_rows(arrays.x), 0), (node.columns, padded - node.columns)
        forms, stride = (arrays.x, arrays.quantized), padded
        call = rowwise.call(rowwise.join, forms, node.heads * padded, *parts, sizes=sizes)
        lowering.stages.add(call, times=count.rows)
    out = lowering.floats[node] if arrays.out is None else arrays.out
    lowering.add_product(node.weight, out, forms, count.batches(node.heads), head_stride=stride)
    if arrays.out is None:
        lowering.finish(node)
    else:
        lowering.add_rowwise(node, rowwise.join, out, round_up(size, GROUP), out, 0, sizes=(size, 0))


_LOWERINGS: dict[type[Node], Callable[[Lowering, Any], None]] = {
    graph.Embedding: _add_embedding,
    graph.Vector: _add_vector,
    graph.Columns: _add_columns,
    graph.LogitRows: _add_logit_rows,
    graph.Elementwise: Lowering.add_formula,
    graph.RmsNorm: Lowering.add_formula,
    graph.Join: _add_join,
    graph.Matmul: _add_matmul,
    graph.HeadMatmul: _add_head_matmul,
    graph.Hadamard: add_hadamard,
    graph.Experts: add_experts,
    graph.Attention: add_attention,
    graph.CausalConv: add_recurrent,
    graph.DeltaRule: add_recurrent,
    graph.Mamba2: add_recurrent,
    **sparse.LOWERINGS,
}
