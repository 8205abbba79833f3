"""What a machine has, and which backends work on it. Whatever loads native code runs in its own process."""

import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from quantkit.errors import DeviceError, DeviceMemoryError, Error
from quantkit.kernels.backends import GPU_BACKENDS, HOST_BACKENDS, Backend, Choice
from quantkit.kernels.common.isolation import CrashError, run_apart
from quantkit.kernels.cpu.parallel.machine import available_memory, usable_cores
from quantkit.kernels.gpu import nvrtc
from quantkit.kernels.gpu.driver import DriverCallError
from quantkit.kernels.gpu.gpu import open_driver, open_gpu
from quantkit.kernels.gpu.paths import paths_text
from quantkit.kernels.proof import UnfitGpuError, forget_verdicts, prove
from quantkit.kernels.trials import Trial
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import TYPES_BY_NAME

_PACKAGES = ("quantkit", "numpy", "llvmlite", "triton", "torch")
_FEATURES = ("avx", "avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "dotprod", "i8mm")
_TOKENS = (1, 12)  # a GEMV and a GEMM
# Rounding 32 normal activations to int8 costs about 2.3 / 127 / sqrt(12) = 0.5% of the product.
_MOST_ERROR = 0.02

_REMEDIES = {
    "reference": "Run: pip install --force-reinstall numpy gguf",
    "cpu": "Set QUANTKIT_CPU=portable. If that fails too, run: pip install --force-reinstall llvmlite",
    "triton": "Use --backend cuda.",
    "cuda": "Check in nvidia-smi that the GPU is free and healthy, update the driver, or use --device cpu.",
}


@dataclass
class Cpu:
    name: str
    cores: int
    threads: int
    memory_bytes: int
    free_bytes: int
    features: list[str] = field(default_factory=list)
    kernels: str | None = None
    """The CPU that kernels are compiled for, and the instructions that they use."""


@dataclass
class Card:
    device: str
    name: str = "unknown"
    capability: str = "unknown"
    memory_bytes: int | None = None
    free_bytes: int | None = None


@dataclass(frozen=True)
class Check:
    device: str | None
    status: Literal["works", "limited", "unavailable", "failed"]
    """Limited: it works without some paths. Unavailable: something is missing. Failed: it should work."""
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    cpu: Cpu
    gpus: list[Card]
    versions: dict[str, str | None]
    backends: dict[str, list[Check]]


def diagnose(trials: Sequence[Trial], advance: Callable[[int, int], None]) -> Diagnosis:
    """Each GPU backend takes the trials, on each card."""

    def check(choice: Choice, done: int) -> Check:
        def show(passed: int, count: int) -> None:
            advance(done * count + passed, len(choices) * count)

        show(0, len(trials))
        try:
            found = run_apart(partial(_check, choice))
            if choice.ordinal is None or found.status != "works":
                return found
            return _after_trials(choice, trials, found, show)
        except CrashError as error:
            return Check(choice.device, "failed", f"{error} {_REMEDIES[choice.backend]}")
        except Error as error:
            return Check(choice.device, "failed", str(error))

    cpu = _cpu()
    with suppress(Error):  # the cpu backend's check then says why
        cpu.features, cpu.kernels = run_apart(_cpu_target)
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    versions |= {"driver_cuda": None, "nvrtc": None}
    with suppress(Error):
        versions["nvrtc"] = run_apart(_nvrtc_versions)
    cards: list[Card] = []
    no_gpu = Check(None, "unavailable", "The driver sees no GPU. Check that nvidia-smi lists one.")
    try:
        versions["driver_cuda"], cards = run_apart(_gpus)
    except CrashError as error:
        no_gpu = Check(None, "failed", f"The NVIDIA driver did not start. {error} {_REMEDIES['cuda']}")
    except Error as error:
        no_gpu = Check(None, "unavailable", str(error))

    backends: dict[str, list[Check]] = {name: [] for name in HOST_BACKENDS}
    backends |= {name: [] if cards else [no_gpu] for name in sorted(GPU_BACKENDS)}
    choices = [Choice(name) for name in HOST_BACKENDS]
    choices += [Choice(name, ordinal) for name in sorted(GPU_BACKENDS) for ordinal in range(len(cards))]
    for done, choice in enumerate(choices):
        backends[choice.backend].append(check(choice, done))
    return Diagnosis(cpu, cards, versions, backends)


def _after_trials(
    choice: Choice, trials: Sequence[Trial], passed: Check, advance: Callable[[int, int], None]
) -> Check:
    """Models' verdicts go too: the card may have been mended, or have failed, since."""
    forget_verdicts(choice)
    remedy = _REMEDIES[choice.backend]
    try:
        proof = prove(choice, trials, advance)
    except UnfitGpuError as error:
        return Check(choice.device, "failed", f"Against the CPU, {error.finding}. {remedy}")
    except DriverCallError as error:
        return Check(choice.device, "failed", f"{_finding(error)} {remedy}")
    if not proof.avoided:
        return passed
    finding = f"Against the CPU, {'; '.join(proof.findings)}. It passes without {paths_text(proof.avoided)}"
    return Check(choice.device, "limited", f"{finding}, and so runs that way. Update the driver.")


def _check(choice: Choice) -> Check:
    """A GPU is only opened here."""
    backend = None
    try:
        backend = choice.open()
        fault = _fault_of(backend, choice.backend == "reference") if choice.ordinal is None else None
    except DeviceMemoryError as error:
        return Check(choice.device, "failed", str(error))
    except DriverCallError as error:
        fault = _finding(error)
    except DeviceError as error:
        return Check(choice.device, "unavailable" if backend is None else "failed", str(error))
    if fault:
        return Check(choice.device, "failed", f"{fault} {_REMEDIES[choice.backend]}")
    detail = "dequantize and matmul are right" if choice.ordinal is None else "every path matches the CPU"
    if choice.backend == "cuda":
        compiler = open_gpu(choice.ordinal or 0).compiler
        detail += f" ({'compute' if compiler.only_ptx else 'sm'}_{compiler.architecture}, {compiler.nvrtc})"
    return Check(choice.device, "works", detail)


def _finding(error: DriverCallError) -> str:
    """Without the remedy, which is to run doctor."""
    return str(error).partition(" Run `quantkit doctor`")[0]


def _fault_of(backend: Backend, is_reference: bool) -> str | None:
    ggml_type, rng = TYPES_BY_NAME["Q4_K"], np.random.default_rng(0)
    data = random_blocks(ggml_type, 67, 512, rng)
    if is_reference:
        import gguf

        weights = gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_K)
    else:
        weights = decode(data, ggml_type)
    if not np.array_equal(backend.dequantize(data, ggml_type), weights):
        return "Dequantize gave wrong values."
    for tokens in _TOKENS:
        x = rng.standard_normal((tokens, weights.shape[1]), dtype=np.float32)
        want = x.astype(np.float64) @ weights.T
        error = np.linalg.norm(backend.matmul(x, data, ggml_type) - want) / np.linalg.norm(want)
        if not error <= _MOST_ERROR:
            return (
                f"Matmul with a batch of {tokens} is off by {error:.0%}, and the limit is {_MOST_ERROR:.0%}."
            )
    return None


def _cpu() -> Cpu:
    total = psutil.virtual_memory().total
    return Cpu(cpu_name(), usable_cores(), psutil.cpu_count() or 1, total, available_memory())


def cpu_name() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        for line in Path("/proc/cpuinfo").read_bytes().decode(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _cpu_target() -> tuple[list[str], str]:
    from quantkit.kernels.cpu.compiler.target import current_target

    target = current_target()
    return [name for name in _FEATURES if name in target.features], str(target)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _nvrtc_versions() -> str | None:
    return ", ".join(".".join(map(str, found.version)) for found in nvrtc.installed()) or None


def _gpus() -> tuple[str, list[Card]]:
    driver, cards = open_driver(), []
    for ordinal in range(driver.device_count):
        card = Card(f"cuda:{ordinal}")
        with suppress(DeviceError):  # a lost, full or busy card: its checks then say why
            gpu = open_gpu(ordinal)
            card.name, card.capability = gpu.name, f"{gpu.capability / 10:.1f}"
            card.free_bytes, card.memory_bytes = gpu.memory()
        cards.append(card)
    return nvrtc.cuda_name(driver.cuda_version), cards
