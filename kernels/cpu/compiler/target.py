"""The CPU that kernels are compiled for. An instruction it lacks would abort LLVM, so each is gated here."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from quantkit.errors import ArgumentError
from quantkit.forking import NO_FORK
from quantkit.kernels.cpu.compiler.arm_features import arm_features

_AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
_AMX = frozenset({"amx-tile", "amx-int8"})
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    """What the CPU's name implies but this machine, often a virtual one, has turned off."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx2(self) -> bool:
        return self.features >= _AVX2

    @property
    def has_avx512(self) -> bool:
        """Counted only with VNNI: without it, 256-bit code has the better byte instructions."""
        return self.features >= _AVX512

    @property
    def has_vbmi(self) -> bool:
        """Byte permutes across a whole vector, and a bit shuffle. They came with Ice Lake and Zen 4."""
        return self.has_avx512 and self.features >= {"avx512vbmi", "avx512bitalg"}

    @property
    def has_amx(self) -> bool:
        """The matrix unit of Xeons from Sapphire Rapids on."""
        return self.has_vbmi and self.features >= _AMX

    @property
    def has_bf16(self) -> bool:
        """Counted only on AMD, where its dot product has twice the rate of float32."""
        return self.has_avx512 and "avx512bf16" in self.features and self.cpu.startswith("znver")

    @property
    def has_vnni(self) -> bool:
        return self.has_avx512 or (self.has_avx2 and "avxvnni" in self.features)

    @property
    def has_sdot(self) -> bool:
        return self.is_arm and "dotprod" in self.features

    @property
    def has_i8mm(self) -> bool:
        return self.has_sdot and "i8mm" in self.features

    @property
    def lanes(self) -> int:
        """The 32-bit lanes of a vector, and so the rows of a tile."""
        return 16 if self.has_avx512 else 8

    @property
    def feature_string(self) -> str:
        return ",".join(
            [f"+{name}" for name in sorted(self.features)] + [f"-{n}" for n in sorted(self.absent)]
        )

    def __str__(self) -> str:
        paths = {"AMX": self.has_amx, "AVX-512 VBMI": self.has_vbmi, "AVX-512": self.has_avx512}
        paths |= {"AVX-VNNI": self.has_vnni, "AVX2": self.has_avx2}
        paths |= {"NEON i8mm": self.has_i8mm, "NEON dot product": self.has_sdot, "portable": True}
        return f"{self.cpu}, {next(name for name, present in paths.items() if present)}"


def current_target() -> Target:
    """The host, or as much of it as QUANTKIT_CPU allows."""
    return _target_named(os.environ.get("QUANTKIT_CPU") or "native")


@cache
def _target_named(name: str) -> Target:
    with NO_FORK:
        host = _host()
    choices = {"native": host, "portable": Target(host.triple, "generic")}
    if host.has_avx2:
        choices["avx2"] = Target(host.triple, "x86-64", _AVX2)
    if host.has_avx512:
        choices["avx512"] = Target(host.triple, "x86-64", _AVX512)
    if host.has_vbmi:
        choices["vbmi"] = Target(host.triple, host.cpu, host.features - _AMX, host.absent | _AMX)
    if host.has_sdot:
        choices["sdot"] = Target(host.triple, host.cpu, host.features - {"i8mm"})
    if name.lower() not in choices:
        raise ArgumentError(f"QUANTKIT_CPU is {name!r}. On this CPU, set it to one of: {', '.join(choices)}.")
    return choices[name.lower()]


def _host() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if Target(triple, cpu).is_arm:  # a core's name may imply what the system has turned off, or others lack
        return Target(triple, "generic", arm_features())
    try:
        flags = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system
        flags = {}
    present = {name for name, on in flags.items() if on}
    if present >= _AMX and not _amx_is_granted():
        present -= _AMX
    return Target(triple, cpu, frozenset(present), frozenset(flags.keys() - present))


def _amx_is_granted() -> bool:
    """Linux kills a process that uses the matrix registers without asking. One answer serves all threads."""
    if sys.platform != "linux":
        return False
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)
