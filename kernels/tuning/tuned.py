"""A backend's `MatrixKernels`, with each matmul made as its case's winner says."""

from collections import defaultdict
from collections.abc import Mapping

from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows
from quantkit.kernels.gpu.matrix import Input, Matrix, MatrixKernels, Shape
from quantkit.kernels.triton.products import is_aligned
from quantkit.kernels.tuning.cases import Case, choosing


class TunedKernels:
    """A winner serves only the counts at which it needs no more than `room` bytes of workspace."""

    def __init__(self, kernels: MatrixKernels, winners: Mapping[Case, Choices], room: int) -> None:
        self._kernels, self._room = kernels, room
        self._winners: defaultdict[Shape, dict[Case, Choices]] = defaultdict(dict)
        for case, choices in winners.items():
            self._winners[case.shape][case] = choices
        self._chosen: dict[tuple[Shape, int], Choices | None] = {}

    def _choose(self, usual: GpuBackend, shape: Shape, count: int) -> Choices | None:
        for case, choices in self._winners[shape].items():
            if case.least_count <= count <= case.count:
                fits = case.outline(choosing(usual, choices), count).work_bytes <= self._room
                return choices if fits else None
        return None

    def _backend(self, gpu: Gpu, shape: Shape, count: int, *operands: Rows | None) -> GpuBackend:
        usual = GpuBackend(gpu, self._kernels)
        if (shape, count) not in self._chosen:
            self._chosen[shape, count] = self._choose(usual, shape, count)
        choices = self._chosen[shape, count]
        # Triton copies rows that are not aligned, which takes more workspace than was counted.
        if not choices or (choices.triton and not all(map(is_aligned, operands))):
            return usual
        return choosing(usual, choices)

    def fuses(self, gpu: Gpu, shape: Shape, tokens: int) -> bool:
        backend = self._backend(gpu, shape, tokens)
        return backend.kernels.fuses(backend.gpu, shape, tokens)

    def input_format(self, gpu: Gpu, shape: Shape, tokens: int) -> str | None:
        backend = self._backend(gpu, shape, tokens)
        return backend.kernels.input_format(backend.gpu, shape, tokens)

    def dequantize(self, gpu: Gpu, matrix: Matrix, out: Buffer, dtype: str) -> list[Launch]:
        return self._kernels.dequantize(gpu, matrix, out, dtype)

    def gather(self, gpu: Gpu, matrix: Matrix, numbers: Buffer, count: int, out: Rows) -> list[Launch]:
        return self._kernels.gather(gpu, matrix, numbers, count, out)

    def matmul(
        self,
        gpu: Gpu,
        matrix: Matrix,
        x: Input,
        tokens: int,
        out: Rows,
        addend: Rows | None,
        workspace: Workspace,
    ) -> list[Launch]:
        backend = self._backend(gpu, matrix.shape, tokens, x.floats, out, addend)
        return backend.kernels.matmul(backend.gpu, matrix, x, tokens, out, addend, workspace)

    def expert_matmul(
        self,
        gpu: Gpu,
        matrix: Matrix,
        x: Input,
        experts: Buffer,
        pairs: int,
        pairs_per_input: int,
        out: Rows,
        workspace: Workspace,
    ) -> list[Launch]:
        backend = self._backend(gpu, matrix.shape, pairs, x.floats, out)
        return backend.kernels.expert_matmul(
            backend.gpu, matrix, x, experts, pairs, pairs_per_input, out, workspace
        )
