"""Puts tiles of weights in the memory of the node that reads them.

Linux takes a page from the node of the thread that first writes it. A node reads the same rows of every
matrix of a stack, so whichever experts are chosen, all nodes have equal work, and all of it is near.
"""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu.parallel.seating import bind, portion, seating

_HUGE_PAGES, _SMALL_PAGES = 14, 15  # Linux's MADV_HUGEPAGE and MADV_NOHUGEPAGE
_LEAST_FOR_HUGE_PAGES = 4 << 20
_PIECE_BYTES = 8 << 20


def first_touch(stack: NDArray[np.uint8], jobs: int, job_bytes: int, threads: int) -> None:
    """`stack` is [matrices, bytes] that nothing has written yet, with so many matmul jobs to a matrix."""
    plan = seating(threads)
    if len(plan.nodes) == 1:
        return
    _advise(stack, _SMALL_PAGES)  # a huge page would lie across several nodes' rows
    if jobs < plan.fewest_by_node:
        stack, jobs, job_bytes = stack.reshape(1, -1), jobs * len(stack), stack.shape[1] // jobs
    with ExitStack() as pools:
        touches = []
        for node in plan.nodes:
            pool = pools.enter_context(ThreadPoolExecutor(len(node.threads), "touch", bind, (node.cpus,)))
            start, stop = (portion(jobs, fraction) for fraction in node.share)
            runs = stack[:, start * job_bytes : stop * job_bytes if stop < jobs else None]
            # Each such range costs the process a mapping, of which it has too few for every expert.
            if len(runs) == 1 and runs.size >= _LEAST_FOR_HUGE_PAGES:
                _advise(runs, _HUGE_PAGES)
            for run in runs:
                touches += [
                    pool.submit(_touch, run[at : at + _PIECE_BYTES])
                    for at in range(0, len(run), _PIECE_BYTES)
                ]
        for touch in touches:
            touch.result()


def _touch(run: NDArray[np.uint8]) -> None:
    """The pages that start in it. Unlike an assignment of few values, memset frees the interpreter's lock."""
    skipped = min(-run.ctypes.data % mmap.PAGESIZE, len(run))
    ctypes.memset(run.ctypes.data + skipped, 0, len(run) - skipped)


def _advise(array: NDArray[np.uint8], advice: int) -> None:
    start, stop = (
        address & -mmap.PAGESIZE for address in (array.ctypes.data, array.ctypes.data + array.size)
    )
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
