"""What the machine allows: the bandwidth of reading memory, and the rate of int8 products."""

import time
from collections.abc import Callable

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import aligned_zeros
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, target
from quantkit.kernels.cpu.dot import IntegerDot
from quantkit.kernels.cpu.parallel.placement import first_touch
from quantkit.kernels.cpu.parallel.program import Program

COLD_BYTES = 400 << 20
"""Read between two uses of the same memory: more than any cache that a few cores reach."""

_JOB_BYTES = 1 << 20
_STREAMS_AND_DISTANCES = [(streams, distance) for streams in (1, 2, 4) for distance in (0, 512, 2048)]
_CHAINS, _WORDS, _ROUNDS, _JOBS = 10, 8, 20_000, 32


@kernel("out")
def read(job: Job, out: Pointer, data: Pointer, *, streams: int, distance: int) -> None:
    total, run = Variable(constant(0, np.uint8).broadcast(simd.CACHE_LINE)), _JOB_BYTES // streams
    for offset in loop(job.index * _JOB_BYTES, job.index * _JOB_BYTES + run, simd.CACHE_LINE):
        for stream in range(streams):
            simd.prefetch(data + offset, stream * run + distance, min(distance, 1))
            total.set(total.get() ^ data.load(offset + stream * run, simd.CACHE_LINE))
    out[job.index * simd.CACHE_LINE] = total.get()


@kernel("out")
def multiply(job: Job, out: Pointer, words: Pointer) -> None:
    """The products of the matmul, on operands in registers and with no scales."""
    lanes = target().lanes
    sums = [Variable(words.load(chain, lanes)) for chain in range(_CHAINS)]
    codes = words.load(0, lanes)
    for _ in loop(0, _ROUNDS):
        dots = [IntegerDot(total.get(), largest=15) for total in sums]
        for _word in range(_WORDS):
            for dot in dots:
                codes = simd.in_turn(codes)
                dot.add(codes, codes)
                dot.settle()
        for total, dot in zip(sums, dots, strict=True):
            total.set(dot.result())
    every: list[Value] = [total.get() for total in sums]
    out[job.index * lanes] = sum(every[1:], every[0])


def _best_seconds(run: Callable[[], None], tries: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(seconds() for _ in range(tries))


class Limits:
    def __init__(self, threads: int) -> None:
        data, jobs = aligned_zeros((COLD_BYTES,), np.uint8), COLD_BYTES // _JOB_BYTES
        first_touch(data[None], jobs, _JOB_BYTES, threads)
        data[:] = 1  # untouched pages would all be the same one
        out, self._readers = aligned_zeros((jobs * simd.CACHE_LINE,), np.uint8), []
        for streams, distance in _STREAMS_AND_DISTANCES:
            self._readers.append(Program(threads))
            self._readers[-1].add(read(out, data, streams=streams, distance=distance), jobs)
        self._products = Program(threads)
        self._products.add(multiply(out.view(np.int32), np.ones(64, np.int32)), _JOBS * threads)
        self._product_count = _JOBS * threads * _ROUNDS * _CHAINS * _WORDS * 4 * current_target().lanes

    def bytes_per_second(self) -> float:
        """Of the best way to read."""
        return COLD_BYTES / min(_best_seconds(reader.run, 2) for reader in self._readers)

    def products_per_second(self) -> float:
        return self._product_count / _best_seconds(self._products.run, 3)
