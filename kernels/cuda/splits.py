"""A product that would leave the card idle is split along its columns, and the parts are added up."""

from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import COLUMNS_PER_SPLIT, Shape

REDUCE = CudaKernel("reduce", 128)


def splits_for(shape: Shape, blocks: int, wanted_blocks: int) -> int:
    return max(1, min(wanted_blocks // blocks, shape.columns // COLUMNS_PER_SPLIT))


class Result:
    """`rows` rows of `width` values, which are the sum of `splits` parts and an addend."""

    def __init__(self, out: Rows, addend: Rows | None, rows: int, width: int, splits: int) -> None:
        self._out, self._addend, self._splits = Output(rows, width, out), addend, splits
        self._stride = blocks_for(width, 4) * 4
        self.part_bytes = 4 * splits * rows * self._stride if splits > 1 else 0

    def arguments(self, parts: Buffer) -> tuple[Argument, ...]:
        """The first five of every product."""
        if self._splits == 1:
            return (*strided(self._out.floats), 0, *strided(self._addend))
        return parts, self._stride, self._out.rows * self._stride, None, 0

    def finish(self, parts: Buffer) -> list[Launch]:
        if self._splits == 1:
            return []
        return [self._out.written_by(REDUCE, *strided(self._addend), parts, self._splits)]
