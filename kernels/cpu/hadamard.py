"""The fast Walsh-Hadamard transform of each block of a row; job i does row i. See `graph.Hadamard`."""

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Rows, Value, constant
from quantkit.kernels.cpu.rowwise import finish_row


def butterflies(values: Value, block: int) -> Value:
    """The transform of each block of a vector's lanes, not normalized."""
    for distance in (1 << step for step in range(block.bit_length() - 1)):
        own_sign = constant([-1.0 if lane & distance else 1.0 for lane in range(values.lanes)], values.dtype)
        partners = values.shuffle([lane ^ distance for lane in range(values.lanes)])
        values = simd.multiply_add(values, own_sign, partners)
    return values


@kernel("out", "quantized")
def hadamard(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    x: Rows,
    *signs: Rows,
    block: int,
    heads: tuple[int, int] = (1, 1),
    head_size: int = 0,
    quantize: bool,
) -> None:
    """x may be `out`, unless its heads are to be transposed. `head_size` matters only then."""
    row, source, (repeats, groups) = out[job.index], x[job.index], heads
    if repeats > 1:
        for head in loop(0, repeats * groups):
            row[head * head_size] = source.load(
                (head % repeats * groups + head // repeats) * head_size, head_size
            )
        source = row
    distances = [1 << step for step in range(block.bit_length() - 1)]
    for column in loop(0, width, GROUP):
        values = source.load(column, GROUP) * block**-0.5
        for factors in signs:
            values *= factors[0].load(column, GROUP)
        row[column] = butterflies(values, min(block, GROUP))
    for distance in (each for each in distances if each >= GROUP):
        for pair in loop(0, width // 2, GROUP):
            first = pair + (pair & -distance)
            low, high = row.load(first, GROUP), row.load(first + distance, GROUP)
            row[first], row[first + distance] = low + high, low - high
    finish_row(row, quantized[job.index] if quantize else None, width)
