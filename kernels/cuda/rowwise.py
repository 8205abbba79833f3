"""Kernels that turn rows into rows. Each can also write records, which saves the matmul after it a launch."""

from dataclasses import dataclass

from quantkit.kernels.cuda.launch import Argument, Buffer, Launch, Rows, blocks_for
from quantkit.kernels.cuda.source import CudaKernel

# The 32-bit words of a record, in the order of `Format` in src/records.cuh.
FORMATS = {None: 0, "int8": 12, "int8 as f16": 20, "f16": 20, "bf16": 20, "f32": 36}

_THREADS = 128
PICK, ADD, GATED, MERGE, COMBINE = (
    CudaKernel(name, _THREADS) for name in ("pick", "add", "gated", "merge", "combine")
)
RMS_NORM = CudaKernel("rms_norm", 512)


def format_number(name: str | None) -> int:
    return list(FORMATS).index(name)


def _groups(width: int) -> int:
    return 2 * blocks_for(width, 64)


def record_bytes(name: str, rows: int, width: int) -> int:
    return rows * _groups(width) * 4 * FORMATS[name]


def strided(rows: Rows | None) -> tuple[Buffer | None, int]:
    return (rows.buffer, rows.stride) if rows else (None, 0)


@dataclass(frozen=True)
class Output:
    rows: int
    width: int
    floats: Rows | None
    format: str | None = None
    records: Buffer | None = None

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*strided(self.floats), self.records, format_number(self.format), self.width)

    def written_by(self, kernel: CudaKernel, *inputs: Argument) -> Launch:
        blocks = blocks_for(self.rows * _groups(self.width), _THREADS // 32)
        return Launch(kernel, blocks, *self.arguments, self.rows, *inputs)


def pick(out: Output, x: Rows, numbers: Buffer | None = None) -> Launch:
    return out.written_by(PICK, *strided(x), numbers)


def add(out: Output, left: Rows, right: Rows) -> Launch:
    return out.written_by(ADD, *strided(left), *strided(right))


def gated(out: Output, gate: Rows, up: Rows, *, gelu: bool = False) -> Launch:
    return out.written_by(GATED, *strided(gate), *strided(up), gelu)


def rms_norm(out: Output, x: Rows, gain: Buffer, epsilon: float) -> Launch:
    return Launch(RMS_NORM, out.rows, *out.arguments, *strided(x), gain, float(epsilon))
