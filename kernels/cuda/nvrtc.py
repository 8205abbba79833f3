"""Finds the NVRTC from pip that serves a card and its driver, and compiles with it."""

import ctypes
import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from quantkit.errors import DeviceError
from quantkit.kernels.cache import cached_code
from quantkit.kernels.cuda.source import SOURCES, CudaKernel

OLDEST_CAPABILITY = 61
INSTALL = 'pip install "nvidia-cuda-nvrtc-cu12==12.9.*"'

_LOG = logging.getLogger("quantkit")
# Under site-packages/nvidia: CUDA 12 has a folder for each library, and CUDA 13 one for all.
_PATTERNS = ("*/lib/libnvrtc.so.[0-9]*", "*/bin/**/nvrtc64_*_0.dll")
_OPTIONS = ("--std=c++17", "--ptxas-options=-v")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    """Empty if only PTX was asked for."""
    ptx: bytes
    log: str
    """Has the counts of registers and spills."""


class Nvrtc:
    """Loaded by path: given two versions, NVIDIA's bindings take 13, which has no Pascal or Volta."""

    def __init__(self, path: Path) -> None:
        self.path = path
        for builtins in path.parent.glob("*nvrtc-builtins*"):  # NVRTC opens it by its bare name
            if ".alt" not in builtins.name:
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(path))
        major, minor, count = c_int(), c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self.version = (major.value, minor.value)
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        architectures = (c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(architectures)
        self.architectures: list[int] = list(architectures)

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    def compile(self, kernel: CudaKernel, architecture: int, *, only_ptx: bool = False) -> Compiled:
        program, names, texts = c_void_p(), *zip(*_sources().items(), strict=True)
        text, target = kernel.text().encode(), f"{'compute' if only_ptx else 'sm'}_{architecture}"
        self._library.nvrtcCreateProgram(
            byref(program), text, b"unit.cu", len(names), _strings(*texts), _strings(*names)
        )
        try:
            options = _strings(*(option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS)))
            failed = self._library.nvrtcCompileProgram(program, len(options), options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                cause = next((line for line in log.splitlines() if "error" in line), log.strip() or failed)
                raise DeviceError(f"{self} could not compile {kernel} for {target}: {cause}. Try: {INSTALL}")
            return Compiled(self._output(program, "CUBIN"), self._output(program, "PTX"), log)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        if size.value:
            getattr(self._library, f"nvrtcGet{what}")(program, content)
        return content.raw


@dataclass(frozen=True)
class Compiler:
    nvrtc: Nvrtc
    architecture: int
    only_ptx: bool
    """The card is of another generation than `architecture`, so the driver finishes the compiling."""

    def image(self, kernel: CudaKernel) -> bytes:
        def build() -> bytes:
            compiled = self.nvrtc.compile(kernel, self.architecture, only_ptx=self.only_ptx)
            return compiled.ptx if self.only_ptx else compiled.cubin

        identity = (
            _source_digest(),
            kernel.text(),
            self.nvrtc.version,
            self.architecture,
            self.only_ptx,
            _OPTIONS,
        )
        return cached_code(kernel.name, identity, f"this GPU (sm_{self.architecture}, {self.nvrtc})", build)


def compiler_for(capability: int, driver_version: int) -> Compiler:
    """QUANTKIT_CUDA_CAPABILITY asks for an older card's code, which is how that is tried on a newer one."""
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(
            f"The GPU has capability {capability / 10:.1f}, and kernels need 6.1. Use --device cpu."
        )
    if driver_version < 12000:
        raise DeviceError("The NVIDIA driver is too old for CUDA 12. Install driver 525 or newer.")
    asked = os.environ.get("QUANTKIT_CUDA_CAPABILITY") or str(capability)
    if (
        not asked.replace(".", "").isdecimal()
        or not OLDEST_CAPABILITY <= int(asked.replace(".", "")) <= capability
    ):
        raise DeviceError(
            f"QUANTKIT_CUDA_CAPABILITY is {asked!r}. Set it from {OLDEST_CAPABILITY} to {capability}."
        )
    choices = list(_choices(int(asked.replace(".", "")), capability, driver_version))
    if not choices:
        found = ", ".join(map(str, installed())) or "no NVRTC"
        raise DeviceError(
            f"Found {found}, which cannot compile for capability {capability / 10:.1f} under a driver for "
            f"CUDA {driver_version // 1000}.{driver_version % 1000 // 10}. Run: {INSTALL}"
        )
    return max(
        choices, key=lambda choice: (choice.architecture, -choice.nvrtc.version[0])
    )


def _choices(wanted: int, capability: int, driver_version: int) -> Iterator[Compiler]:
    """A cubin runs on later cards of its generation, under any driver of its major CUDA version or later.
    PTX runs on any later card, but needs a driver as new as the compiler."""
    for nvrtc in installed():
        major, minor = nvrtc.version
        for architecture in nvrtc.architectures:
            only_ptx = architecture // 10 != capability // 10
            driver_runs_it = 12000 <= 1000 * major + 10 * minor * only_ptx <= driver_version
            if driver_runs_it and OLDEST_CAPABILITY <= architecture <= wanted:
                yield Compiler(nvrtc, architecture, only_ptx)


@cache
def installed() -> list[Nvrtc]:
    paths = {
        path.resolve() for entry in sys.path for p in _PATTERNS for path in Path(entry, "nvidia").glob(p)
    }
    found = []
    for path in sorted(paths):
        try:
            found.append(Nvrtc(path))
        except (OSError, AttributeError) as error:
            _LOG.warning("%s does not load (%s). Reinstall it: %s", path, error, INSTALL)
    return found


def _strings(*texts: bytes) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*texts)


@cache
def _sources() -> dict[bytes, bytes]:
    """Handed over in memory, so that the install folder's path may hold any letter."""
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


@cache
def _source_digest() -> str:
    return hashlib.sha256(repr(_sources()).encode()).hexdigest()
