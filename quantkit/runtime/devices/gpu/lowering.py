"""Lowers nodes to GPU launches, for one shape of step."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.graph import Node
from quantkit.kernels.cuda import attention, routing, rowwise
from quantkit.kernels.cuda.records import Output, record_bytes
from quantkit.kernels.gpu.gpu import Graph, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows
from quantkit.kernels.gpu.matrix import Gate, Input, Matrix, Norm
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Taps
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.memory import expert_sizes
from quantkit.runtime.devices.gpu.step import StepParts, StepShape
from quantkit.runtime.devices.gpu.taps import Tap

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.device import GpuDevice


@dataclass
class Part:
    """What one segment runs."""

    launches: list[Launch] = field(default_factory=list)
    taps: list[tuple[int, Tap]] = field(default_factory=list)
    """Each comes after that many launches."""
    graph: Graph | None = None


class Lowering:
    """All lowerings of a program share its buffers, since only one runs at a time."""

    def __init__(
        self,
        device: "GpuDevice",
        layout: GpuLayout,
        taps: Taps,
        shape: StepShape,
        step: StepParts,
        buffers: Buffers,
        workspace: Workspace,
    ) -> None:
        self.shape, self.parts = shape, [Part() for _ in layout.segments]
        self.floats: dict[Node, Rows] = {}
        self.rows = {
            node: shape.kept if node in layout.kept else shape.rows
            for segment in layout.segments
            for node in (*segment.inputs, *segment.nodes)
        }
        self._device, self._gpu, self._kernels = device, device.gpu, device.kernels
        self._layout, self._taps, self._step = layout, taps, step
        self._buffers, self._workspace = buffers, workspace
        self._tapped = {key if isinstance(key, str) else key[0] for key in taps}
        self._prepared: dict[Node, dict[str, Buffer]] = {}
        self._loans: defaultdict[Node, list[Buffer]] = defaultdict(list)
        self._holders: Counter[Buffer] = Counter()
        self._fused = {node for node in layout.nodes if self._is_fused(node)}

    def make(self) -> Iterator[Launch]:
        """Fills in the parts, and gives each launch as soon as it is made. It must be run to its end."""
        self._buffers.give_all_back()
        for index, node, finished in self._layout.lifetimes(self._is_passed_on):
            self._part = self.parts[index]
            made = len(self._part.launches)
            if node in self._layout.segments[index].inputs:
                self._new_rows(node, node.width)
            elif self.rows[node] or isinstance(node, graph.Vector):
                self._lower(node)
            for loan in (loan for source in finished for loan in self._loans.pop(source, ())):
                self._holders[loan] -= 1
                if not self._holders[loan]:
                    self._buffers.give_back(loan)
            yield from self._part.launches[made:]

    def _matrices(self, node: Node) -> list[Matrix]:
        return [self._device.matrices[stack] for stack in self._layout.stacks[node]]

    def _is_untapped_product_of(self, x: Node, user: Node) -> bool:
        return (
            isinstance(user, graph.Matmul | graph.Experts)
            and [source is x for source in user.inputs].count(True) == 1
            and user.x is x
            and self._tapped.isdisjoint(user.weights)
        )

    def _fuses(self, user: Node) -> bool:
        if isinstance(user, graph.Experts):
            matrices, count = self._matrices(user)[:-1], self.rows[user] * user.router.used
        else:
            matrices, count = self._matrices(user), self.rows[user]
        return all(self._kernels.fuses(self._gpu, matrix.shape, count) for matrix in matrices)

    def _is_fused(self, node: Node) -> bool:
        """Whether the matmuls that read it can do its work."""
        return (
            isinstance(node, graph.RmsNorm | graph.Gated)
            and node not in self._layout.outputs
            and self.rows[node] > 0
            and all(
                self._is_untapped_product_of(node, u) and self._fuses(u) for u in self._layout.users[node]
            )
        )

    def _is_passed_on(self, node: Node) -> bool:
        return (
            isinstance(node, graph.Columns | graph.Vector)
            or (isinstance(node, graph.LogitRows) and self.shape.rows == 1)
            or node in self._fused
            or node in self._layout.head_norms
        )

    def _lend(self, node: Node, loan: Buffer) -> Buffer:
        self._loans[node].append(loan)
        self._holders[loan] += 1
        return loan

    def _take(self, size: int) -> Buffer:
        return self._buffers.take(self._gpu.allocate, size)

    def _new_rows(self, node: Node, width: int) -> Rows:
        loan = self._take(4 * self._layout.buffer_rows(node, self.shape.kept) * width)
        self.floats[node] = Rows(self._lend(node, loan), width)
        return self.floats[node]

    def _output(self, node: Node) -> Output:
        """With records in the form that the next matmul wants, and floats if anything else reads it."""
        rows, users = self.rows[node], self._layout.users[node]
        forms = [
            self._kernels.input_format(self._gpu, self._matrices(user)[0].shape, rows)
            if isinstance(user, graph.Matmul) and user.x is node and not self._fuses(user)
            else None
            for user in users
        ]
        form, records = next(filter(None, forms), None), None
        if form:
            size = record_bytes(form, self._layout.buffer_rows(node, self.shape.kept), node.width)
            records = self._lend(node, self._take(size))
            self._prepared[node] = {form: records}
        records_will_do = (
            form
            and set(forms) == {form}
            and node not in self._layout.outputs
            and all(self._is_untapped_product_of(node, user) for user in users)
        )
        return Output(
            rows, node.width, None if records_will_do else self._new_rows(node, node.width), form, records
        )

    def _input(self, node: Node) -> Input:
        if node in self._fused and isinstance(node, graph.RmsNorm):
            return Input(self.floats[node.x], norm=self._norm(node))
        if node in self._fused and isinstance(node, graph.Gated):
            return Input(self.floats[node.up], gate=Gate(self.floats[node.gate], node.gelu))
        return Input(self.floats.get(node), self._prepared.get(node, {}))

    def _norm(self, node: graph.RmsNorm) -> Norm:
        return Norm(self.floats[node.gain].buffer, node.epsilon)

    def _tap(
        self,
        name: str,
        x: Input,
        rows: int,
        width: int,
        experts: Buffer | None = None,
        pairs_per_row: int = 1,
    ) -> None:
        if name in self._tapped:
            assert x.floats
            by_expert = tuple(
                (key[1], show)
                for key, show in self._taps.items()
                if isinstance(key, tuple) and key[0] == name
            )
            tap = Tap(
                self._gpu, self._taps.get(name), x.floats, rows, width, by_expert, experts, pairs_per_row
            )
            self._part.taps.append((len(self._part.launches), tap))

    def _lower(self, node: Node) -> None:
        floats, add = self.floats, self._part.launches.append
        if node in self._fused or node in self._layout.head_norms:
            return
        match node:
            case graph.Vector():
                floats[node] = Rows(self._device.vectors[node.weight,], 0)
            case graph.Columns():
                floats[node] = _from_column(floats[node.x], node.first)
            case graph.LogitRows() if self.shape.rows == 1:
                floats[node] = floats[node.x]
            case graph.LogitRows():
                add(rowwise.pick(self._output(node), floats[node.x], self._step.logit_rows))
            case graph.Embedding():
                (matrix,), out = self._matrices(node), self._new_rows(node, node.width)
                self._part.launches += self._kernels.gather(
                    self._gpu, matrix, self._step.tokens, self.rows[node], out
                )
            case graph.Add():
                add(rowwise.add(self._output(node), floats[node.left], floats[node.right]))
            case graph.Scale():
                add(rowwise.add(self._output(node), floats[node.x], None, node.factor, node.cap))
            case graph.RmsNorm():
                assert node.heads == 1
                add(
                    rowwise.rms_norm(
                        self._output(node), floats[node.x], floats[node.gain].buffer, node.epsilon
                    )
                )
            case graph.Gated():
                add(rowwise.gated(self._output(node), floats[node.gate], floats[node.up], gelu=node.gelu))
            case graph.Join():
                front, back = (floats[node.front], node.front.width), (floats[node.back], node.back.width)
                add(rowwise.join(self._output(node), node.heads, *front, *back))
            case graph.Matmul():
                self._lower_matmul(node)
            case graph.HeadMatmul():
                self._lower_head_matmul(node)
            case graph.Experts():
                self._lower_experts(node)
            case graph.Attention():
                self._lower_attention(node)
            case _:
                raise AssertionError(type(node))

    def _lower_matmul(self, node: graph.Matmul) -> None:
        """The first node of a family computes all of it, and each takes its own columns."""
        family, x, rows = self._layout.fused_projections[node], self._input(node.x), self.rows[node]
        self._tap(node.weight, x, rows, node.x.width)
        if node is not family[0]:
            return
        (matrix,) = self._matrices(node)
        out, column = self._new_rows(node, matrix.shape.rows), node.width
        for member in family[1:]:
            self._lend(member, out.buffer)
            self.floats[member], column = _from_column(out, column), column + member.width
        if biases := self._layout.biases(family):
            addend: Rows | None = Rows(self._device.vectors[biases], 0)
        else:
            addend = None if node.addend is None else self.floats[node.addend]
        after = []
        if node.scale != 1 and self._fuses(node):
            x = replace(x, scale=node.scale)
        elif node.scale != 1:
            after, addend = [rowwise.add(Output(rows, matrix.shape.rows, out), out, addend, node.scale)], None
        self._part.launches += self._kernels.matmul(self._gpu, matrix, x, rows, out, addend, self._workspace)
        self._part.launches += after

    def _multiply_pairs(
        self, matrix: Matrix, x: Input, experts: Buffer, pairs: int, pairs_per_input: int, out: Buffer
    ) -> Rows:
        rows = Rows(out, matrix.shape.rows)
        self._part.launches += self._kernels.expert_matmul(
            self._gpu, matrix, x, experts, pairs, pairs_per_input, rows, self._workspace
        )
        return rows

    def _lower_head_matmul(self, node: graph.HeadMatmul) -> None:
        """Each head is an expert, and each head of each row a pair."""
        assert self.floats[node.x].stride == node.x.width
        x, pairs = (
            Input(Rows(self.floats[node.x].buffer, node.x.width // node.heads)),
            self.rows[node] * node.heads,
        )
        (matrix,), numbers = self._matrices(node), self._device.head_numbers[node.heads]
        self._tap(node.weight, self._input(node.x), self.rows[node], node.x.width)
        self._multiply_pairs(matrix, x, numbers, pairs, 1, self._new_rows(node, node.width).buffer)

    def _lower_experts(self, node: graph.Experts) -> None:
        rows, used, x, add = (
            self.rows[node],
            node.router.used,
            self._input(node.x),
            self._part.launches.append,
        )
        sizes = expert_sizes(self._layout, node, self._layout.buffer_rows(node, self.shape.kept))
        ids, weights, gated, *results = borrowed = [self._take(size) for size in sizes]
        pairs, (*firsts, down) = rows * used, self._matrices(node)
        bias = None if node.bias is None else self.floats[node.bias].buffer
        add(
            routing.route(
                routing.Router(**vars(node.router)), ids, weights, self.floats[node.logits], bias, rows
            )
        )
        for name in (node.gate, node.up):
            self._tap(name, x, rows, node.x.width, ids, used)
        x = replace(x, prepared={})  # those are in the format of a dense matmul
        gate, *rest = (
            self._multiply_pairs(m, x, ids, pairs, used, out) for m, out in zip(firsts, results, strict=False)
        )
        up = rest[0] if rest else _from_column(gate, node.inner_width)
        if node.down not in self._tapped and self._kernels.fuses(self._gpu, down.shape, pairs):
            inner = Input(up, gate=Gate(gate))
        else:
            inner = Input(Rows(gated, node.inner_width))
            add(rowwise.gated(Output(pairs, node.inner_width, inner.floats), gate, up))
            self._tap(node.down, inner, pairs, node.inner_width, ids)
        each = self._multiply_pairs(down, inner, ids, pairs, 1, results[-1])
        addend = None if node.addend is None else self.floats[node.addend]
        add(routing.combine(self._output(node), each, weights, used, addend))
        self._buffers.give_back(*borrowed)

    def _head_input(self, node: Node) -> tuple[Rows, Norm | None]:
        if isinstance(node, graph.RmsNorm) and node in self._layout.head_norms:
            return self.floats[node.x], self._norm(node)
        return self.floats[node], None

    def _lower_attention(self, node: graph.Attention) -> None:
        device, heads, places = self._device, self._layout.heads[node], self._step.places
        (q, q_norm), (k, k_norm) = self._head_input(node.q), self._head_input(node.k)
        rope = (device.speeds[node.rope], node.rope.magnitude)
        layer = attention.Layer(heads, device.caches[node.layer], *rope, node.scale, q_norm, k_norm)
        if attention.writes_records(self._gpu, heads, places):
            out = self._output(node)
        else:
            out = Output(self.rows[node], node.width, self._new_rows(node, node.width))
        inputs = (q, k, None if node.v is None else self.floats[node.v])
        self._part.launches += attention.attend(self._gpu, out, inputs, layer, places, self._workspace)


def _from_column(rows: Rows, column: int) -> Rows:
    return Rows(rows.buffer.part(4 * column), rows.stride)
