"""Runs an encoder over an array.

Jobs are long and independent, so plain threads take them, with no barrier to spin at. Calls share nothing,
and any number may run at once.
"""

import ctypes
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop
from quantkit.kernels.cpu.compiler.jit import Call, Job, kernel
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, maximum, minimum, target
from quantkit.kernels.cpu.encode import ENCODERS
from quantkit.kernels.cpu.encode.feedback import FedBlocks
from quantkit.kernels.cpu.encode.lanes import LEAST_IMPORTANCE, SCRATCH_BYTES, Blocks, magnitude, splat
from quantkit.kernels.cpu.encode.plain import from_floats
from quantkit.reference.types import GGMLType

Floats = NDArray[np.float32]

_VALUES_PER_JOB = 1 << 17
_KernelType = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL


@kernel("out", "peaks")
def encode(
    job: Job,
    out: Pointer,
    peaks: Pointer,
    values: Pointer,
    count: Value,
    importance: Pointer,
    columns: Value,
    *,
    ggml_type: GGMLType,
    weighted: bool,
) -> None:
    """`count` values fill whole vectors of blocks, and `importance` repeats for one vector past `columns`."""
    encoder, start = ENCODERS[ggml_type.name], job.index * _VALUES_PER_JOB
    peak = Variable(splat(0, np.int32))
    for first in loop(start, minimum(start + _VALUES_PER_JOB, count), target().lanes * ggml_type.block_size):
        stored = out + first // ggml_type.block_size * ggml_type.block_bytes
        blocks = Blocks(ggml_type, stored, job.scratch, weighted)
        found = blocks.load(values + first, importance + first % columns, encoder.largest)
        peak.set(maximum(peak.get(), found))
        encoder.encode(blocks)
    peaks[job.index] = simd.reduce(peak.get(), maximum)


@kernel("out", "columns")
def encode_with_feedback(
    job: Job,
    out: Pointer,
    columns: Rows,
    rows: Value,
    importance: Pointer,
    spread: Rows,
    order: Pointer,
    *,
    ggml_type: GGMLType,
) -> None:
    """One block of each row, in one job. `columns` is [block size, rows], and is left holding the misses.

    `rows` fill whole vectors. See `feedback.py` for the rest.
    """
    encoder = ENCODERS[ggml_type.name]
    for row in loop(0, rows, target().lanes):
        blocks = FedBlocks(ggml_type, out + row * ggml_type.block_bytes, job.scratch, spread, order)
        blocks.load_columns(columns.starting_at(0, row), importance, encoder.largest)
        encoder.encode(blocks)
        blocks.store_misses(columns.starting_at(0, row))


@kernel("out", "peaks")
def narrow(
    job: Job, out: Pointer, peaks: Pointer, values: Pointer, count: Value, *, ggml_type: GGMLType
) -> None:
    start, peak = job.index * _VALUES_PER_JOB, Variable(splat(0, np.int32))
    for first, lanes in in_batches(start, minimum(start + _VALUES_PER_JOB, count), [target().lanes, 1]):
        floats = values.load(first, lanes)
        peak.set(maximum(peak.get(), magnitude(floats).view(np.int32)))
        out.view(f"u{ggml_type.block_bytes}")[first] = from_floats(floats, ggml_type)
    peaks[job.index] = simd.reduce(peak.get(), maximum)


def encode_plain(values: Floats, ggml_type: GGMLType, threads: int) -> tuple[NDArray[np.uint8], float]:
    """Like `encode_blocks`, for the floating types."""
    out, peaks = np.empty(ggml_type.row_bytes(len(values)), np.uint8), _peaks_of_jobs(values)
    run_jobs(narrow(out, peaks, values, len(values), ggml_type=ggml_type), len(peaks), threads)
    return out, float(peaks.max().view(np.float32))


def _peaks_of_jobs(values: Floats) -> NDArray[np.int32]:
    return np.zeros(-(-len(values) // _VALUES_PER_JOB), np.int32)


def encode_blocks(
    values: Floats, ggml_type: GGMLType, importance: Floats | None, threads: int
) -> tuple[NDArray[np.uint8], float]:
    """Encode contiguous values, along which `importance` repeats.

    Also gives their largest magnitude. If that is NaN or infinite, the bytes mean nothing.
    """
    step = current_target().lanes * ggml_type.block_size
    whole = len(values) // step * step
    out = np.empty(ggml_type.row_bytes(whole + step), np.uint8)
    columns = 1 if importance is None else len(importance)
    weights = values if importance is None else np.resize(_normalized(importance, ggml_type), columns + step)

    def run(part: Floats, first: int) -> NDArray[np.int32]:
        peaks = _peaks_of_jobs(part)
        arguments = (out[ggml_type.row_bytes(first) :], peaks, part, len(part), weights[first % columns :])
        call = encode(*arguments, columns, ggml_type=ggml_type, weighted=importance is not None)
        run_jobs(call, len(peaks), threads)
        return peaks

    peak = run(values[:whole], 0).max(initial=0)
    if whole < len(values):
        peak = max(peak, run(np.pad(values[whole:], (0, whole + step - len(values))), whole)[0])
    return out[: ggml_type.row_bytes(len(values))], float(np.int32(peak).view(np.float32))


def _normalized(importance: Floats, ggml_type: GGMLType) -> Floats:
    """Only ratios within a block matter, and these keep every sum of the searches within float32."""
    blocks = importance.reshape(-1, ggml_type.block_size)
    largest = blocks.max(axis=1, keepdims=True)
    scaled: Floats = np.maximum(blocks / np.where(largest > 0, largest, 1), np.float32(LEAST_IMPORTANCE))
    return scaled


def run_jobs(call: Call, jobs: int, threads: int) -> None:
    function, slots, waiting = _KernelType(call.address), call.slots.ctypes.data, deque(range(jobs))

    def work() -> None:
        scratch = np.empty(SCRATCH_BYTES + simd.CACHE_LINE, np.uint8)
        aligned = scratch.ctypes.data + -scratch.ctypes.data % simd.CACHE_LINE
        with suppress(IndexError):
            while True:
                function(slots, waiting.popleft(), aligned)

    helpers = min(threads, jobs) - 1
    if helpers < 1:
        work()
        return
    with ThreadPoolExecutor(helpers, "quantkit") as pool:
        try:
            started = [pool.submit(work) for _ in range(helpers)]
            work()
        finally:
            waiting.clear()  # after Ctrl-C, the others stop with the job that they have
    for helper in started:
        helper.result()
