"""The backends of the kernel matrix, and how close each must come."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels import dispatch
from quantkit.kernels.backends import Choice
from quantkit.kernels.cpu.compiler.memory import float_rows
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.kernels.cuda import gemm
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.matrix import FEW_TOKENS, Shape
from quantkit.reference.types import GGMLType

Array = NDArray[Any]

_AVX2_BOUNDS = {"IQ4_XS": (134, 248), **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"), (254, 504))}
AMX_BY_256 = [
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"),
]


@dataclass(frozen=True)
class Rounding:
    """What a matmul rounds, and so how far each result may be from the exact one."""

    int8: bool = False
    """Activations, in steps of 1/127 of the largest in their group."""
    bits: tuple[int, ...] = ()
    """The significant bits kept, for each operand that is rounded to a narrower float."""
    bounds: tuple[int, int] | None = None
    """Steps grow to keep within these the sum of neighbours, and the sizes of every other pair of 16."""
    group: int = 32
    """How many activations share a step."""

    def int8_steps(self, x: Array) -> Array:
        pairs = x.astype(np.float64).reshape(len(x), -1, self.group // 16, 4, 2, 2)
        sizes = [np.abs(pairs) / 127]
        if self.bounds:
            pair, eight = self.bounds
            sizes += [np.abs(pairs.sum(axis=5)) / pair, np.abs(pairs).sum(axis=(3, 5)) / eight]
        largest = np.max([each.reshape(*pairs.shape[:2], -1).max(axis=2) for each in sizes], axis=0)
        return np.repeat(largest, self.group, axis=1)

    def limit(self, x: Array, w: Array, *, independent: bool = True) -> Array:
        """Rounding to a step s errs by s / 2 at most, with a deviation of s / sqrt(12).

        Independent errors get six deviations of their sum; others, the worst case. Each float32 addition is
        an independent rounding of a sum that is no larger than the terms' total size.
        """
        steps = [self.int8_steps(x)] if self.int8 else []
        x, w = np.abs(x, dtype=np.float64), np.abs(w, dtype=np.float64)
        steps += [x * 2.0 ** (1 - bits) for bits in self.bits]
        step = np.array(steps).reshape(-1, *x.shape)
        rounding = 6 * np.sqrt(np.sum(step**2, 0) @ w.T**2 / 12) if independent else np.sum(step, 0) @ w.T / 2
        return np.asarray(rounding + 6 * np.sqrt((x.shape[1] + 4) / 12) * 2.0**-23 * x @ w.T)


@dataclass(frozen=True)
class Backend:
    dequantize: Callable[[Array, GGMLType], Array]
    matmul: Callable[[Array, Array, GGMLType], Array]
    gather: Callable[[Array, Array, GGMLType], Array]
    rounding: Callable[..., Rounding]
    """For a type and a number of tokens, or of pairs and then of experts."""
    dequantize_to: Callable[[Array, GGMLType, str], Array] | None = None
    expert_matmul: Callable[[Array, Array, GGMLType, Array], Array] | None = None


def _cpu_rounding(ggml_type: GGMLType, tokens: int) -> Rounding:
    target, name = current_target(), ggml_type.name
    bounds = _AVX2_BOUNDS.get(name) if target.has_avx2 and not target.has_vnni else None
    bits = (8,) if name == "BF16" and target.has_bf16 else ()
    group = 256 if target.has_amx and name in AMX_BY_256 else 32
    return Rounding(ggml_type.is_quantized, bits, bounds, group)


def _cuda_rounding(gpu: Gpu, ggml_type: GGMLType, tokens: int, experts: int = 1) -> Rounding:
    if gemm.takes_wgmma(gpu, Shape(ggml_type, 1, 256, experts), tokens):
        return Rounding(bits=(8, 8) if ggml_type.is_quantized else (8,))
    bits = {"F16": (11,), "F8_E4M3": (11,), "BF16": (8,), "F32": (21, 21)}.get(ggml_type.name, ())
    return Rounding(ggml_type.is_quantized, bits if tokens > FEW_TOKENS else ())


def _triton_rounding(ggml_type: GGMLType, tokens: int, experts: int = 1) -> Rounding:
    """Quantized weights and their activations both become bf16. F32 is multiplied as pairs of TF32."""
    bits = {"F16": (11,), "F8_E4M3": (8,), "BF16": (8,), "F32": (21, 21)}.get(ggml_type.name, (8, 8))
    return Rounding(bits=bits if tokens > FEW_TOKENS else ())


def _dequantize(backend: str, data: Array, ggml_type: GGMLType, device: str = "cpu") -> Array:
    return np.asarray(dispatch.dequantize(data, ggml_type.name, backend, device))


def _matmul(backend: str, x: Array, data: Array, ggml_type: GGMLType, device: str = "cpu") -> Array:
    return np.asarray(dispatch.matmul(x, data, ggml_type.name, backend, device))


def reference_backend() -> Backend:
    def gather(numbers: Array, data: Array, ggml_type: GGMLType) -> Array:
        return _dequantize("reference", data[numbers], ggml_type)

    return Backend(
        partial(_dequantize, "reference"), partial(_matmul, "reference"), gather, lambda *_: Rounding()
    )


def cpu_backend(*, tiled: bool) -> Backend:
    def matrix_of(data: Array, ggml_type: GGMLType) -> Matrix:
        return Matrix.of(data, ggml_type).repacked(threads=2) if tiled else Matrix.of(data, ggml_type)

    def tiled_matmul(x: Array, data: Array, ggml_type: GGMLType) -> Array:
        return multiply(x, matrix_of(data, ggml_type))

    def gather(numbers: Array, data: Array, ggml_type: GGMLType) -> Array:
        matrix = matrix_of(data, ggml_type)
        out = float_rows(len(numbers), matrix.columns)
        run_once(matrix.gather(out, numbers), len(numbers), threads=2)
        return out[:, : matrix.columns]

    matmul = tiled_matmul if tiled else partial(_matmul, "cpu")
    return Backend(partial(_dequantize, "cpu"), matmul, gather, _cpu_rounding)


def gpu_backend(name: str, ordinal: int = 0) -> Backend:
    choice = Choice(name, ordinal)
    kernels = choice.open_gpu()
    return Backend(
        partial(_dequantize, name, device=choice.device),
        partial(_matmul, name, device=choice.device),
        kernels.gather,
        partial(_cuda_rounding, kernels.gpu) if name == "cuda" else _triton_rounding,
        kernels.dequantize,
        kernels.expert_matmul,
    )
