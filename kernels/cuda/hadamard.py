"""The Walsh-Hadamard transform of each block of a row. `src/hadamard.cu` has the method."""

from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Launch, Rows, strided


def hadamard_kernel(block: int, heads: tuple[int, int] = (1, 1)) -> CudaKernel:
    return CudaKernel.of("hadamard", 256, block=block, repeats=heads[0], groups=heads[1])


def hadamard(out: Output, x: Rows, signs: Rows | None, block: int, heads: tuple[int, int] = (1, 1)) -> Launch:
    factors = signs.buffer if signs else None, block**-0.5
    return out.written_by(hadamard_kernel(block, heads), *strided(x), *factors)
