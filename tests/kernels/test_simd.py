"""The vector primitives, on each instruction set."""

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.jit import kernel
from quantkit.kernels.cpu.parallel.program import run_once


@kernel("out")
def apply(job, out, values, *, name):
    out[job.index * 16] = getattr(simd, name)(values.load(job.index * 16, 16))


def applied(name, values, dtype):
    out = np.empty(len(values), dtype)
    run_once(apply(out, values, name=name), len(values) // 16, threads=1)
    return out


def test_every_half_converts(cpu):
    halves = np.arange(1 << 16).astype(np.uint16)
    np.testing.assert_array_equal(applied("from_half", halves, np.float32), halves.view(np.float16))


def test_halves_round_to_even_and_saturate(cpu):
    exact = np.arange(0x7C00).astype(np.uint16).view(np.float16).astype(np.float32)
    ties = (exact + np.append(exact[1:], np.float32(65536))) / 2
    special = np.resize(np.array([np.inf, np.nan, 1e5, 1e-30], np.float32), 16)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special])
    values = np.concatenate([values, -values])
    want = np.clip(values, -65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(applied("to_half", values, np.uint16).view(np.float16), want)


def test_exp(cpu):
    values = np.linspace(-64, 88, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(
        applied("exp", values, np.float32), np.exp(values.astype(np.float64)), rtol=2.4e-7
    )
    edges = np.resize(np.array([0, -65, -np.inf, np.nan], np.float32), 16)
    np.testing.assert_array_equal(applied("exp", edges, np.float32)[:4], [1, 0, 0, np.nan])
