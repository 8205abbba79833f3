"""Packed weights to float32, with the same bits as the reference."""

from quantkit.kernels.cpu.compiler.flow import in_batches, loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, minimum, target
from quantkit.kernels.cpu.panel import Panel
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack.blocks import block_values
from quantkit.kernels.cpu.unpack.plain import to_floats
from quantkit.reference.types import GGMLType

VALUES_PER_JOB = 1 << 16


@kernel("out")
def dequantize(job: Job, out: Pointer, data: Pointer, blocks: Value, *, ggml_type: GGMLType) -> None:
    """Rows do not matter here, so each lane of a tile takes one block."""
    lanes, blocks_per_job = target().lanes, VALUES_PER_JOB // ggml_type.block_size
    start = job.index * blocks_per_job
    stop = minimum(start + blocks_per_job, blocks)
    if not ggml_type.is_quantized:
        for first, count in in_batches(start, stop, [lanes, 1]):
            out[first] = to_floats(data.view(f"u{ggml_type.block_bytes}").load(first, count), ggml_type)
        return
    panel = Panel(job.scratch, ggml_type)
    for first in loop(start, stop, lanes):
        panel.fill(Tile(data, blocks, 1, first // lanes, ggml_type, tiled=False), 0, 1)
        for lane in loop(0, minimum(stop - first, lanes)):
            panel.write_row(out + (first + lane) * ggml_type.block_size, lane)


@kernel("out")
def gather_rows(
    job: Job,
    out: Rows,
    numbers: Pointer,
    weights: Pointer,
    blocks: Value,
    *,
    ggml_type: GGMLType,
    tiled: bool,
) -> None:
    """One job writes row `numbers[job]` of the weights to row `job` of `out`."""
    number, lanes, panel = numbers[job.index], target().lanes, Panel(job.scratch, ggml_type)
    tile = Tile(weights, number + 1, blocks, number // lanes, ggml_type, tiled)
    for block in loop(0, blocks):
        panel.fill(tile, block, 1)
        panel.write_row(out[job.index] + block * block_values(ggml_type), number % lanes)
