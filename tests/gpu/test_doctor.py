"""`quantkit doctor`, on this machine and on emulated GPUs."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from quantkit import graph
from quantkit.cli import doctor as doctor_command
from quantkit.errors import DeviceError, Error
from quantkit.graph.offload import ChosenExperts
from quantkit.kernels import diagnosis, trials, triton
from quantkit.kernels.common import isolation
from quantkit.kernels.cpu import operations
from quantkit.kernels.cuda import catalog, rowwise
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu import driver, nvrtc
from quantkit.kernels.gpu.matrix import GPU_TYPES
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial
from quantkit.reference.types import type_named
from quantkit.runtime.devices.gpu import samples as gpu_samples
from quantkit.runtime.devices.gpu.trials import NodeTrial
from tests.commands import run_cli
from tests.gpu import emulator
from tests.gpu.emulator.faults import Fault, planted

KERNELS = [rowwise.PICK, rowwise.ADD]


@pytest.fixture
def in_process(monkeypatch):
    """A child process would see no patch, and so no emulated GPU."""

    def run_here(work):
        result, _ = isolation.with_warnings(work)
        if isinstance(result, Error):
            raise result
        return result

    monkeypatch.setattr(diagnosis, "run_apart", run_here)
    monkeypatch.delenv("QUANTKIT_CUDA_CAPABILITY", raising=False)


@pytest.fixture
def no_driver(in_process, monkeypatch):
    def open_driver():
        raise driver.NoDriverError("No NVIDIA driver was found.")

    monkeypatch.setattr(diagnosis, "open_driver", open_driver)


@pytest.fixture
def emulated(in_process, monkeypatch):
    """With the two smallest of the trials."""
    few = [DequantizeTrial(type_named("Q4_K")), MatmulTrial(type_named("Q4_K"), 32, 256)]
    monkeypatch.setattr(gpu_samples, "sample_trials", lambda types: few)
    monkeypatch.setattr(trials, "ROW_COUNTS", (1, 12))
    try:
        with emulator.emulated_driver():
            return emulator.emulated_driver
    except emulator.EmulatorMissingError as error:
        pytest.skip(str(error))


@pytest.fixture
def few_kernels(no_driver, monkeypatch):
    if all(found.version != (12, 9) for found in nvrtc.installed()):
        pytest.skip(f"needs NVRTC 12.9: {nvrtc.INSTALL}")
    kernels = list(KERNELS)
    monkeypatch.setattr(catalog, "all_kernels", lambda architecture: kernels)
    return kernels


def doctor(*arguments, status=0):
    result = run_cli("doctor", "--json", *arguments)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def only_check(report, backend):
    (check,) = report["backends"][backend]["checks"]
    assert report["backends"][backend]["ok"] == (check["status"] == "works")
    return f"{check['status']}: {check['detail']}"


def test_the_real_command_with_no_gpu(tmp_path):
    """Beside a torch that would fail if it were imported."""
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch-9.8.7.dist-info").mkdir()
    (tmp_path / "torch-9.8.7.dist-info" / "METADATA").write_text("Name: torch\nVersion: 9.8.7\n")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path), "QUANTKIT_CPU": "portable"}
    command = [sys.executable, "-m", "quantkit", "doctor", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    statuses = {name: only_check(report, name).partition(":")[0] for name in report["backends"]}
    assert statuses == {"reference": "works", "cpu": "works", "cuda": "unavailable", "triton": "unavailable"}
    assert (report["gpus"], report["compiled"]) == ([], {})
    assert (report["versions"]["torch"], report["versions"]["numpy"]) == ("9.8.7", np.__version__)
    assert report["cpu"]["kernels"] == "generic, portable"
    assert 0 < report["cpu"]["free_bytes"] <= report["cpu"]["memory_bytes"]


@pytest.mark.slow
def test_each_gpu_really_runs_the_kernels(emulated):
    with emulated(70, devices=2, memory=32 << 30) as emulation:
        report, text = doctor(), run_cli("doctor").stdout
        entries = [launch.entry for launch in emulation.launches]
    assert [entries.count(name) for name in ("dequantize", "gemv", "gemm")] == [4, 8, 4]  # fused and not
    assert [(gpu["device"], gpu["capability"], gpu["memory_bytes"]) for gpu in report["gpus"]] == [
        ("cuda:0", "7.0", 32 << 30),
        ("cuda:1", "7.0", 32 << 30),
    ]
    assert report["versions"]["driver_cuda"] == "12.9"
    assert [check["status"] for check in report["backends"]["cuda"]["checks"]] == ["works", "works"]
    assert not report["backends"]["triton"]["ok"]
    assert "capability 7.0, 32.0 of 32.0 GiB free" in text
    assert "cuda       works on cuda:1: " in text
    assert "too old for Triton, which needs capability 8.0. Use --backend cuda." in text


def test_triton_really_runs_its_kernels(emulated):
    pytest.importorskip("triton")
    from tests.gpu.triton_interpreter import interpreted_triton

    with emulated(80) as emulation, interpreted_triton():
        report = doctor()
        assert any(not isinstance(launch.kernel, CudaKernel) for launch in emulation.launches)
    assert [backend["ok"] for backend in report["backends"].values()] == [True] * 4


def test_a_missing_triton_is_no_failure(emulated, monkeypatch):
    monkeypatch.setattr(triton, "installed_version", lambda: None)
    with emulated(80):
        report = doctor()
    assert report["backends"]["cuda"]["ok"]
    assert only_check(report, "triton").startswith("unavailable: Triton is ")


def test_one_lost_gpu_does_not_hide_another(emulated, monkeypatch):
    get = driver.Driver.get

    def lose_the_first(self, kind, name, *arguments):
        return get(self, kind, name, *((99,) if (name, *arguments) == ("cuDeviceGet", 0) else arguments))

    monkeypatch.setattr(driver.Driver, "get", lose_the_first)
    with emulated(70, devices=2):
        report = doctor(status=1)
    assert [gpu["capability"] for gpu in report["gpus"]] == ["unknown", "7.0"]
    lost, other = report["backends"]["cuda"]["checks"]
    assert (lost["status"], other["status"]) == ("failed", "works")
    assert "nvidia-smi" in lost["detail"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"capability": 52}, "Use --device cpu"),
        ({"driver_version": 11080}, "Install driver 525"),
        ({"devices": 0}, "nvidia-smi"),
    ],
    ids=str,
)
def test_a_gpu_that_cannot_serve_gets_its_remedy(emulated, options, remedy):
    with emulated(**options):
        report = doctor()
    for backend in ("cuda", "triton"):
        assert only_check(report, backend).startswith("unavailable: ")
        assert remedy in only_check(report, backend)


def test_a_gpu_with_no_nvrtc_gets_the_pip_command(emulated, monkeypatch):
    compiler_for = nvrtc.compiler_for
    monkeypatch.setattr(nvrtc, "_load_all", lambda: ([], []))
    with emulated(70), pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "compiler_for", compiler_for)
        report = doctor()
    assert report["versions"]["nvrtc"] is None
    assert only_check(report, "cuda").endswith(nvrtc.INSTALL)


def test_a_full_gpu_says_so(emulated):
    with emulated(70, memory=1000):
        assert "out of memory" in only_check(doctor(status=1), "cuda")


def test_a_fault_on_the_gpu_does_not_send_the_user_back_to_doctor(emulated, monkeypatch):
    def fault(blocks, slots, memory):
        raise IndexError

    with emulated(70):
        monkeypatch.setattr(emulator.EmulatedCompiler, "image", lambda *_: emulator.register_kernel(fault))
        report = doctor(status=1)
    assert only_check(report, "cuda").startswith(
        "failed: Against the CPU, its Q4_K dequantize failed with CUDA_"
    )
    assert "doctor" not in only_check(report, "cuda")
    assert report["backends"]["cpu"]["ok"]


def test_a_path_that_has_gone_wrong_or_been_mended_is_found(emulated):
    with emulated(70):
        assert only_check(doctor(), "cuda").startswith("works")
        with planted(Fault("nan", "gemm")):
            backend = doctor(status=1)["backends"]["cuda"]
        assert only_check(doctor(), "cuda").startswith("works")
    (check,) = backend["checks"]
    assert (backend["ok"], check["status"]) == (True, "limited")
    assert "gave NaN or infinity with 12 tokens. It passes without the GEMM kernels" in check["detail"]


def test_the_trials_have_every_type_and_every_kind_of_node():
    found = gpu_samples.sample_trials(doctor_command._types(()))
    assert {trial.ggml_type for trial in found if isinstance(trial, MatmulTrial)} == set(GPU_TYPES)
    kinds = {part.kind for trial in found if isinstance(trial, NodeTrial) for part in trial.sketch.walk()}
    # Two have no kernel, and the last is part of an `OffloadTrial`.
    assert set(graph.Node.__subclasses__()) - kinds == {graph.Columns, graph.Input, ChosenExperts}


@pytest.mark.usefixtures("no_driver")
@pytest.mark.parametrize(
    ("operation", "spoil", "finding"),
    [
        ("dequantize", lambda values: np.nextafter(values, np.inf), "Dequantize gave wrong values"),
        ("matmul", lambda values: values * 1.05, "batch of 1 is off by"),
        ("matmul", lambda values: values * (np.nan if len(values) > 8 else 1), "batch of 12 is off by nan"),
        ("matmul", lambda values: values.no_such_thing, "It raised AttributeError"),
    ],
)
def test_a_broken_backend_is_reported_beside_the_others(monkeypatch, operation, spoil, finding):
    right = getattr(operations, operation)
    monkeypatch.setattr(operations, operation, lambda *arguments: spoil(right(*arguments)))
    result = run_cli("doctor")
    assert result.exit_code == 1
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("cpu        failed: "))
    assert finding in line
    assert "QUANTKIT_CPU=portable" in line
    assert "reference  works" in result.stdout
    assert "the cpu backend failed" in result.stderr.splitlines()[-1]


@pytest.mark.usefixtures("no_driver")
def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("QUANTKIT_CPU", "z80")
    assert only_check(doctor(status=1), "cpu").startswith("failed: QUANTKIT_CPU is 'z80'")


@pytest.mark.parametrize(
    ("work", "timeout", "message"),
    [
        (partial(os._exit, 3), 60, r"crashed \(exit status 3\)"),
        (partial(signal.raise_signal, signal.SIGTERM), 60, r"crashed \((SIGTERM|exit status 3)\)"),
        (partial(time.sleep, 60), 0.2, "no answer in 0.2 s"),
        (partial(int, "x"), 60, "raised ValueError: invalid literal"),
    ],
)
def test_work_that_dies_or_hangs_is_survived(work, timeout, message):
    with pytest.raises(isolation.CrashError, match=message):
        isolation.run_apart(work, timeout)


def test_work_apart_gives_its_own_error_and_keeps_off_stdout(capfd):
    with pytest.raises(DeviceError, match=r"^The GPU has capability 5\.2"):
        isolation.run_apart(partial(nvrtc.compiler_for, 52, 12090))
    assert isolation.run_apart(partial(os.write, 1, b"noise")) == 5
    assert capfd.readouterr() == ("", "noise")


def test_compiling_leaves_the_cache_warm_for_the_card(few_kernels, monkeypatch):
    report = doctor("--compile-for", "7.5, SM_70,75", "--compile-for", "12.0")
    assert report["compiled"] == {name: {"ok": 2, "failed": 0} for name in ("70", "75", "120")}
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", None)
    for capability in (70, 75, 120):
        for kernel in few_kernels:
            assert nvrtc.compiler_for(capability, 12090).image(kernel).startswith(b"\x7fELF")


def test_all_means_every_capability_in_the_catalog(few_kernels):
    del few_kernels[1:]
    assert list(doctor("--compile-for", "All")["compiled"]) == list(map(str, catalog.CAPABILITIES))


def test_an_unwritable_cache_is_warned_of_once(few_kernels, tmp_path):
    (tmp_path / "file").touch()
    result = run_cli("doctor", "--compile-for", "70,75", env={"QUANTKIT_CACHE": str(tmp_path / "file")})
    assert result.exit_code == 0
    assert result.stderr.count("Set QUANTKIT_CACHE to a writable folder") == 1


def test_a_kernel_that_does_not_compile_is_named(few_kernels):
    few_kernels.insert(0, CudaKernel("absent", 32))
    report = doctor("--compile-for", "80", status=1)
    assert report["compiled"] == {"80": {"ok": 2, "failed": 1}}
    assert "absent.cu" in report["compile_errors"]["80"]["absent()"]
    result = run_cli("doctor", "--compile-for", "80")
    assert "sm_80      2 kernels compiled, 1 failed (NVRTC 12.9)" in result.stdout
    assert "absent() did not compile for sm_80" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("words", ["", "volta", "8", "sm_90a", "60", "99"])
def test_a_wrong_capability_is_a_usage_error(words):
    result = run_cli("doctor", "--compile-for", words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "--compile-for" in result.stderr


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC to name")
def test_a_missing_nvrtc_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(nvrtc, "_load_all", lambda: ([], []))
    result = run_cli("doctor", "--compile-for", "70")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.endswith(f"Run: {nvrtc.INSTALL}\n")
