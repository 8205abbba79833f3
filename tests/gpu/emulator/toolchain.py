"""Builds the device process and the kernels' libraries with g++, into build/emulator."""

import hashlib
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock

from quantkit.kernels.cuda.source import CudaKernel

NATIVE = Path(__file__).resolve().parent / "src"
BUILD = NATIVE.parents[3] / "build" / "emulator"

_COMMON = ("-std=c++17", "-march=x86-64-v3", "-g1", "-pipe", "-fno-exceptions", "-fno-strict-aliasing")
_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
_KERNEL = (
    *_COMMON,
    *_SANITIZERS,
    # A null or wild pointer faults anyway, and these checks are slow to build.
    "-fno-sanitize=null,pointer-overflow,object-size,vptr",
    "-fno-sanitize-address-use-after-scope",
    "-fsanitize-sections=.bss.shared",
    "-O1",
    "-fexpensive-optimizations",  # has the pass that fuses a * b + c, as NVRTC does
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",  # or a kernel named like a function of libc would call that
    "-fPIC",
    "-shared",
    "-nostdlib",  # the device process has the libraries
)


class EmulatorMissingError(Exception):
    """This machine cannot run the emulator."""


class BuildError(Exception):
    """g++ refused a source."""


@cache
def device_program() -> Path:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise EmulatorMissingError("the GPU emulator needs Linux on x86-64")
    if not {"avx2", "bmi2", "f16c", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        raise EmulatorMissingError("the GPU emulator needs a CPU with AVX2")
    if not shutil.which("g++"):
        raise EmulatorMissingError("the GPU emulator needs g++, which is not on PATH")
    if int(_gxx("-dumpversion").split(".")[0]) < 11:
        raise EmulatorMissingError("the GPU emulator needs g++ 11 or newer")
    for library in ("libasan.so", "libubsan.so"):
        if not Path(_gxx(f"-print-file-name={library}").strip()).is_absolute():
            raise EmulatorMissingError(f"the GPU emulator needs g++'s {library}, which is not installed")
    identity = _digest(_COMMON, _SANITIZERS, _contents(NATIVE), Path(__file__).read_bytes())
    return _cached(BUILD / f"device-{identity}", _build_device)


def _build_device(target: Path) -> None:
    objects = [target.with_name(f"{name}.o") for name in ("scheduler", "memory", "mma", "mbarrier", "wgmma")]
    for path in objects:
        _gxx(*_COMMON, "-O3", "-c", NATIVE / f"{path.stem}.cpp", "-o", path)
    # Older ASan crashes at random in a position-independent program, where addresses have 32 random bits.
    linking = ("-no-pie", "-rdynamic", "-Wl,--no-as-needed", "-ldl", "-lm")
    _gxx(*_COMMON, *_SANITIZERS, "-O1", NATIVE / "device.cpp", *objects, *linking, "-o", target)


def kernel_library(kernel: CudaKernel, architecture: int, sources: Path) -> Path:
    """Beside it is the preprocessed source, `.ii`, whose lines are those that reports name."""
    return _kernel_library(kernel, architecture, sources, _digest(_contents(sources)))


@cache
def _kernel_library(kernel: CudaKernel, architecture: int, sources: Path, _version: str) -> Path:
    options = ("-std=c++17", "-DQK_EMULATED", f"-D__CUDA_ARCH__={10 * architecture}", "-I", sources)
    unit = f"{kernel.text()}EMULATOR_EXPORT({kernel.name})\n"
    text = _gxx("-E", "-P", *options, "-include", NATIVE / "shim.h", "-x", "c++", "-", stdin=unit)
    library = BUILD / f"{kernel.name}-{_digest(_KERNEL, text)}.so"

    def build(target: Path) -> None:
        library.with_suffix(".ii").write_text(text, encoding="utf-8")
        _gxx(*_KERNEL, library.with_suffix(".ii"), "-o", target)

    return _cached(library, build)


def _cached(path: Path, build: Callable[[Path], None]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            if not path.exists():
                build(Path(folder, path.name))
                Path(folder, path.name).replace(path)
    return path


def _gxx(*arguments: str | Path, stdin: str = "") -> str:
    done = subprocess.run(["g++", *arguments], input=stdin, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise BuildError(done.stderr[:6000])
    return done.stdout


def _contents(folder: Path) -> list[tuple[str, bytes]]:
    return [(path.name, path.read_bytes()) for path in sorted(folder.iterdir()) if path.is_file()]


@cache
def _compiler_version() -> str:
    return _gxx("--version")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((_compiler_version(), parts)).encode()).hexdigest()[:20]
