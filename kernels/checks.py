"""What every backend's kernels must do, for one type: against the reference decoders and float64 products."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.harness import Backend, Rounding
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType

Check = Callable[[Backend, GGMLType], None]


def _weights(
    ggml_type: GGMLType, rows: int, least_columns: int, seed: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """An odd number of blocks. A deviation of 3 keeps the integer types from being mostly zero."""
    columns = (-(-least_columns // ggml_type.block_size) | 1) * ggml_type.block_size
    data = random_blocks(ggml_type, rows, columns, np.random.default_rng(seed), deviation=3)
    return data, decode(data, ggml_type)


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def _require(holds: object, failure: str) -> None:
    """`python -O` would skip an assert statement."""
    if not holds:
        raise AssertionError(failure)


def _assert_floats(got: NDArray[Any], shape: tuple[int, ...]) -> None:
    _require((got.dtype, got.shape) == (np.dtype(np.float32), shape), f"gave {got.dtype} {got.shape}")


def _assert_same_bits(got: NDArray[Any], want: NDArray[Any]) -> None:
    _assert_floats(got, want.shape)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    got_bits, want_bits = (np.where(np.isnan(x), 0, x.view(np.uint32)) for x in (got, want))
    np.testing.assert_array_equal(got_bits, want_bits)


def _assert_product(
    got: NDArray[Any], x: NDArray[Any], w: NDArray[Any], rounding: Rounding, *, independent: bool = True
) -> None:
    _assert_floats(got, (len(x), len(w)))
    error, limit = np.abs(got - x.astype(np.float64) @ w.T), rounding.limit(x, w, independent=independent)
    wrong = ~(error <= limit)
    _require(
        not wrong.any(),
        f"{len(x)} x {w.shape}: errors {error[wrong][:3]} pass their limits {limit[wrong][:3]}",
    )


def dequantize_is_exact(backend: Backend, ggml_type: GGMLType) -> None:
    for rows, columns in [(1, 1), (3, 150), (67, 1000)]:
        data, want = _weights(ggml_type, rows, columns, seed=0)
        _assert_same_bits(backend.dequantize(data, ggml_type), want)


def dequantize_is_exact_for_any_bytes(backend: Backend, ggml_type: GGMLType) -> None:
    """Subnormal, infinite and NaN scales included; and the 16-bit outputs, where a backend has them."""
    size = (12_000 // ggml_type.block_size | 1) * ggml_type.block_bytes
    data = np.random.default_rng(1).integers(0, 256, (2, 3, size), dtype=np.uint8)
    want = decode(data, ggml_type)
    _assert_same_bits(backend.dequantize(data, ggml_type), want)
    if backend.dequantize_to is None:
        return
    with np.errstate(all="ignore"):
        halves = backend.dequantize_to(data, ggml_type, "f16").view(np.float16).astype(np.float32)
        _assert_same_bits(halves, want.astype(np.float16).astype(np.float32))
        step = 2.0 ** (np.maximum(np.frexp(want)[1], -125) - 8.0)  # bf16 has 8 significant bits
        brains = (backend.dequantize_to(data, ggml_type, "bf16").astype(np.uint32) << 16).view(np.float32)
        _assert_same_bits(brains, (np.rint(want / step) * step).astype(np.float32))


def gather_is_exact(backend: Backend, ggml_type: GGMLType) -> None:
    data, want = _weights(ggml_type, 35, 300, seed=2)
    numbers = np.array([34, 0, 17, 17, 8, 31])
    _assert_same_bits(backend.gather(numbers, data, ggml_type), want[numbers])


def _products(*shapes: tuple[int, int, int]) -> Check:
    def matmul_matches_float64(backend: Backend, ggml_type: GGMLType) -> None:
        for tokens, rows, columns in shapes:
            data, w = _weights(ggml_type, rows, columns, seed=3)
            x = _normal(tokens, w.shape[1])
            _assert_product(backend.matmul(x, data, ggml_type), x, w, backend.rounding(ggml_type, tokens))

    return matmul_matches_float64


def _hard_activations(tokens: int) -> list[Check]:
    def nothing_is_lost_when_activations_fit_int8(backend: Backend, ggml_type: GGMLType) -> None:
        """This shows errors that the rounding of activations would hide."""
        data, w = _weights(ggml_type, 40, 96, seed=4)
        x = np.random.default_rng(4).integers(-127, 128, (tokens, w.shape[1])).astype(np.float32)
        rounding = replace(backend.rounding(ggml_type, tokens), int8=False)
        if rounding.bounds:
            x = np.trunc(x / 8)
            x[:, 1::32] = 0
        x[:, ::32] = 127
        _assert_product(backend.matmul(x, data, ggml_type), x, w, rounding)

    def the_largest_products_do_not_saturate(backend: Backend, ggml_type: GGMLType) -> None:
        """Each row meets activations of full size and of its own signs, and then of one sign."""
        data, w = _weights(ggml_type, tokens, 64, seed=5)
        rounding = replace(backend.rounding(ggml_type, tokens), int8=False)
        for x in (np.where(w < 0, np.float32(-1), np.float32(1)), np.ones_like(w), -np.ones_like(w)):
            _assert_product(backend.matmul(x, data, ggml_type), x, w, rounding, independent=False)

    def large_and_tiny_activations_survive(backend: Backend, ggml_type: GGMLType) -> None:
        """Both a sum of 32 x 3000 and a value of 1e5 are beyond float16, and 1e-12 is under it."""
        data, w = _weights(ggml_type, 40, 64, seed=6)
        large, tiny = _normal(tokens, w.shape[1]), _normal(tokens, w.shape[1]) * np.float32(1e-12)
        large[:, :32], large[:, 40] = 3000, 1e5
        rounding = backend.rounding(ggml_type, tokens)
        _assert_product(backend.matmul(large, data, ggml_type), large, w, rounding, independent=False)
        _assert_product(backend.matmul(tiny, data, ggml_type), tiny, w, rounding)

    def a_bad_activation_spoils_its_own_row_only(backend: Backend, ggml_type: GGMLType) -> None:
        data, w = _weights(ggml_type, 5, 64, seed=7)
        x = np.ones((max(tokens, 5), w.shape[1]), np.float32)
        x[0, 3], x[1, -1], x[2], x[3] = np.nan, np.inf, 0, 1e-44
        got = backend.matmul(x, data, ggml_type)
        _require(not np.isfinite(got[:2]).any(), "a NaN or an infinity was lost")
        _require(np.abs(got[2:4]).max() < 1e-38, "zeros did not give zeros")
        _assert_product(got[4:], x[4:], w, backend.rounding(ggml_type, tokens), independent=False)

    return [
        nothing_is_lost_when_activations_fit_int8,
        the_largest_products_do_not_saturate,
        large_and_tiny_activations_survive,
        a_bad_activation_spoils_its_own_row_only,
    ]


def experts_match_float64(backend: Backend, ggml_type: GGMLType) -> None:
    """Few pairs, then enough to be grouped: one expert gets none, and another more than a batch."""
    assert backend.expert_matmul is not None
    data, w = _weights(ggml_type, 3 * 37, 96, seed=8)
    data, w = data.reshape(3, 37, -1), w.reshape(3, 37, -1)
    for tokens, shares_input in [(2, True), (2, False), (13, False), (55, True)]:
        experts = np.random.default_rng(tokens).choice([0, 2], (tokens, 2), p=[0.25, 0.75])
        x = _normal(tokens, w.shape[2]) if shares_input else _normal(tokens, 2, w.shape[2])
        got = backend.expert_matmul(x, data, ggml_type, experts)
        inputs = np.broadcast_to(x.reshape(tokens, -1, w.shape[2]), (tokens, 2, w.shape[2]))
        for expert in np.unique(experts):
            chosen = experts == expert
            rounding = backend.rounding(ggml_type, experts.size, len(data))
            _assert_product(got[chosen], inputs[chosen], w[expert], rounding)


# Shapes are (tokens, rows, columns). They leave every tile, batch and chunk ragged, lie on both sides of each
# change of kernel, and are wide enough once to be cut into panels on the CPU and into splits on the GPU.
CHECKS: dict[str, list[Check]] = {
    "dequantize": [dequantize_is_exact, dequantize_is_exact_for_any_bytes],
    "gather": [gather_is_exact],
    "gemv": [_products((1, 67, 2700), (2, 33, 1), (3, 40, 100), (8, 20, 1100)), *_hard_activations(1)],
    "gemm": [_products((9, 130, 100), (17, 35, 1700), (135, 3, 64)), *_hard_activations(33)],
    "experts": [experts_match_float64],
}
