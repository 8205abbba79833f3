"""Deals GPU buffers to the nodes of one shape of step. Forecasts run it with an allocator that counts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Set

from quantkit import graph
from quantkit.graph import Node
from quantkit.kernels.cuda.quantized import Output, quantized_bytes
from quantkit.kernels.gpu.launch import Buffer, Rows
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.offloaded import operation_of
from quantkit.runtime.devices.gpu.products import GATES, from_column


class Storage:
    """It assumes the card that needs the most. A Lowering asks its own, in the three methods that follow."""

    def __init__(
        self,
        layout: GpuLayout,
        rows: int,
        kept_rows: int,
        tapped: Set[str],
        buffers: Buffers,
        allocate: Callable[[int], Buffer],
    ) -> None:
        self.layout, self.tapped = layout, tapped
        self.rows = {
            node: kept_rows if node in layout.kept else rows
            for segment in layout.segments
            for node in (*segment.inputs, *segment.nodes)
        }
        self.floats: dict[Node, Rows] = {}
        self.results: dict[Node, Output] = {}
        """Where a node writes: its floats, and quantized activations for the matmuls that read it."""
        self.borrowed: list[Buffer] = []
        """Those of the node that is being lowered."""
        self._kept_rows, self._buffers, self._allocate = kept_rows, buffers, allocate
        self._loans: defaultdict[Node, list[Buffer]] = defaultdict(list)
        self._holders: Counter[Buffer] = Counter()
        self.fused = {node for node in layout.nodes if self._is_fused(node)}
        """Norms and gates that the matmuls apply as they read."""

    def fuses(self, user: Node) -> bool:
        return False

    def _input_format(self, user: graph.Matmul) -> str | None:
        return "f32"

    def _writes_quantized(self, node: Node) -> bool:
        return operation_of(self.layout, node).writes_quantized is not None

    def deal(self) -> Iterator[tuple[int, Node]]:
        """(segment, node) for each node that has work or is a view, while it holds its buffers."""
        self._buffers.give_all_back()
        layout = self.layout
        for index, node, finished in layout.lifetimes(self._is_passed_on):
            if node in layout.segments[index].inputs:
                self._new_rows(node, node.width)
            elif node in self.fused or node in layout.head_norms or not self.rows[node]:
                pass
            elif self._is_passed_on(node):
                yield index, node
            else:
                self._deal_result(node)
                sizes = operation_of(layout, node).borrowed(layout, node, self._buffer_rows(node))
                self.borrowed = [self._take(size) for size in sizes]
                yield index, node
                self._buffers.give_back(*self.borrowed)
            for loan in (loan for source in finished for loan in self._loans.pop(source, ())):
                self._holders[loan] -= 1
                if not self._holders[loan]:
                    self._buffers.give_back(loan)

    def _is_untapped_product_of(self, x: Node, user: Node) -> bool:
        return (
            isinstance(user, graph.Matmul | graph.Experts)
            and user.x is x
            and user not in self.layout.offloaded
            and self.tapped.isdisjoint(user.weights)
            and user.inputs.count(x) == 1
        )

    def _is_fused(self, node: Node) -> bool:
        is_norm = isinstance(node, graph.RmsNorm) and node.heads == 1
        return (
            (is_norm or (isinstance(node, graph.Elementwise) and node.formula in GATES))
            and node not in self.layout.outputs
            and self.rows[node] > 0
            and all(self._is_untapped_product_of(node, u) and self.fuses(u) for u in self.layout.users[node])
        )

    def _is_passed_on(self, node: Node) -> bool:
        return (
            isinstance(node, graph.Columns | graph.Vector)
            or (isinstance(node, graph.LogitRows) and self.rows[node.x] == 1)
            or node in self.fused
            or node in self.layout.head_norms
        )

    def _buffer_rows(self, node: Node) -> int:
        return self.layout.buffer_rows(node, self._kept_rows)

    def _take(self, size: int) -> Buffer:
        return self._buffers.take(self._allocate, size)

    def _lend(self, node: Node, loan: Buffer) -> Buffer:
        self._loans[node].append(loan)
        self._holders[loan] += 1
        return loan

    def _new_rows(self, node: Node, width: int) -> Rows:
        self.floats[node] = Rows(self._lend(node, self._take(4 * self._buffer_rows(node) * width)), width)
        return self.floats[node]

    def _deal_result(self, node: Node) -> None:
        """Quantized as the next matmul wants it, and as floats if anything else reads it."""
        if members := self.layout.fused_projections.get(node):
            if node is members[0]:
                self._deal_columns(members)
            return
        users, form, quantized, needs_floats = self.layout.users[node], None, None, True
        if self._writes_quantized(node):
            forms = [
                self._input_format(u)
                if isinstance(u, graph.Matmul) and u in self.layout.stacks and u.x is node
                else None
                for u in users
            ]
            if form := next(filter(None, forms), None):
                quantized = self._lend(
                    node, self._take(quantized_bytes(form, self._buffer_rows(node), node.width))
                )
                needs_floats = (
                    set(forms) != {form}
                    or node in self.layout.outputs
                    or not all(self._is_untapped_product_of(node, user) for user in users)
                )
        floats = self._new_rows(node, node.width) if needs_floats else None
        self.results[node] = Output(self.rows[node], node.width, floats, form, quantized)

    def _deal_columns(self, members: list[graph.Matmul]) -> None:
        """Fused projections share one buffer, in which each has its own columns."""
        out, column = self._new_rows(members[0], sum(node.width for node in members)), members[0].width
        for node in members[1:]:
            self._lend(node, out.buffer)
            self.floats[node], column = from_column(out, column), column + node.width
