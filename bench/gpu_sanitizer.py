"""The part of `bench.gpu` that runs a tiny model and a sample of the matrix under compute-sanitizer."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import quantkit
from bench.gpu_run import Card, Run
from bench.matrix import STEPS
from bench.synthetic import TOY, write_synthetic
from bench.workers import CutOff, Failure, Task, Worker
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.gpu.cells import Cell, RecurrentCell
from tests.kernels.harness import nmse

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")

_SAMPLED_TYPES = 6
_MODEL_NMSE = 2e-3  # as in the tests: int8 activations add about 3e-5 at each matmul
_PREFIX = "========="
_REFUSAL = re.compile(
    r"(Device not supported|GPU debugging features are disabled|Failed to initialize \w+ debugger interface)"
)


def sanitizer_command(program: str, tool: str) -> list[str]:
    """Padding keeps an overrun out of the next allocation. The only child, ptxas, is left alone."""
    return [
        program,
        *("--tool", tool),
        *(("--padding", "256") if tool == "memcheck" else ()),
        *("--error-exitcode", "1"),
        *("--target-processes", "application-only"),
        *("--max-connections", "64"),
        *("--print-limit", "10"),
        *("--show-backtrace", "device"),
    ]


def check_tiny_model(card: Card, backend: str) -> None:
    """A prompt, which takes the GEMM, and then single tokens, which are captured in a graph and replayed."""
    prompt, steps = (2, 1) if card.emulated else (40, 3)
    tokens = np.random.default_rng(0).integers(TOY.vocab, size=prompt + steps).tolist()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, card.open(backend):
        write_synthetic(path := Path(folder, TOY.file_name), TOY)
        want = quantkit.load(path, backend="reference", context=len(tokens)).logits(tokens)
        engine = Engine(open_gguf(path), Settings("cuda", backend, len(tokens)))
        for length in range(prompt, len(tokens) + 1):
            error = nmse(engine.next_logits(tokens[:length]), want[length - 1])
            assert error < _MODEL_NMSE, f"the logits of token {length} have an NMSE of {error:.2g}"


def run_sanitizer(run: Run, deadline: float) -> None:
    card, types = run.card, run.types[:_SAMPLED_TYPES]
    if card.emulated:
        run.note("compute-sanitizer cannot see the emulator, so the sample runs under its own checks alone.")
        wrappers: dict[str, list[str]] = {"none": []}
    elif program := shutil.which("compute-sanitizer"):
        wrappers = {tool: sanitizer_command(program, tool) for tool in TOOLS}
    else:
        run.skip("compute-sanitizer", "it is not on the PATH. It comes with the CUDA toolkit.")
        return
    step, samples = STEPS["emulate" if card.emulated else "hardware"][1], {}
    for backend in run.backends:
        cells = [Cell(backend, name, op, card.capability) for name in types for op in card.sizes.operations]
        if backend == "cuda" and not card.emulated:
            cells = [*RecurrentCell.all_for([card.capability]), *cells]
        samples[backend] = [
            partial(check_tiny_model, card, backend),
            *(partial(step, cell) for cell in cells),
        ]
    run.note(
        f"The sample is a tiny model, the recurrent kernels on a card, then the cells of {', '.join(types)}."
    )
    sanitize(run, wrappers, samples, deadline)


def sanitize(
    run: Run, wrappers: Mapping[str, Sequence[str]], samples: Mapping[str, Sequence[Task]], deadline: float
) -> None:
    run.table("Tool", "Backend", "Checks run", "Result")
    pairs = list(itertools.product(wrappers, samples))
    for first in range(0, len(pairs), run.card.jobs):
        with ExitStack() as stack:
            workers = {
                (tool, backend): stack.enter_context(Worker(samples[backend], wrappers[tool]))
                for tool, backend in pairs[first : first + run.card.jobs]
            }
            for (tool, backend), worker in workers.items():
                status, results, count = worker.wait(deadline), worker.new_results(), len(samples[backend])
                output = worker.output()
                if refusal := _REFUSAL.search(output):
                    run.counts["skipped"] += 1
                    verdict = f"skipped, as the tool refused the device: {refusal[0]}"
                else:
                    result = _judge(status, output, results, count, is_wrapped=bool(wrappers[tool]))
                    verdict = run.record(f"{tool} on {backend}", result) or "clean"
                run.row(tool, backend, f"{len(results)} of {count}", verdict)


def _judge(
    status: int | None, output: str, results: Sequence[Any], count: int, *, is_wrapped: bool
) -> Failure | CutOff | None:
    """A status of 0 is not enough: the tool also gives that for a program that it could not start."""
    said = [line.removeprefix(_PREFIX).strip() for line in output.splitlines() if line.startswith(_PREFIX)]
    findings = [line for line in said if line and not re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY: 0 ", line)]
    failures = [result for result in results if isinstance(result, Failure)]
    if findings:
        return Failure(findings[0], "\n".join([*findings[:60], *(failure.cause for failure in failures[:3])]))
    if failures:
        return failures[0]
    if status is None:
        return CutOff()
    if status or len(results) < count:
        return Failure(f"It exited with {status} after {len(results)} of {count} checks.", output)
    if is_wrapped and " SUMMARY: 0 " not in output:
        return Failure("The tool gave no summary.", output)
    return None
