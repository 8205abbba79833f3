"""Lowers nodes to one table of CPU kernel calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.recording import Segment
from quantkit.kernels.cpu import attention, experts, kv_cache, rowwise
from quantkit.kernels.cpu.compiler.jit import Argument, Call, Kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, round_up, zero_rows
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.kernels.cpu.shapes import Batches
from quantkit.runtime.devices.cpu.step import StepArrays
from quantkit.runtime.devices.cpu.workspace import Records, Workspace, heads_of
from quantkit.runtime.devices.device import Floats, Taps

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.device import CpuDevice

_Forms: TypeAlias = tuple[Floats, Records | None]
"""Rows as floats, and as int8 if a quantized matrix multiplies them."""

_NO_WINDOW = 1 << 40


class Passage(NamedTuple):
    """A segment's stages, and the stages before which a tap is to be shown its rows."""

    start: int
    stop: int
    pauses: list[tuple[int, Callable[[], None]]]


class Lowering:
    def __init__(self, device: "CpuDevice", segments: Sequence[Segment], taps: Taps) -> None:
        self.stages = Program(device.threads)
        self.step = StepArrays(device.capacity)
        self._device, self._taps = device, taps
        self._space = Workspace(device.weights, segments, device.capacity)
        self._floats = dict(self._space.floats)
        self._counts = {
            node: self.step.kept_rows if node in segment.kept else self.step.all_rows
            for segment in segments
            for node in (*segment.inputs, *segment.nodes)
        }
        self._pauses: list[tuple[int, Callable[[], None]]] = []

    def rows_of(self, node: Node) -> Floats:
        return self._floats[node][: self._counts[node].rows[0], : node.width]

    def add(self, segment: Segment) -> Passage:
        start, self._pauses = len(self.stages), []
        for node in segment.inputs:
            self._finish(node)
        for node in segment.nodes:
            self._lower(node)
        return Passage(start, len(self.stages), self._pauses)

    def _lower(self, node: Node) -> None:
        floats, count = self._floats, self._counts[node]
        match node:
            case graph.Columns():
                pass
            case graph.Vector():
                row = self._device.vector(node.weight)
                floats[node] = np.broadcast_to(row, (self._device.capacity.rows, row.shape[1]))
            case graph.Add():
                self._add_rowwise(node, rowwise.add, floats[node.left], floats[node.right])
            case graph.Scale():
                factors = float(node.factor), float(node.cap)
                self._add_rowwise(node, rowwise.scale, floats[node.x], *factors, capped=bool(node.cap))
            case graph.RmsNorm():
                inputs = floats[node.x], floats[node.gain][0], float(node.epsilon)
                if node.heads == 1:
                    self._add_rowwise(node, rowwise.rms_norm, *inputs)
                else:
                    self._add_rowwise(node, rowwise.head_norm, *inputs, size=node.gain.width)
            case graph.Gated():
                self._add_rowwise(node, rowwise.gated, floats[node.gate], floats[node.up], gelu=node.gelu)
            case graph.Join():
                size, front, back = (each.width // node.heads for each in (node, node.front, node.back))
                parts = floats[node.front], front, floats[node.back][:, back - (size - front) :], back
                self._add_rowwise(node, rowwise.join, *parts, sizes=(front, size - front))
            case graph.LogitRows():
                self._add_rowwise(node, rowwise.pick, floats[node.x], self.step.logit_rows)
            case graph.Embedding():
                gather = self._device.matrix(node.weight).gather(floats[node], self.step.tokens)
                self.stages.add(gather, times=count.rows)
                self._finish(node)
            case graph.Matmul():
                self._tap(node.weight, lambda: self.rows_of(node.x))
                options = {"addend": floats[node.addend] if node.addend else None, "scale": node.scale}
                self._add_product(node.weight, floats[node], self._forms(node.x), count.batches(), **options)
                self._finish(node)
            case graph.HeadMatmul():
                self._add_head_products(node)
            case graph.Experts():
                self._add_experts(node)
            case graph.Attention():
                self._add_attention(node)
            case _:
                raise AssertionError(node)

    def _forms(self, node: Node) -> _Forms:
        return self._floats[node], self._space.records.get(node)

    def _add_rowwise(self, node: Node, kernel: Kernel, *inputs: Argument, **constants: object) -> None:
        call = _rowwise(kernel, self._forms(node), node.width, *inputs, **constants)
        self.stages.add(call, times=self._counts[node].rows)

    def _finish(self, node: Node) -> None:
        """Only row-wise kernels pad and quantize their result for the matmuls that read it."""
        if node in self._space.multiplied:
            self._add_rowwise(node, rowwise.copy, self._floats[node])

    def _add_product(self, name: str, out: Floats, forms: _Forms, batches: Batches, **options: Any) -> None:
        matrix = self._device.matrix(name)
        x = forms[1] if matrix.ggml_type.is_quantized else forms[0]
        assert x is not None
        self.stages.add(matrix.multiply(out, x, batches, **options), matrix.jobs, batches.count)

    def _tap(self, key: str | tuple[str, int], rows: Callable[[], Floats]) -> None:
        def show() -> None:
            if len(seen := rows()) or isinstance(key, str):
                self._taps[key](seen)

        if key in self._taps:
            self._pauses.append((len(self.stages), show))

    def _add_head_products(self, node: graph.HeadMatmul) -> None:
        arrays, count = self._space.heads[node], self._counts[node]
        forms, stride, size = self._forms(node.x), node.x.width // node.heads, node.width // node.heads
        self._tap(node.weight, lambda: self.rows_of(node.x))
        if arrays.x is not None:
            padded = round_up(node.columns, GROUP)
            parts, sizes = (forms[0], stride, zero_rows(arrays.x), 0), (node.columns, padded - node.columns)
            forms, stride = (arrays.x, arrays.records), padded
            call = _rowwise(rowwise.join, forms, node.heads * padded, *parts, sizes=sizes)
            self.stages.add(call, times=count.rows)
        out = self._floats[node] if arrays.out is None else arrays.out
        self._add_product(node.weight, out, forms, count.batches(node.heads), head_stride=stride)
        if arrays.out is None:
            self._finish(node)
        else:
            self._add_rowwise(node, rowwise.join, out, round_up(size, GROUP), out, 0, sizes=(size, 0))

    def _add_experts(self, node: graph.Experts) -> None:
        arrays, count, router = self._space.experts[node], self._counts[node], node.router
        from_tokens = self._add_routing(node)
        from_pairs = replace(from_tokens, sources=np.arange(len(arrays.gate), dtype=np.int64))
        stacks = [self._device.matrix(name) for name in (node.gate, node.up, node.down)]
        if not all(stack.tiled for stack in stacks) and (madvise := experts.advice_address()):
            call = experts.read_ahead(arrays.batches, *(stack.data for stack in stacks), madvise)
            self.stages.add(call, experts.READERS, from_tokens.count)
        for name, out in ((node.gate, arrays.gate), (node.up, arrays.up)):
            self._tap(name, lambda: self.rows_of(node.x))
            self._tap_experts(name, router.experts, self._floats[node.x][:, : node.x.width], from_tokens)
            self._add_product(name, out, self._forms(node.x), from_tokens)
        inner = arrays.gate, arrays.records
        call = _rowwise(rowwise.gated, inner, node.inner_width, arrays.gate, arrays.up, gelu=False)
        self.stages.add(call, router.used, count.rows)
        self._tap(node.down, lambda: arrays.gate[arrays.choices[: count.rows[0]].ravel(), : node.inner_width])
        self._tap_experts(node.down, router.experts, arrays.gate[:, : node.inner_width], from_pairs)
        self._add_product(node.down, arrays.down, inner, from_pairs)
        addend = self._floats[node.addend] if node.addend else zero_rows(self._floats[node])
        results = arrays.down, arrays.choices, arrays.weights
        self._add_rowwise(node, experts.combine, addend, *results, router.used)

    def _add_routing(self, node: graph.Experts) -> Batches:
        arrays, count, router = self._space.experts[node], self._counts[node], node.router
        routing = experts.Routing(
            router.experts, router.used, router.sigmoid, router.groups, router.groups_used, router.normalise
        )
        own_count = np.zeros(1, np.int64)  # a replay may write a count only once
        batches = Batches(arrays.batches, own_count, arrays.sources[0])
        logits = self._floats[node.logits]
        bias = self._floats[node.bias] if node.bias else zero_rows(arrays.work)
        choosing = arrays.weights, arrays.work, logits, bias[0], float(router.scale)
        grouping = arrays.choices, batches.table, batches.count, batches.sources, arrays.starts[0], count.rows
        self.stages.add(experts.route(*choosing, *grouping, routing=routing), times=count.rows)
        self.stages.add(experts.group(*grouping, routing=routing), times=count.not_one)
        return batches

    def _tap_experts(self, name: str, count: int, x: Floats, batches: Batches) -> None:
        if self._taps:
            for expert in range(count):
                self._tap((name, expert), partial(_rows_for, expert, x, batches))

    def _add_attention(self, node: graph.Attention) -> None:
        step, kv_heads, heads = self.step, node.kv_heads, heads_of(node, self._device.capacity)
        queries, partial_sums = self._space.attention[node]
        stored, rows, counts = (queries, *self._device.cache(node)), step.all_rows.rows, step.attention_counts
        inputs = [self._floats[each] for each in (node.q, node.k, node.v or node.k)]
        places = step.turns(node.rope, node.key_size), step.cells, rows, kv_heads, float(node.scale)
        store = kv_cache.store(*stored, *inputs, *places, heads=heads, distance=node.rope.distance)
        self.stages.add(store, kv_heads * heads.parts, rows)
        layout = step.positions, step.blocks, step.pages, counts, kv_heads
        window = min(node.window or _NO_WINDOW, _NO_WINDOW)
        attend = attention.attend(partial_sums, *stored, *layout, window, heads=heads)
        self.stages.add(attend, kv_heads * heads.parts, counts)
        merging = partial_sums, counts, kv_heads, heads.pieces(kv_heads)
        merge = _rowwise(attention.merge, self._forms(node), node.width, *merging, heads=heads)
        self.stages.add(merge, heads.pieces(kv_heads), rows)


def _rowwise(kernel: Kernel, result: _Forms, width: int, *inputs: Argument, **constants: object) -> Call:
    out, records = result
    quantize = records is not None
    return kernel(out, out if records is None else records, width, *inputs, quantize=quantize, **constants)


def _rows_for(matrix: int, x: Floats, batches: Batches) -> Floats:
    table = batches.table[: batches.count[0]]
    own = table[table[:, 0] == matrix].tolist()
    return x[np.concatenate([batches.sources[first : first + n] for _, first, n in own])] if own else x[:0]
