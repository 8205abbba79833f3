"""Asks the system which of Arm's optional instructions work. LLVM reports none of these on Linux."""

import ctypes
import sys
from dataclasses import dataclass

_AT_HWCAP, _AT_HWCAP2 = 16, 26


@dataclass(frozen=True)
class _Feature:
    linux: tuple[int, int]
    """An entry of the auxiliary vector, and a bit of it."""
    macos: str
    windows: tuple[int, ...]
    """Any of these. Older releases name i8mm only as a part of SVE."""


_FEATURES = {
    "lse": _Feature((_AT_HWCAP, 8), "hw.optional.armv8_1_atomics", (34,)),
    "dotprod": _Feature((_AT_HWCAP, 20), "hw.optional.arm.FEAT_DotProd", (43,)),
    "i8mm": _Feature((_AT_HWCAP2, 13), "hw.optional.arm.FEAT_I8MM", (66, 57)),
}


def arm_features(platform: str = sys.platform) -> frozenset[str]:
    """By LLVM's names. An unknown system has none, which is always safe."""
    found = {name for name, feature in _FEATURES.items() if _is_present(feature, platform)}
    if platform == "darwin":  # every Mac has these, but macOS 11 does not say so
        found |= {"lse", "dotprod"}
    return frozenset(found)


def _is_present(feature: _Feature, platform: str) -> bool:
    if platform == "win32":
        return any(map(ctypes.CDLL("kernel32").IsProcessorFeaturePresent, feature.windows))
    if platform == "darwin":
        answer, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        arguments = ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0)
        return ctypes.CDLL(None).sysctlbyname(feature.macos.encode(), *arguments) == 0 and answer.value != 0
    if platform in ("linux", "android"):
        (entry, bit), getauxval = feature.linux, ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        return bool(getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return False
