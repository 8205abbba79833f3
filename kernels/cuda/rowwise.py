"""Kernels that turn rows into rows. Each can also write records, which saves the matmul after it a launch."""

from quantkit.kernels.cuda.records import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, strided

PICK, ADD, GATED, JOIN, MERGE, COMBINE, RMS_NORM = KERNELS = tuple(
    CudaKernel(name, 256) for name in ("pick", "add", "gated", "join", "merge", "combine", "rms_norm")
)


def pick(out: Output, x: Rows, numbers: Buffer | None = None) -> Launch:
    return out.written_by(PICK, *strided(x), numbers)


def add(out: Output, x: Rows, addend: Rows | None, factor: float = 1.0, cap: float = 0.0) -> Launch:
    """`y = factor * x + addend`; with a cap, `cap * tanh(y / cap)`."""
    return out.written_by(ADD, *strided(x), *strided(addend), float(factor), float(cap))


def gated(out: Output, gate: Rows, up: Rows, *, gelu: bool = False) -> Launch:
    return out.written_by(GATED, *strided(gate), *strided(up), gelu)


def join(out: Output, heads: int, front: Rows, front_width: int, back: Rows, back_width: int) -> Launch:
    """Each head is that of `front`, filled up with the last values of `back`'s."""
    sources = (*strided(front), front_width // heads, *strided(back), back_width // heads)
    return out.written_by(JOIN, *sources, out.width // heads)


def rms_norm(out: Output, x: Rows, gain: Buffer, epsilon: float) -> Launch:
    return Launch(RMS_NORM, out.rows, *out.arguments, *strided(x), gain, float(epsilon))
