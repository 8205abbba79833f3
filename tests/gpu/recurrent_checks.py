"""The recurrent kernels against `reference/recurrent.py`, on whatever is behind a `Gpu`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantkit.kernels.cuda import recurrent
from quantkit.kernels.cuda.recurrent import ConvShape, Runs, ScanShape
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows
from quantkit.reference import recurrent as reference
from quantkit.runtime.cache.step import NO_SLOT

Steps = Sequence[Sequence[tuple[int, int, int]]]
"""For each step, its runs as (rows, source slot, target slot)."""

SLOTS = 6
STEPS: Steps = (
    [(2, NO_SLOT, 0), (17, 0, 1), (18, 1, 2)],  # snapshots before, inside and after a chunk
    [
        (1, 2, 2),
        (1, 0, 3),
        (1, 0, 4),
        (1, NO_SLOT, 5),
    ],  # decoding in place, and two sequences from a snapshot
    [(1, 3, 0), (1, 0, 3), (6, 1, 1), (2, 2, 2)],  # the first returns to the slot that it began from
    [(1, slot, slot) for slot in range(SLOTS)],  # shows what each slot holds
)
EPSILON = 0.01  # large enough to count
_MARGIN = 3  # of columns around each input and the result, so that most rows are not aligned


def _check(
    gpu: Gpu,
    slot_bytes: int,
    state_shape: tuple[int, ...],
    width: int,
    draw: Callable[[int], list[Any]],
    launch: Callable[[Rows, Buffer, Runs, list[Rows]], Launch],
    token: Callable[..., Any],
    steps: Steps,
) -> None:
    state, slots = gpu.allocate(SLOTS * slot_bytes), {NO_SLOT: np.zeros(state_shape, np.float32)}
    for runs in steps:
        firsts = np.cumsum([0, *(run[0] for run in runs)])
        rows, inputs, want = int(firsts[-1]), [each.astype(np.float32) for each in draw(firsts[-1])], []
        for first, (count, source, target) in zip(firsts, runs, strict=False):
            slots[target] = slots[source].copy()
            want += [token(slots[target], *(x[row] for x in inputs)) for row in range(first, first + count)]
        tables, chain_count = recurrent.run_tables(np.column_stack([firsts[:-1], runs]))
        out, *sources = (
            _among_nans(gpu, x.reshape(rows, -1)) for x in (np.full((rows, width), np.nan), *inputs)
        )
        gpu.run([launch(out, state, Runs(gpu.upload(tables), rows, chain_count), sources)])
        got = gpu.download(out.buffer, (rows, out.stride), np.float32)
        assert np.isnan(got[:, width:]).all()
        scale = np.abs(want).max()
        np.testing.assert_allclose(got[:, :width], np.reshape(want, (rows, width)), rtol=0, atol=1e-5 * scale)


def _among_nans(gpu: Gpu, x: Any) -> Rows:
    padded = np.pad(x.astype(np.float32), ((0, 0), (0, _MARGIN)), constant_values=np.nan)
    return Rows(gpu.upload(padded), padded.shape[1])


def check_conv(gpu: Gpu, shape: ConvShape, steps: Steps = STEPS, *, is_plain: bool = False) -> None:
    """A plain one has neither bias nor SiLU."""
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((shape.width, shape.taps), np.float32)
    bias = rng.standard_normal(shape.width, np.float32)
    weights = gpu.upload(kernel), None if is_plain else gpu.upload(bias)

    def token(state: Any, x: Any) -> Any:
        y = reference.causal_conv(state, x, kernel)
        return y if is_plain else (y + bias) / (1 + np.exp(-y - bias))

    def launch(out: Rows, state: Buffer, runs: Runs, inputs: list[Rows]) -> Launch:
        return recurrent.causal_conv(shape, out, state, runs, inputs[0], *weights, silu=not is_plain)

    def draw(rows: int) -> list[Any]:
        return [rng.standard_normal((rows, shape.width))]

    _check(gpu, shape.slot_bytes, (shape.taps - 1, shape.width), shape.width, draw, launch, token, steps)


def check_scan(gpu: Gpu, name: str, shape: ScanShape, steps: Steps = STEPS) -> None:
    rng, heads = np.random.default_rng(0), np.arange(shape.heads)
    shared = heads % shape.key_heads if shape.tiled else heads // (shape.heads // shape.key_heads)
    a, d = rng.uniform([[-0.2], [-1.0]], [[0.0], [1.0]], (2, shape.heads)).astype(np.float32)
    vectors = gpu.upload(a), gpu.upload(d)

    def draw(rows: int) -> list[Any]:
        q, k = rng.standard_normal((2, rows, shape.key_heads, shape.key_size))
        v = rng.standard_normal((rows, shape.heads, shape.value_size))
        return [q, k, v, rng.uniform(0, 1, (rows, shape.heads)), rng.uniform(-0.1, 0, (rows, shape.heads))]

    def token(state: Any, q: Any, k: Any, v: Any, rate: Any, log_decay: Any) -> Any:
        if name == "delta_rule":
            return reference.delta_rule(state, q[shared], k[shared], v, log_decay, rate, EPSILON)
        return reference.mamba2(state, v, k[shared], q[shared], rate, a, d)

    def launch(out: Rows, state: Buffer, runs: Runs, inputs: list[Rows]) -> Launch:
        q, k, v, rate, log_decay = inputs
        if name == "delta_rule":
            return recurrent.delta_rule(shape, out, state, runs, (q, k, v), log_decay, rate, EPSILON)
        return recurrent.mamba2(shape, out, state, runs, (v, k, q), rate, *vectors)

    state_shape = shape.heads, shape.key_size, shape.value_size
    _check(gpu, shape.slot_bytes, state_shape, shape.heads * shape.value_size, draw, launch, token, steps)


def _scans(name: str, *, tiled: bool) -> dict[str, Callable[[Gpu], None]]:
    shapes = {
        "real-head": ScanShape(2, 1, 128, 64),
        "ragged": ScanShape(6, 2, 19, 35, tiled),
        "teams-of-16": ScanShape(1, 1, 250, 17),
        "largest": ScanShape(1, 1, recurrent.MAX_KEY_SIZE, 9),
    }
    return {label: partial(check_scan, name=name, shape=shape) for label, shape in shapes.items()}


RECURRENT_CHECKS: dict[str, dict[str, Callable[[Gpu], None]]] = {
    "causal_conv": {
        "ragged": partial(check_conv, shape=ConvShape(131, 4)),
        "plain": partial(check_conv, shape=ConvShape(64, 3), is_plain=True),
        "no-state": partial(check_conv, shape=ConvShape(5, 1)),
        "largest": partial(check_conv, shape=ConvShape(5, recurrent.MAX_TAPS)),
    },
    "delta_rule": _scans("delta_rule", tiled=True),
    "mamba2": _scans("mamba2", tiled=False),
}
