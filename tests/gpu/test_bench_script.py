"""`python -m bench.gpu`, so that it is known to work before time on a GPU is spent on it."""

import os
import re
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
from click.testing import CliRunner

from bench import gpu, gpu_generation, gpu_run, gpu_sanitizer, gpu_timing
from bench.gpu_run import TOY_SIZES, Card, Run
from bench.synthetic import TOY, write_synthetic
from bench.workers import CutOff, run_tasks
from quantkit.format import open_gguf
from quantkit.kernels.cuda import products
from quantkit.kernels.gpu.matrix import Matrix
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import EmulatorMissingError, device_program
from tests.tiny_models import write_llama

CARD = Card("Emulated GPU", 80, emulated=True, memory=1 << 30, jobs=2, software="", refusals={})
NEVER = 1e6


@pytest.fixture
def emulator():
    try:
        device_program()
    except EmulatorMissingError as error:
        pytest.skip(str(error))


def invoke(*arguments):
    return CliRunner().invoke(gpu.main, arguments, catch_exceptions=False)


@pytest.mark.slow
def test_every_part_on_the_emulator(emulator):
    pytest.importorskip("triton")
    result = invoke("--emulate")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "No figure below is a measurement" in result.stdout
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("|")]
    # Passed, failed, cut off and skipped: torch, and the last two, which have scripts of their own.
    assert [(row[1], " ".join(row[2:6])) for row in rows[-8:]] == [
        ("Kernel matrix", "5 0 0 0"),
        ("Whole-model tests", "1 0 0 0"),
        ("compute-sanitizer", "2 0 0 0"),
        ("Kernel speed", "7 0 0 1"),
        ("Attention speed", "2 0 0 0"),
        ("Model speed", "3 0 0 0"),
        ("Generation loops", "0 0 0 1"),
        ("Streaming and the cache of experts", "0 0 0 1"),
    ]
    assert {row[0] for row in rows if any(re.match(r"\d", cell) for cell in row)} == {"EMULATOR"}


def test_with_no_time_each_part_is_cut_off(monkeypatch):
    monkeypatch.setattr(gpu, "_find_card", lambda *_: CARD)
    for name, part in gpu.PARTS.items():
        hurried = partial(lambda perform, run, deadline: perform(run, 0), part.perform)
        monkeypatch.setitem(gpu.PARTS, name, replace(part, perform=hurried))
    result = invoke("--emulate")
    assert result.exit_code == 0
    assert (
        len(re.findall(r"\| 0 \| 0 \| [1-9] \| 0 \| \d+ \|", result.stdout.partition("## Summary")[2])) == 6
    )


def test_a_failure_exits_1_and_later_parts_still_run(monkeypatch):
    monkeypatch.setattr(gpu, "_find_card", lambda *_: CARD)
    monkeypatch.setitem(gpu.PARTS, "tests", gpu.Part("Later", 1, lambda run, _: run.record("it", None)))
    monkeypatch.setattr("bench.gpu_checks.STEPS", {"emulate": ("E", len)})  # a cell has no length
    result = invoke("--emulate", "--part", "matrix", "--part", "tests", "--backend", "triton")
    assert result.exit_code == 1
    assert "| Q4_K | X |" in result.stdout
    assert "| Later | 1 | 0 |" in result.stdout
    assert result.stderr.startswith("triton Q4_K gather sm_80 failed: TypeError")


@pytest.mark.skipif(ON_HARDWARE, reason="there is a GPU")
def test_no_gpu_is_one_line():
    result = invoke()
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "NVIDIA driver" in result.stderr


def test_another_benchmark_is_shown_or_counted_as_failed_or_cut_off(capsys):
    run, later = Run(CARD, [], []), time.monotonic() + NEVER
    for deadline, module in ((later, "platform"), (later, "no_such_module"), (0, "platform")):
        gpu_generation.show(run, deadline, module)
    assert run.counts == {"passed": 1, "failed": 1, "cut off": 1}
    assert capsys.readouterr().out.split("\n\n")[1:] == [
        "`no_such_module`: FAILED.",
        "`platform`: cut off.\n",
    ]


