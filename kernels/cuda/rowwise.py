"""Kernels that turn rows into rows. Each can also write records, which saves the matmul after it a launch."""

from quantkit.kernels.cuda.launch import Buffer, Launch, Rows, strided
from quantkit.kernels.cuda.records import Output, format_number, record_bytes  # noqa: F401
from quantkit.kernels.cuda.source import CudaKernel

_THREADS = 128
PICK, ADD, GATED, MERGE, COMBINE = (
    CudaKernel(name, _THREADS) for name in ("pick", "add", "gated", "merge", "combine")
)
RMS_NORM = CudaKernel("rms_norm", 512)


def pick(out: Output, x: Rows, numbers: Buffer | None = None) -> Launch:
    return out.written_by(PICK, *strided(x), numbers)


def add(out: Output, left: Rows, right: Rows) -> Launch:
    return out.written_by(ADD, *strided(left), *strided(right))


def gated(out: Output, gate: Rows, up: Rows, *, gelu: bool = False) -> Launch:
    return out.written_by(GATED, *strided(gate), *strided(up), gelu)


def rms_norm(out: Output, x: Rows, gain: Buffer, epsilon: float) -> Launch:
    return Launch(RMS_NORM, out.rows, *out.arguments, *strided(x), gain, float(epsilon))
