"""Lowers nodes to GPU launches, for one shape of step."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from quantkit.kernels.cuda import attention, rowwise
from quantkit.kernels.cuda.gpu import Workspace
from quantkit.kernels.cuda.launch import Buffer, Launch, Rows
from quantkit.kernels.cuda.matrix import FEW_TOKENS, Input
from quantkit.runtime import graph
from quantkit.runtime.buffers import Buffers
from quantkit.runtime.device import Floats, Taps
from quantkit.runtime.gpu_step import StepParts, StepShape
from quantkit.runtime.graph import Node
from quantkit.runtime.step import MAX_ROWS

if TYPE_CHECKING:
    from quantkit.runtime.gpu_device import GpuDevice

Stack: TypeAlias = tuple[str, ...]
"""The names of matrices that lie one under another, as one."""


class Lowering:
    """All lowerings of a segment share its buffers, since only one runs at a time."""

    def __init__(
        self,
        device: "GpuDevice",
        nodes: list[Node],
        stacks: dict[Node, Stack],
        taps: Taps,
        shape: StepShape,
        step: StepParts,
        buffers: Buffers,
        workspace: Workspace,
    ) -> None:
        self.launches: list[Launch] = []
        self.taps: list[tuple[int, Callable[[Floats], None], Node]] = []
        self.floats: dict[Node, Rows] = {}
        self.rows: dict[Node, int] = {}
        self._device, self._stacks, self._step, self._buffers, self._workspace = (
            device,
            stacks,
            step,
            buffers,
            workspace,
        )
        self._prepared: dict[Node, dict[str, Buffer]] = {}
        self._first_product = {n.x: n for n in reversed(nodes) if isinstance(n, graph.Matmul)}
        self._stacked: dict[tuple[Node, Stack], tuple[Rows, int]] = {}
        self._loans: dict[Node, Buffer] = {}
        buffers.give_all_back()
        uses = Counter(source for node in nodes for source in node.inputs)
        kept = graph.logit_nodes(nodes)
        for node in nodes:
            self.rows[node] = shape.kept if node in kept else shape.rows
            # Room for many rows of logits is large, and taken only if they are asked for.
            self._capacity = FEW_TOKENS if node in kept and shape.kept <= FEW_TOKENS else MAX_ROWS
            if isinstance(node, graph.Matmul) and node.weight in taps:
                self.taps.append((len(self.launches), taps[node.weight], node.x))
            if self.rows[node]:
                self._lower(node)
            uses.subtract(node.inputs)
            self._give_back([source for source in node.inputs if not uses[source]])

    def _give_back(self, finished: list[Node]) -> None:
        for node in finished:
            self._buffers.give_back(*self._prepared.get(node, {}).values())
            loan = self._loans.pop(node, None)
            stack_is_open = any(rows.buffer is loan for rows, _ in self._stacked.values())
            if loan not in self._loans.values() and not stack_is_open:
                self._buffers.give_back(loan)

    def _new_rows(self, node: Node, width: int) -> Rows:
        self._loans[node] = self._buffers.take(self._device.gpu.allocate, 4 * self._capacity * width)
        self.floats[node] = Rows(self._loans[node], width)
        return self.floats[node]

    def _output(self, node: Node) -> rowwise.Output:
        """With records in the form that the next matmul wants."""
        device, form, records = self._device, None, None
        if product := self._first_product.get(node):
            form = device.kernels.input_format(
                device.gpu, device.matrices[self._stacks[product]].shape, self.rows[node]
            )
        if form:
            records = self._buffers.take(
                device.gpu.allocate, rowwise.record_bytes(form, self._capacity, node.width)
            )
            self._prepared[node] = {form: records}
        return rowwise.Output(self.rows[node], node.width, self._new_rows(node, node.width), form, records)

    def _lower(self, node: Node) -> None:
        device, floats, step, add = self._device, self.floats, self._step, self.launches.append
        match node:
            case graph.Hidden():
                self._new_rows(node, node.width)
            case graph.Vector():
                floats[node] = Rows(device.vectors[node.weight], 0)
            case graph.Embedding():
                matrix, out = device.matrices[self._stacks[node]], self._new_rows(node, node.width)
                self.launches += device.kernels.gather(device.gpu, matrix, step.tokens, self.rows[node], out)
            case graph.Matmul():
                self._lower_matmul(node)
            case graph.Add():
                add(rowwise.add(self._output(node), floats[node.left], floats[node.right]))
            case graph.RmsNorm():
                add(
                    rowwise.rms_norm(
                        self._output(node), floats[node.x], floats[node.gain].buffer, node.epsilon
                    )
                )
            case graph.SwiGLU():
                add(rowwise.gated(self._output(node), floats[node.gate], floats[node.up]))
            case graph.LogitRows():
                add(rowwise.pick(self._output(node), floats[node.x], step.logit_rows))
            case graph.Attention():
                inputs, turns = (
                    (floats[node.q], floats[node.k], floats[node.v]),
                    step.turns[node.rope, node.key_size],
                )
                layer = (device.caches[node.layer], device.heads(node), step.places, turns, node.scale)
                self.launches += attention.attend(
                    device.gpu, self._output(node), inputs, *layer, self._workspace
                )

    def _lower_matmul(self, node: graph.Matmul) -> None:
        """The first node of a stack computes all of it. Each then takes its own columns."""
        device, stack = self._device, self._stacks[node]
        matrix = device.matrices[stack]
        if (node.x, stack) not in self._stacked:
            out, x = (
                self._new_rows(node, matrix.shape.rows),
                Input(self.floats[node.x], self._prepared.get(node.x, {})),
            )
            addend = None if node.addend is None else self.floats[node.addend]
            self.launches += device.kernels.matmul(
                device.gpu, matrix, x, self.rows[node], out, addend, self._workspace
            )
            self._stacked[node.x, stack] = out, 0
        whole, column = self._stacked.pop((node.x, stack))
        self._loans[node], self.floats[node] = whole.buffer, Rows(whole.buffer.part(4 * column), whole.stride)
        if column + node.width < matrix.shape.rows:
            self._stacked[node.x, stack] = whole, column + node.width
