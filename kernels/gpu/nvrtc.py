"""Finds the NVRTC from pip that serves a card and its driver, and compiles with it."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from quantkit.errors import ArgumentError, DeviceError
from quantkit.kernels.common.cache import cached_code

OLDEST_CAPABILITY = 61
INSTALL = 'pip install "nvidia-cuda-nvrtc-cu12==12.9.*"'
INSTALL_13 = 'pip install --upgrade "nvidia-cuda-nvrtc==13.*"'

# What the wheels compile for, so that a remedy can name one that is not installed.
_KNOWN_TO_12_9 = (61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121)
_KNOWN_TO_13 = (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121)
_TEGRA = (62, 72, 87, 88, 101, 110)

_LOG = logging.getLogger("quantkit")
# Under site-packages/nvidia: CUDA 12 has a folder for each library, and CUDA 13 one for all.
_PATTERNS = ("*/lib/libnvrtc.so.[0-9]*", "*/bin/**/nvrtc64_*_0.dll")
_INCLUDE = re.compile(rb'#\s*include\s*"([^"]+)"')
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")


class Source(Protocol):
    """A translation unit of CUDA C++."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path:
        """Holds all that it includes."""

    def text(self) -> str: ...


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
        self._library.nvrtcGetErrorString.restype = c_char_p
        # From 12.9 on, NVRTC keeps a second copy of each result in the driver's cache.
        self.options = (*_OPTIONS, "--no-cache") if self.version >= (12, 9) else _OPTIONS

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    def compile(self, kernel: Source, architecture: int, *, only_ptx: bool = False) -> Compiled:
        program, headers = c_void_p(), included(kernel.folder, kernel.text())
        # 9.0's own instructions need the suffix, and then the code runs on no other capability.
        suffix = "a" if kernel.name.endswith("wgmma") else ""
        text, target = kernel.text().encode(), f"{'compute' if only_ptx else 'sm'}_{architecture}{suffix}"
        options = _strings(*(option.encode() for option in (f"--gpu-architecture={target}", *self.options)))
        status = self._library.nvrtcCreateProgram(
            byref(program), text, b"unit.cu", len(headers), _strings(*headers.values()), _strings(*headers)
        )
        try:
            status = status or self._library.nvrtcCompileProgram(program, len(options), options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                name = self._library.nvrtcGetErrorString(status).decode()
                cause = next((line for line in log.splitlines() if "error" in line), name).rstrip(". ")
                remedy = self._remedy(name)
                raise DeviceError(f"{self} could not compile {kernel} for {target}: {cause}. {remedy}")
            return Compiled(self._output(program, "CUBIN"), self._output(program, "PTX"), log)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _remedy(self, status: str) -> str:
        if status == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":  # its second library is missing
            return f"Run: {_reinstall(self.path)}"
        if self.version != (12, 9):
            return f"Kernels are tested with NVRTC 12.9. Run: {INSTALL}"
        return "Reinstall quantkit. If it fails again, report it and use --device cpu."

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

    def image(self, kernel: Source) -> bytes:
        def build() -> bytes:
            compiled = self.nvrtc.compile(kernel, self.architecture, only_ptx=self.only_ptx)
            return compiled.ptx if self.only_ptx else compiled.cubin

        identity = (
            included(kernel.folder, kernel.text()),
            kernel.text(),
            self.nvrtc.version,
            self.architecture,
            self.only_ptx,
            self.nvrtc.options,
        )
        return cached_code(kernel.name, identity, f"this GPU (sm_{self.architecture}, {self.nvrtc})", build)


def parse_capability(text: str) -> int | None:
    """7.5, 75 and sm_75 are all 75."""
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text.strip().lower())
    return int(match[1] + match[2]) if match else None


def compiler_for(capability: int, driver_version: int) -> Compiler:
    """QUANTKIT_CUDA_CAPABILITY asks for an older card's code, which is how that is tried on a newer one."""
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(
            f"The GPU has capability {capability / 10:.1f}, and kernels need 6.1. Use --device cpu."
        )
    if driver_version < 12000:
        raise DeviceError("The NVIDIA driver is too old for CUDA 12. Install driver 525 or newer.")
    asked = os.environ.get("QUANTKIT_CUDA_CAPABILITY", "").strip()
    wanted = parse_capability(asked) if asked else capability
    if wanted is None or not OLDEST_CAPABILITY <= wanted <= capability:
        raise DeviceError(
            f"QUANTKIT_CUDA_CAPABILITY is {asked!r}. Set it from {OLDEST_CAPABILITY} to {capability}, "
            "or unset it."
        )

    def targets(version: tuple[int, int], architectures: Iterable[int]) -> list[tuple[int, bool]]:
        return list(_targets(version, (a for a in architectures if a <= wanted), capability, driver_version))

    choices = [Compiler(n, *target) for n in installed() for target in targets(n.version, n.architectures)]
    if choices:
        return max(choices, key=_preference)
    failure = (
        f"{_found()} cannot compile for capability {wanted / 10:.1f} under a driver for "
        f"CUDA {cuda_name(driver_version)}."
        if installed()
        else "NVRTC, which compiles the GPU kernels, is not installed."
    )
    if targets((12, 9), _KNOWN_TO_12_9):
        raise DeviceError(f"{failure} Run: {_install_12_9()}")
    # Only PTX would run on this card, and the driver is too old to read 12.9's.
    remedy = "Install driver 575 or newer"
    if all(nvrtc.version != (12, 9) for nvrtc in installed()):
        remedy += f", and run: {_install_12_9()}"
    if wanted < capability:
        remedy = f"Unset QUANTKIT_CUDA_CAPABILITY. Or: {remedy}"
    raise DeviceError(f"{failure} {remedy}")


