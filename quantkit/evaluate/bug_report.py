"""The file of `doctor --report`. Its fields are listed here, and every free text in it is redacted."""

import platform
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.errors import Error
from quantkit.evaluate.redaction import Redactor
from quantkit.kernels.backends import Choice
from quantkit.kernels.common.isolation import run_apart
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.compile_all import Tally
from quantkit.kernels.diagnosis import Diagnosis
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.proof import prove
from quantkit.kernels.trials import Trial
from quantkit.kernels.tuning.cases import Case
from quantkit.kernels.tuning.results import Results
from quantkit.kernels.tuning.search import Search
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from quantkit.runtime.placement.hardware import measured_bandwidth

CASES = [Case(Shape(type_named("Q4_K"), 4096, 4096), tokens) for tokens in (1, 16, 512)]


def bug_report(
    found: Diagnosis,
    compiled: Mapping[int, Tally],
    trials: Sequence[Trial],
    advance: Callable[[int, int], None],
) -> dict[str, Any]:
    redact = Redactor([found.cpu.name, *(gpu.name for gpu in found.gpus)])
    checks = [(name, check) for name, checks in found.backends.items() for check in checks]
    entries = []
    for done, (name, check) in enumerate(checks):
        advance(done, len(checks))
        entry: dict[str, Any] = {"backend": name, **asdict(replace(check, detail=redact(check.detail)))}
        if name != "reference" and check.device and check.status in ("works", "limited"):
            try:
                entry.update(_timings(name, check.device, trials, redact))
            except Error as error:
                entry["timing_error"] = redact(str(error))
        entries.append(entry)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": asdict(found.cpu),
        "gpus": list(map(asdict, found.gpus)),
        # Whoever builds a package can put any name after the plus.
        "versions": {name: version and version.partition("+")[0] for name, version in found.versions.items()},
        "checks": entries,
        "compiled": {
            number: {"ok": tally.ok, "errors": list(map(redact, tally.failures.values()))}
            for number, tally in compiled.items()
        },
    }


def _timings(name: str, device: str, trials: Sequence[Trial], redact: Redactor) -> Iterator[tuple[str, Any]]:
    """One by one, so that those before a failure are kept."""
    yield "bytes_per_second", round(run_apart(partial(measured_bandwidth, device)))
    if device == "cpu":
        yield "seconds", {str(case): run_apart(partial(_cpu_seconds, case)) for case in CASES[:2]}
        return
    choice = Choice(name, int(device.partition(":")[2]))
    opened = choice.open_gpu()
    gpu = opened.gpu.variant(avoided=prove(choice, trials).avoided)
    tuned = (result for result in Results(gpu, name) if result.tried)
    yield "tuned", [asdict(result) | {"failures": list(map(redact, result.failures))} for result in tuned]
    with closing(Search(choice, GpuBackend(gpu, opened.kernels), room=0, kernels=())) as search:
        timed = [search.run(case) for case in CASES]
    yield "seconds", {result.case: result.default_seconds for result in timed}
    if failures := [failure for result in timed for failure in result.failures]:
        yield "timing_error", redact("; ".join(failures))


def _cpu_seconds(case: Case) -> float:
    """The best of a few calls, of which the first compiles."""
    shape, rng, backend = case.shape, np.random.default_rng(0), Choice("cpu").open()
    data = np.resize(random_blocks(shape.ggml_type, 64, shape.columns, rng), (shape.rows, shape.row_bytes))
    x = rng.standard_normal((case.tokens, shape.columns), np.float32)
    return min(timeit.repeat(partial(backend.matmul, x, data, shape.ggml_type), number=1, repeat=5))
