"""The parts of `bench.gpu` that check without timing: the kernel matrix and the whole-model tests."""

import importlib.util
import itertools
import re
import sys
from collections import Counter
from functools import partial

from bench.gpu_run import OLDER_CAPABILITIES, Run
from bench.matrix import LEGEND, STEPS, print_backend
from bench.workers import Child, CutOff, Failure, run_tasks
from tests.gpu.cells import Cell

_TESTED = (
    "models",
    "architectures",
    "hybrids",
    "offload",
    "sampling",
    "ahead",
    "attention",
    "recurrent",
    "routing",
    "formulas",
    "tensors",
    "products",
    "candidates",
    "matrix",
)
# The matrix does the work of the first two, and the third uses the emulator.
_NOT_TESTED = ("each_type", "each_cuda_gemm", "a_planted_bug")
_TOY_TEST = "tests/gpu/test_tensors.py::test_gpu_tensors_are_used_in_place"


def check_matrix(run: Run, deadline: float) -> None:
    card, operations = run.card, run.card.sizes.operations
    letter, step = STEPS["emulate" if card.emulated else "hardware"]
    paths = [(backend, card.capability) for backend in run.backends]
    for older in OLDER_CAPABILITIES if "cuda" in run.backends else ():
        if ("cuda", older) in card.refusals:
            run.skip(f"the code for capability {older / 10:.1f}", card.refusals["cuda", older])
        elif older < card.capability:
            paths.append(("cuda", older))
    cells = [Cell(backend, name, op, c) for backend, c in paths for name in run.types for op in operations]
    # A type's operations share kernels, which one process then compiles once.
    tasks = [partial(step, cell) for cell in cells]
    results = zip(cells, run_tasks(tasks, deadline, jobs=card.jobs, together=len(operations)), strict=True)
    marks: dict[Cell, str] = {}
    run.table("Backend", "Code for", "Cells passed", "Failed", "Cut off")
    for backend, capability in paths:
        seen: Counter[str] = Counter()
        for cell, result in itertools.islice(results, len(cells) // len(paths)):
            verdict = run.record(f"{backend} {cell.type_name} {cell.operation} sm_{capability}", result)
            marks[cell] = {None: letter, "FAILED": "X", "cut off": "-"}[verdict]
            seen[marks[cell]] += 1
        run.row(backend, f"{capability / 10:.1f}", seen[letter], seen["X"], seen["-"])
    list(results)  # ends the workers
    run.note(LEGEND)
    for backend in run.backends:
        print_backend(backend, marks)


def run_tests(run: Run, deadline: float) -> None:
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        run.skip("the tests", f"they need {' and '.join(missing)}.")
        return
    card = run.card
    arguments = [_TOY_TEST] if card.emulated else [f"tests/gpu/test_{name}.py" for name in _TESTED]
    arguments += ["-v", "-rN", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    arguments += [f"--deselect=tests/gpu/test_matrix.py::test_{name}" for name in _NOT_TESTED]
    if len(run.backends) == 1 and not card.emulated:
        selection = "triton" if "triton" in run.backends else "not triton"
        arguments += ["-k", selection]
        run.note(f"Tests are chosen by name: `{selection}`.")
    if importlib.util.find_spec("xdist"):
        arguments += ["-n", str(card.jobs)]
    command = [sys.executable, "-m", "pytest", *arguments]
    with Child(command, QUANTKIT_TEST_GPU=str(int(not card.emulated))) as child:
        status, output = child.wait(deadline), child.output()
    verdicts = [
        (found[1], test[0])
        for line in output.splitlines()
        if (test := re.search(r"\S+::\S+", line))
        and (found := re.search(r" (PASSED|FAILED|ERROR|SKIPPED)", line))
    ]
    seen, detail = Counter(verdict for verdict, _ in verdicts), output
    run.counts.update(passed=seen["PASSED"], skipped=seen["SKIPPED"])
    for name in (name for verdict, name in verdicts if verdict in ("FAILED", "ERROR")):
        run.record(name, Failure("See pytest's report.", detail))
        detail = ""
    if status is None:
        run.record("pytest", CutOff())
    elif status and not run.counts["failed"]:
        run.record("pytest", Failure(f"It exited with {status}.", output))
    run.table("Tests passed", "Failed", "Skipped", "Ran to the end")
    run.row(seen["PASSED"], run.counts["failed"], seen["SKIPPED"], "yes" if status in (0, 1) else "no")