def cubin_compiler(capability: int) -> Compiler:
    """The one that `compiler_for` gives on such a card, so that what it caches is found there."""
    choices = [Compiler(n, capability, False) for n in installed() if capability in n.architectures]
    choices = [choice for choice in choices if choice.nvrtc.version >= (12, 0)]
    if choices and capability >= OLDEST_CAPABILITY:
        return max(choices, key=_preference)
    if capability not in (known := sorted({*_KNOWN_TO_12_9, *_KNOWN_TO_13})):
        raise ArgumentError(
            f"There are no kernels for capability {capability / 10:.1f}. Use {', '.join(map(str, known))}."
        )
    if sys.platform == "darwin":
        raise DeviceError("NVRTC is not made for macOS. Compile on Linux or Windows.")
    failure = f"{_found()} cannot compile" if installed() else "NVRTC is not installed, and is needed"
    remedy = _install_12_9() if capability in _KNOWN_TO_12_9 else INSTALL_13
    raise DeviceError(f"{failure} for capability {capability / 10:.1f}. Run: {remedy}")


def cuda_name(driver_version: int) -> str:
    return f"{driver_version // 1000}.{driver_version % 1000 // 10}"


def _targets(
    version: tuple[int, int], architectures: Iterable[int], capability: int, driver_version: int
) -> Iterator[tuple[int, bool]]:
    """Each architecture whose code runs on the card, and whether only its PTX does.

    A cubin runs on later cards of its generation, Tegra's aside, under any driver of its major CUDA version
    or later. PTX runs on any later card, but needs a driver as new as the compiler.
    """
    major, minor = version
    for architecture in architectures:
        is_exact = architecture == capability
        if architecture >= OLDEST_CAPABILITY and (is_exact or architecture not in _TEGRA):
            only_ptx = not is_exact and (architecture // 10 != capability // 10 or capability in _TEGRA)
            if 12000 <= 1000 * major + 10 * minor * only_ptx <= driver_version:
                yield architecture, only_ptx


def _preference(choice: Compiler) -> tuple[int, int, int]:
    """The nearest architecture, then CUDA 12, whose cubins run under more drivers, then the newest."""
    major, minor = choice.nvrtc.version
    return choice.architecture, -major, minor


def _found() -> str:
    return " and ".join(map(str, installed()))


def _install_12_9() -> str:
    """pip leaves a damaged wheel alone unless it is forced."""
    broken = [path for path in _load_all()[1] if not _is_cuda_13(path)]
    return _reinstall(broken[0]) if broken else INSTALL


def _reinstall(path: Path) -> str:
    command = INSTALL_13 if _is_cuda_13(path) else INSTALL
    return command.replace("install", "install --force-reinstall")


def _is_cuda_13(path: Path) -> bool:
    return path.name.startswith(("libnvrtc.so.13", "nvrtc64_13"))


def installed() -> list[Nvrtc]:
    return _load_all()[0]


def libraries_in(folders: Iterable[str]) -> list[Path]:
    return sorted({path.resolve() for f in folders for p in _PATTERNS for path in Path(f, "nvidia").glob(p)})


@cache
def _load_all() -> tuple[list[Nvrtc], list[Path]]:
    """Those that load, and those that do not."""
    loaded, broken = [], []
    for path in libraries_in(sys.path):
        try:
            loaded.append(Nvrtc(path))
        except (OSError, AttributeError) as error:
            _LOG.warning("%s does not load (%s). Run: %s", path, error, _reinstall(path))
            broken.append(path)
    return sorted(loaded, key=lambda nvrtc: nvrtc.version), broken


def _strings(*texts: bytes) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*texts)


def included(folder: Path, text: str) -> dict[bytes, bytes]:
    """The files that `text` includes, directly or not, under any #if.

    NVRTC is given no others, so none that the cache's key leaves out can change the code. They are handed
    over in memory, so that the install folder's path may hold any letter.
    """
    sources, found, unread = _sources(folder), {}, [text.encode()]
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name in sources and name not in found:
                found[name] = sources[name]
                unread.append(sources[name])
    return found


@cache
def _sources(folder: Path) -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in folder.glob("*.cu*")}
