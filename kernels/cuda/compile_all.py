"""Compiles every CUDA kernel into the cache, on all cores and with no GPU."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial

from quantkit.errors import DeviceError, Error
from quantkit.kernels.common.isolation import CONTEXT, serve_parent, with_warnings
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.kernels.cuda import catalog
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu import nvrtc

_MOST_WORKERS = 61  # on Windows
_LOG = logging.getLogger("quantkit")


@dataclass
class Tally:
    compiler: str
    ok: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """The message for each kernel that failed."""


def compile_all(capabilities: Sequence[int], advance: Callable[[int, int], None]) -> dict[int, Tally]:
    """Raises before any work unless each capability has its NVRTC. A kernel in the cache counts as ok."""
    tallies = {number: Tally(str(nvrtc.cubin_compiler(number).nvrtc)) for number in capabilities}
    jobs = [(kernel, number) for number in tallies for kernel in catalog.all_kernels(number)]
    advance(0, len(jobs))
    # Processes, so that a crash in NVRTC ends in a message.
    pool = ProcessPoolExecutor(min(usable_cores(), _MOST_WORKERS), CONTEXT, _start_worker)
    try:
        futures = [pool.submit(with_warnings, partial(_compile, *job)) for job in jobs]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            advance(done, len(jobs))
    except BrokenExecutor as error:
        raise DeviceError(
            "A process that was compiling died, perhaps for lack of memory. Run the command again: "
            "it goes on from the kernels in the cache."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
    for (kernel, number), future in zip(jobs, futures, strict=True):
        failure, warnings = future.result()
        for warning in warnings:
            _LOG.warning("%s", warning)
        if isinstance(failure, Error):
            tallies[number].failures[str(kernel)] = str(failure)
        else:
            tallies[number].ok += 1
    return tallies


def _start_worker() -> None:
    serve_parent()
    with_warnings(nvrtc.installed)  # the parent has already warned of those that do not load


def _compile(kernel: CudaKernel, capability: int) -> None:
    nvrtc.cubin_compiler(capability).image(kernel)
