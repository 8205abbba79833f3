"""Lowers nodes to a program of CPU kernels, which a step then replays natively."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import attention, rowwise
from quantkit.kernels.cpu.activations import record_rows
from quantkit.kernels.cpu.jit import Argument, Kernel
from quantkit.kernels.cpu.memory import float_rows
from quantkit.kernels.cpu.program import Program
from quantkit.runtime import graph
from quantkit.runtime.buffers import Buffers
from quantkit.runtime.cpu_step import StepArrays
from quantkit.runtime.device import Floats, Taps
from quantkit.runtime.graph import Node
from quantkit.runtime.step import MAX_ROWS, PAGE, Step

if TYPE_CHECKING:
    from quantkit.runtime.cpu_device import CpuDevice

# Python sees Ctrl-C only between native calls, so a step of many rows is replayed a few stages at a time.
_ROWS_IN_ONE_CALL = 16
_STAGES_PER_SLICE = 16


class CpuSegment:
    def __init__(self, device: "CpuDevice", nodes: list[Node], taps: Taps) -> None:
        self._device = device
        self._program = Program(device.threads)
        self._step = StepArrays(device.page_count)
        self._buffers = Buffers()
        self._floats: dict[Node, Floats] = {}
        self._records: dict[Node, NDArray[np.int32]] = {}
        kept = graph.logit_nodes(nodes)
        self._counts = {node: self._step.kept_rows if node in kept else self._step.all_rows for node in nodes}
        self._taps: list[tuple[int, Callable[[Floats], None], Node]] = []
        self._first, self._last = nodes[0], nodes[-1]
        products = [node for node in nodes if isinstance(node, graph.Matmul)]
        self._multiplied = {node.x for node in products}
        self._quantized = {node.x for node in products if device.matrix(node.weight).ggml_type.is_quantized}
        uses = Counter(source for node in nodes for source in node.inputs)
        for node in nodes:
            if isinstance(node, graph.Matmul) and node.weight in taps:
                self._taps.append((len(self._program), taps[node.weight], node.x))
            self._lower(node)
            uses.subtract(node.inputs)
            for source in node.inputs:
                if not uses[source]:
                    self._buffers.give_back(self._floats[source], self._records.get(source))

    def run(self, step: Step, hidden: Floats | None) -> Floats:
        self._step.fill(step)
        if hidden is not None:
            self._rows_of(self._first)[:] = hidden
        stride = len(self._program) + 1 if len(step.tokens) <= _ROWS_IN_ONE_CALL else _STAGES_PER_SLICE
        start = 0
        for stop, tap, node in self._taps:
            self._replay(start, stop, stride)
            tap(self._rows_of(node))
            start = stop
        self._replay(start, len(self._program), stride)
        return self._rows_of(self._last).copy()

    def _replay(self, start: int, stop: int, stride: int) -> None:
        for first in range(start, stop, stride):
            self._program.run(first, min(first + stride, stop))

    def _rows_of(self, node: Node) -> Floats:
        return self._floats[node][: self._counts[node].rows[0], : node.width]

    def _lower(self, node: Node) -> None:
        floats, step, count = self._floats, self._step, self._counts[node]
        if isinstance(node, graph.Vector):
            row = self._device.vector(node.weight)
            floats[node] = np.broadcast_to(row, (MAX_ROWS, row.shape[1]))
            return
        out = floats[node] = self._buffers.take(float_rows, MAX_ROWS, node.width)
        match node:
            case graph.Add():
                self._add_rowwise(node, rowwise.add, floats[node.left], floats[node.right])
            case graph.RmsNorm():
                self._add_rowwise(node, rowwise.rms_norm, floats[node.x], floats[node.gain][0], node.epsilon)
            case graph.SwiGLU():
                self._add_rowwise(node, rowwise.swiglu, floats[node.gate], floats[node.up])
            case graph.LogitRows():
                self._add_rowwise(node, rowwise.pick, floats[node.x], step.logit_rows)
            case graph.Attention():
                self._add_attention(node)
            case graph.Embedding():
                self._program.add(self._device.matrix(node.weight).gather(out, step.tokens), times=count.rows)
            case graph.Matmul():
                matrix = self._device.matrix(node.weight)
                x = self._records[node.x] if matrix.ggml_type.is_quantized else floats[node.x]
                addend = None if node.addend is None else floats[node.addend]
                self._program.add(matrix.multiply(out, addend, x, count.rows), matrix.jobs, count.blocks)
        if node in self._multiplied and isinstance(node, graph.Hidden | graph.Embedding | graph.Matmul):
            self._add_rowwise(node, rowwise.copy, out)  # only row-wise kernels pad and quantize their result

    def _add_rowwise(self, node: Node, kernel: Kernel, *inputs: Argument, **constants: object) -> None:
        out = self._floats[node]
        if quantize := node in self._quantized:
            self._records[node] = self._buffers.take(record_rows, MAX_ROWS, node.width)
        call = kernel(out, self._records.get(node, out), node.width, *inputs, quantize=quantize, **constants)
        self._program.add(call, times=self._counts[node].rows)

    def _add_attention(self, node: graph.Attention) -> None:
        step, kv_heads = self._step, node.kv_heads
        heads = attention.Heads(node.group, node.key_size, node.value_size, PAGE)
        queries = self._buffers.take(float_rows, kv_heads, MAX_ROWS * heads.group * heads.key_size)
        partial = self._buffers.take(
            float_rows, attention.SHARES * kv_heads, MAX_ROWS * heads.group * heads.partial_stride
        )
        stored, rows = (queries, *self._device.cache(node)), step.all_rows.rows
        inputs = (
            self._floats[node.q],
            self._floats[node.k],
            self._floats[node.v],
            step.turns(node.rope, node.key_size),
        )
        store = attention.store(*stored, *inputs, step.cells, rows, kv_heads, node.scale, heads=heads)
        self._program.add(store, kv_heads, rows)
        layout = (step.positions, step.blocks, step.pages, step.attention_jobs)
        attend = attention.attend(partial, *stored, *layout, kv_heads, heads=heads)
        self._program.add(attend, kv_heads, step.attention_jobs)
        self._add_rowwise(node, attention.merge, partial, step.positions, kv_heads, heads=heads)
        self._buffers.give_back(queries, partial)