def test_tasks_go_on_in_a_new_process_after_a_failure_or_a_crash():
    tasks = [os.getpid, partial(int, "x"), os.getpid, partial(os._exit, 3), partial(int, "7")]
    first, raised, second, crashed, last = run_tasks(tasks, time.monotonic() + NEVER)
    assert first != second
    assert raised.cause.startswith("ValueError")
    assert (crashed.cause, last) == ("Its process ended with 3.", 7)


def test_a_hung_task_is_cut_off_and_its_process_ended(monkeypatch):
    results = run_tasks([os.getpid, partial(time.sleep, NEVER), os.getpid], time.monotonic() + NEVER)
    worker, clock = next(results), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + NEVER)
    assert [type(result) for result in results] == [CutOff, CutOff]
    assert not psutil.pid_exists(worker)


@pytest.mark.parametrize(
    ("says", "status", "runs", "verdict"),
    [
        ("ERROR SUMMARY: 0 errors", 0, True, "clean"),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, True, "clean"),
        ("RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", 0, True, "FAILED"),
        ("Invalid __global__ read of size 16 bytes", 1, True, "FAILED"),
        ("ERROR SUMMARY: 0 errors", 0, False, "FAILED"),
        ("", 0, True, "FAILED"),
        ("Error: Device not supported. Please refer to", 1, False, "skipped, as the tool refused the device"),
    ],
)
def test_what_the_sanitizer_says_is_judged(capsys, says, status, runs, verdict):
    stand_in = f"""
import subprocess, sys
print("========= COMPUTE-SANITIZER")
if {runs}:
    subprocess.run(sys.argv[1:])
print("========= {says}")
sys.exit({status})
"""
    run, wrappers = Run(CARD, [], []), {"tool": [sys.executable, "-c", stand_in]}
    gpu_sanitizer.sanitize(run, wrappers, {"cuda": [os.getpid]}, time.monotonic() + NEVER)
    assert f"| tool | cuda | {int(runs)} of 1 | {verdict}" in capsys.readouterr().out
    assert run.counts["failed"] == (verdict == "FAILED")


def test_a_missing_sanitizer_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    gpu_sanitizer.run_sanitizer(Run(replace(CARD, emulated=False), ["cuda"], ["Q4_K"]), 0)
    assert "Skipped compute-sanitizer: it is not on the PATH" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("operation", "timer", "size"),
    [
        ("dequantize", gpu_timing.time_dequantize, 300 * (144 + 2 * 256)),
        ("matmul", partial(gpu_timing.time_matmul, tokens=1), 300 * 144),
        ("matmul", partial(gpu_timing.time_matmul, tokens=25), 300 * 144),
    ],
)
def test_a_kernel_that_leaves_its_last_row_out_is_not_timed(emulator, monkeypatch, operation, timer, size):
    monkeypatch.setattr(gpu_run, "TOY_SIZES", replace(TOY_SIZES, rows=300))
    monkeypatch.setattr(gpu_timing, "_CHECKED_BYTES", 100_000)
    assert timer(CARD, "cuda", "Q4_K").bytes == size
    right = getattr(products, operation)

    def wrong(card, matrix, *rest):
        return right(card, Matrix(replace(matrix.shape, rows=299), matrix.data), *rest)

    monkeypatch.setattr(products, operation, wrong)
    with pytest.raises(AssertionError, match=r"result at \[(299, 0|0, 299)\]"):
        timer(CARD, "cuda", "Q4_K")


def test_the_repeated_model_has_the_tensors_that_llama_quantize_gives_q4_0(llama_cpp, tmp_path):
    def tensors(path):
        return {name: (tensor.type, tensor.shape) for name, tensor in open_gguf(path).tensors.items()}

    shape = {"layers": 3, "width": 256, "ffn": 96, "heads": 2, "kv_heads": 2, "vocab": 300}
    write_synthetic(tmp_path / "ours.gguf", replace(TOY, **shape))
    source = write_llama(tmp_path / "source.gguf", **shape, key_length=None)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "Q4_0")
    assert tensors(tmp_path / "ours.gguf") == tensors(theirs)
