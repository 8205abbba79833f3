"""The parts of `bench.gpu` that run the benchmarks of generation, each as its own program."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from bench.gpu_run import Run
from bench.synthetic import QWEN35_35B, write_synthetic
from bench.workers import Child, CutOff, Failure, run_tasks

_CACHE_MIB = 448  # about a quarter of the model's experts


def time_host(run: Run, deadline: float) -> None:
    """Padded graphs, sampling on the card and steps that are queued ahead."""
    if run.card.emulated:
        run.skip("the host's work", "`python -m bench.gpu_host` has it on the fake driver.")
    else:
        show(run, deadline, "bench.gpu_host", "--real", "--alone")


def time_offloading(run: Run, deadline: float) -> None:
    if run.card.emulated:
        run.skip("offloading", "`python -m bench.streaming` has it on the emulator.")
        return
    with tempfile.TemporaryDirectory(prefix="quantkit-bench-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, QWEN35_35B.file_name)
        [written] = run_tasks([partial(write_synthetic, path, QWEN35_35B)], deadline)
        if verdict := run.record("Writing the model", written):
            run.note(f"Writing {path.name}: {verdict}.")
            return
        run.note(
            f"{path.name}, with its experts in RAM. Random weights favour none, so the cache gains least."
        )
        options = "--device", "cuda:0", "--cpu-moe", "--moe-cache-mib", str(_CACHE_MIB), "-r", "2"
        show(run, deadline, "bench.streaming", "--real", str(path), *options)


def show(run: Run, deadline: float, module: str, *arguments: str) -> None:
    with Child([sys.executable, "-m", module, *arguments]) as child:
        status, output = child.wait(deadline), child.output()
    failure = Failure(f"It exited with {status}.", output) if status else None
    verdict = run.record(module, CutOff() if status is None else failure)
    run.note(f"`{module}`: {verdict}." if verdict else output.strip())
