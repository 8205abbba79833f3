"""Lowers nodes to GPU launches, for one shape of step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.graph import Node
from quantkit.kernels.gpu.gpu import Graph, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch
from quantkit.kernels.gpu.matrix import Gate, Input, Matrix, Norm
from quantkit.reference.formulas import GELU_GATED
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Taps
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.offloaded import operation_of
from quantkit.runtime.devices.gpu.shapes import StepShape
from quantkit.runtime.devices.gpu.step import StepParts
from quantkit.runtime.devices.gpu.storage import Storage
from quantkit.runtime.devices.gpu.taps import Tap

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.device import GpuDevice


@dataclass
class Part:
    """What one segment runs."""

    launches: list[Launch] = field(default_factory=list)
    taps: list[tuple[int, Callable[[], None]]] = field(default_factory=list)
    """The host's pauses, for taps and streamed weights. Each comes after that many launches."""
    graph: Graph | None = None


class Lowering(Storage):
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
        self.device, self.gpu, self.kernels = device, device.gpu, device.kernels
        self.step, self.workspace, self.taps = step, workspace, taps
        tapped = {key if isinstance(key, str) else key[0] for key in taps}
        super().__init__(layout, shape.rows, shape.kept, tapped, buffers, device.allocate)

    def make(self) -> Iterator[Launch]:
        """Fills in the parts, and gives each launch as soon as it is made. It must be run to its end."""
        for index, node in self.deal():
            self._part = self.parts[index]
            made = len(self._part.launches)
            operation_of(self.layout, node).lower(self, node)
            yield from self._part.launches[made:]

    def add(self, *launches: Launch) -> None:
        self._part.launches += launches

    def pause(self, work: Callable[[], None]) -> None:
        self._part.taps.append((len(self._part.launches), work))

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Within a pause, runs what is added inside."""
        self._part = Part()
        yield
        self.gpu.run(self._part.launches)

    def matrices(self, node: Node) -> list[Matrix]:
        return [self.device.matrices[stack] for stack in self.layout.stacks[node]]

    def fuses(self, user: Node) -> bool:
        """Whether a product can apply a norm, a gate or a factor to its input."""
        if isinstance(user, graph.Experts):
            matrices, count = self.matrices(user)[:-1], self.rows[user] * user.router.used
        else:
            matrices, count = self.matrices(user), self.rows[user]
        return all(self.kernels.fuses(self.gpu, matrix.shape, count) for matrix in matrices)

    def _input_format(self, user: graph.Matmul) -> str | None:
        return self.kernels.input_format(self.gpu, self.matrices(user)[0].shape, self.rows[user])

    def _writes_quantized(self, node: Node) -> bool:
        writes_quantized = operation_of(self.layout, node).writes_quantized
        return writes_quantized is not None and writes_quantized(self, node)

    def input(self, node: Node) -> Input:
        """As a product takes it."""
        if node in self.fused and isinstance(node, graph.RmsNorm):
            return Input(self.floats[node.x], norm=self.norm(node))
        if node in self.fused and isinstance(node, graph.Elementwise):
            gate, up = (self.floats[each] for each in node.inputs)
            return Input(up, gate=Gate(gate, node.formula == GELU_GATED))
        out = self.results.get(node)
        return Input(
            self.floats.get(node), {out.format: out.quantized} if out and out.format and out.quantized else {}
        )

    def norm(self, node: graph.RmsNorm) -> Norm:
        return Norm(self.floats[node.gain].buffer, node.epsilon)

    def tap(
        self,
        name: str,
        x: Input,
        rows: int,
        width: int,
        experts: Buffer | None = None,
        pairs_per_row: int = 1,
    ) -> None:
        if name in self.tapped:
            assert x.floats
            by_expert = tuple(
                (key[1], show) for key, show in self.taps.items() if isinstance(key, tuple) and key[0] == name
            )
            tap = Tap(self.gpu, self.taps.get(name), x.floats, rows, width, by_expert, experts, pairs_per_row)
            self.pause(tap)
