"""The IQ1, IQ2 and IQ3 encoders: their nearest points against brute force, and their error against ggml's."""

import ctypes

import numpy as np
import pytest

from quantkit.kernels.cpu.compiler.jit import kernel
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.encode import lattices
from quantkit.kernels.cpu.encode.lanes import Blocks, Column, splat
from quantkit.kernels.cpu.encode.lattice_nearest import INDEX_SHIFT, Grid
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.quantizer import quantize
from quantkit.reference.codebooks import grid
from quantkit.reference.decode import decode
from quantkit.reference.types import type_named
from tests.sampling import only

every_type = pytest.mark.parametrize("name", lattices.ENCODERS)

ONES = np.ones(512, np.float32)


def weights(rows=48):
    """Heavy tails and uneven columns, as in a model."""
    rng = np.random.default_rng(0)
    return (0.02 * rng.standard_t(8, (rows, 512)) * rng.lognormal(0, 0.2, 512)).astype(np.float32)


def uneven(sigma):
    return np.random.default_rng(1).lognormal(0, sigma, 512).astype(np.float32)


def restored(values, name, importance=ONES):
    return decode(quantize(values, name, importance), type_named(name)).astype(np.float64)


@kernel("out")
def find_nearest(job, out, targets, importance, *, ggml_type):
    points = Grid(Blocks(ggml_type, out, job.scratch, True))
    rows = [
        [Column(array)[job.index * points.dimensions + axis] for axis in range(points.dimensions)]
        for array in (targets, importance)
    ]
    first = points.nearest(*rows, splat(points.smallest, np.int32))
    Column(out)[job.index] = points.nearest(*rows, first) >> INDEX_SHIFT


@pytest.mark.parametrize("name", ["IQ1_S", "IQ3_XXS"])
def test_the_nearest_point_is_found(cpu, name):
    points, rng = grid(name).astype(np.float32), np.random.default_rng(0)
    shape = (16, points.shape[1], current_target().lanes)
    targets = rng.uniform(points.min() - 1, points.max() + 1, shape).astype(np.float32)
    importance = rng.lognormal(0, 1, shape).astype(np.float32)
    found = np.empty(shape[0] * shape[2], np.int32)
    run_once(find_nearest(found, targets.ravel(), importance.ravel(), ggml_type=type_named(name)), 16, 1)
    errors = (importance[..., None] * (targets[..., None] - points.T[:, None]) ** 2).sum(axis=1)
    errors = errors.reshape(len(found), -1)
    # Each of two points sums up to eight costs, each rounded by up to 1/500 of the error.
    assert (errors[np.arange(len(found)), found] <= errors.min(axis=1) * (1 + 16 / 500)).all()


# ggml takes seconds to build the tables of the other types.
@pytest.mark.parametrize("name", only(["IQ2_XXS", "IQ3_XXS", "IQ3_S"], lattices.ENCODERS))
@pytest.mark.parametrize("sigma", [0, 1, 3], ids=["even", "uneven", "outliers"])
def test_the_error_is_below_ggmls(llama_cpp, name, sigma):
    values, importance, ggml_type = weights(), uneven(sigma), type_named(name)
    theirs = np.empty((len(values), ggml_type.row_bytes(512)), np.uint8)
    source, target, columns = (ctypes.c_void_p(array.ctypes.data) for array in (values, theirs, importance))
    ctypes.CDLL(str(llama_cpp.library("ggml-base"))).ggml_quantize_chunk(
        ggml_type.id, source, target, *map(ctypes.c_int64, (0, *values.shape)), columns
    )
    ours = (importance * (restored(values, name, importance) - values) ** 2).sum()
    assert ours < (importance * (decode(theirs, ggml_type) - values) ** 2).sum()


@every_type
def test_weights_shrink_far_less_than_by_least_squares(name):
    values = weights()
    found, energy = restored(values, name), (values**2).sum()
    # Least squares shrinks them by exactly the relative error.
    assert abs(1 - (found * values).sum() / energy) < 0.65 * ((found - values) ** 2).sum() / energy


@every_type
def test_a_block_does_not_depend_on_its_neighbours(name):
    values, importance = weights(21), uneven(1)
    values[3], values[7] = 0, 1e4
    together = quantize(values, name, importance)
    np.testing.assert_array_equal(together, [quantize(row, name, importance) for row in values])


@every_type
def test_odd_blocks_are_no_worse_than_zeros(name):
    spike, one_group = np.zeros((2, 512), np.float32)
    spike[::256], one_group[32:64] = -1, 1
    shapes = np.stack([ONES, -ONES, spike, one_group, 10 * weights(1)[0]])
    values = np.concatenate([shapes * np.float32(size) for size in (0, 1e-42, 1e-20, 1e-7, 1e-4, 1, 1e5)])
    errors = ((restored(values, name) - values) ** 2).sum(axis=1)
    energies = (values.astype(np.float64) ** 2).sum(axis=1)
    assert (errors <= energies * 1.000001).all()
    # IQ2 has no zero: beside a 43, the other 31 values of the group are at least 8, which loses 52 %.
    limits = np.resize([0.3, 0.3, 0.55 if name.startswith("IQ2") else 0.3, 0.3, 0.3], len(values))
    assert (errors < limits * energies)[np.abs(values).max(axis=1) > 1e-3].all()


@every_type
def test_zero_importance_does_no_harm(name):
    values = weights(8)
    even = restored(values, name)
    np.testing.assert_array_equal(restored(values, name, 0 * ONES), even)
    counted = np.arange(512) % 3 > 0
    partial = restored(values, name, counted.astype(np.float32))
    assert ((partial - values)[:, counted] ** 2).sum() < ((even - values)[:, counted] ** 2).sum()
    assert np.abs(partial).max() < 2 * np.abs(values).max()


@pytest.mark.slow
def test_every_cpu_gives_about_the_same_error(cpu, monkeypatch):
    name, values, importance = "IQ2_XXS", weights(), uneven(1)
    masked = restored(values, name, importance)
    monkeypatch.setenv("QUANTKIT_CPU", "native")
    errors = [(importance * (x - values) ** 2).sum() for x in (masked, restored(values, name, importance))]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
