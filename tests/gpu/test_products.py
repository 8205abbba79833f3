"""What the cuda backend's matmuls do beyond the matrix's checks: fused inputs, addends and each schedule."""

import numpy as np
import pytest

from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda import gemm, products
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Rows
from quantkit.kernels.gpu.matrix import GPU_TYPES, Gate, Input, Norm, Shape
from quantkit.kernels.harness import gpu_backend
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from tests.gpu import ON_HARDWARE

UNTOUCHED = -7
WGMMA_TYPES = [ggml_type.name for ggml_type in GPU_TYPES if gemm.has_wgmma(ggml_type, 90)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def rows_of(gpu, values, margin):
    """A margin of one value leaves the rows aligned to 4 bytes only."""
    padded = np.pad(values, ((0, 0), (margin, 0)), constant_values=np.nan)
    return Rows(gpu.upload(padded).part(4 * margin), padded.shape[1])


def check_product(gpu, type_name, rows, given, meant, addend):
    """`meant` is what the input `given` comes to. The output's rows have a gap, which must stay as it is."""
    ggml_type, (tokens, columns) = type_named(type_name), meant.shape
    data = random_blocks(ggml_type, rows, columns, np.random.default_rng(0), deviation=3)
    matrix, w = (
        Choice("cuda", 0).open_gpu().matrix(data, Shape(ggml_type, rows, columns)),
        decode(data, ggml_type),
    )
    out = Rows(gpu.upload(np.full((tokens, rows + 1), UNTOUCHED, np.float32)), rows + 1)
    added = Rows(gpu.upload(addend), rows if len(addend) > 1 else 0)
    gpu.run(products.matmul(gpu, matrix, given, tokens, out, added, Workspace(gpu)))
    got = gpu.download(out.buffer, (tokens, rows + 1), np.float32)
    limit = gpu_backend("cuda").rounding(ggml_type, tokens).limit(meant, w)
    assert (np.abs(got[:, :rows] - addend - meant.astype(np.float64) @ w.T) <= limit).all()
    assert (got[:, rows] == UNTOUCHED).all()


@pytest.mark.parametrize(("tokens", "margin"), [(1, 0), (1, 1), (2, 4), (2, 3)])
@pytest.mark.parametrize(("type_name", "columns"), [("Q4_0", 1312), ("F16", 1101)])
@pytest.mark.parametrize("preparation", ["norm", "silu", "gelu"])
def test_the_gemv_prepares_its_input(use_gpu, preparation, type_name, columns, tokens, margin):
    gpu, x = use_gpu("cuda", 90), 3 * normal(tokens, columns)
    other = 2 * normal(tokens + 1, columns)[:tokens]
    exact, gate = x.astype(np.float64), other.astype(np.float64)
    if preparation == "norm":
        fused = {"norm": Norm(gpu.upload(other[0]), 0.5)}
        meant = exact / np.sqrt(np.mean(exact**2, axis=1, keepdims=True) + 0.5) * gate[0]
    else:
        fused = {"gate": Gate(rows_of(gpu, other, 2 * margin), gelu=preparation == "gelu")}
        gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        meant = exact * (gelu if preparation == "gelu" else gate / (1 + np.exp(-gate)))
    given = Input(rows_of(gpu, x, margin), scale=0.25, **fused)
    check_product(gpu, type_name, 31, given, meant / 4, normal(tokens, 31))


def test_a_fused_norm_that_overflows_gives_nan(use_gpu):
    gpu, q4_0 = use_gpu("cuda", 90), type_named("Q4_0")
    data, x = random_blocks(q4_0, 4, 64, np.random.default_rng(0)), np.full((1, 64), 1e30, np.float32)
    matrix, out = Choice("cuda", 0).open_gpu().matrix(data, Shape(q4_0, 4, 64)), Rows(gpu.allocate(16), 4)
    given = Input(rows_of(gpu, x, 0), norm=Norm(gpu.upload(normal(64)), 1e-5))
    gpu.run(products.matmul(gpu, matrix, given, 1, out, None, Workspace(gpu)))
    assert np.isnan(gpu.download(out.buffer, (4,), np.float32)).all()


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("batch", gemm.WGMMA_BATCHES)
@pytest.mark.parametrize("type_name", WGMMA_TYPES if ON_HARDWARE else ["Q4_0"])
def test_each_wgmma_schedule(use_gpu, monkeypatch, type_name, batch, splits):
    """Each block takes several units, laps its ring, and meets a second panel of tokens."""
    gpu, ggml_type = use_gpu("cuda", 90), type_named(type_name)
    x = normal(261, 512 + ggml_type.block_size)
    schedule = gemm.Schedule(gemm.wgmma_kernel(ggml_type, batch), batch, splits)
    monkeypatch.setattr(gemm, "wgmma_schedule", lambda *_: schedule)
    monkeypatch.setattr(gpu, "processors", 2)
    addend = normal(len(x) if splits == 1 else 1, 133)
    check_product(gpu, type_name, 133, Input(rows_of(gpu, x, splits - 1)), x, addend)


@pytest.mark.parametrize(("batch", "splits", "reverse"), [(64, 2, True), (128, 1, False)])
@pytest.mark.parametrize("type_name", WGMMA_TYPES if ON_HARDWARE else ["Q4_0"])
def test_wgmma_gathers_the_pairs_of_experts(use_gpu, monkeypatch, type_name, batch, splits, reverse):
    """Experts get several batches, none, one pair and a ragged batch, from two panels of tokens."""
    gpu, ggml_type, rng = (
        use_gpu("cuda", 90, reverse=reverse),
        type_named(type_name),
        np.random.default_rng(0),
    )
    x, rows = normal(261, 256 + ggml_type.block_size), 133
    data = random_blocks(ggml_type, 4 * rows, x.shape[1], rng).reshape(4, rows, -1)
    experts = rng.permutation(np.repeat(np.arange(4), [200, 0, 1, 60]))
    schedule = gemm.Schedule(gemm.wgmma_kernel(ggml_type, batch, grouped=True), batch, splits)
    monkeypatch.setattr(gemm, "wgmma_schedule", lambda *_: schedule)
    monkeypatch.setattr(gpu, "processors", 2)
    backend = gpu_backend("cuda")
    got, rounding = (
        backend.expert_matmul(x, data, ggml_type, experts[:, None]),
        backend.rounding(ggml_type, 261, 4),
    )
    assert not rounding.int8
    for expert in np.unique(experts):
        own, w = x[experts == expert], decode(data[expert], ggml_type)
        assert (
            np.abs(got[experts == expert, 0] - own.astype(np.float64) @ w.T) <= rounding.limit(own, w)
        ).all()


@pytest.mark.parametrize(("each", "batch"), [(31, None), (32, 64), (64, 128), (512, 128)])
def test_experts_take_wgmma_where_their_groups_are_large(use_gpu, each, batch):
    gpu, shape = (
        use_gpu("cuda", 90, emulated=True, processors=132),
        Shape(type_named("Q4_K"), 1536, 2048, 128),
    )
    takes_wgmma = gemm.takes_wgmma(gpu, shape, 128 * each)
    assert (gemm.wgmma_schedule(gpu, shape, 128 * each, True).batch if takes_wgmma else None) == batch


@pytest.mark.parametrize("tokens", [9, 40])
@pytest.mark.parametrize("columns", [96, 1120])
def test_the_gemm_adds_its_addend_once(use_gpu, tokens, columns):
    gpu, x = use_gpu("cuda", 75), normal(tokens, columns)
    check_product(gpu, "Q4_0", 35, Input(rows_of(gpu, x, 1)), x, normal(tokens, 35))
