"""A sample of the GPU matrix, with each type, operation and code path. `python -m bench.matrix` runs all."""

import shutil
from itertools import product

import numpy as np
import pytest

import quantkit
from quantkit.kernels.backends import Choice
from quantkit.kernels.checks import CHECKS
from quantkit.kernels.cuda.source import SOURCES
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Rows
from quantkit.kernels.gpu.matrix import GPU_TYPES, Input, Matrix, Shape
from quantkit.kernels.harness import gpu_backend
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import PLAIN_TYPES, type_named
from tests.sampling import only, sampled

BACKENDS = ["cuda", "triton"]
# Between them: with and without an offset, one scale and two, short blocks and long, and each plain type.
EVERY_SHAPE_OF_GROUP = ["Q4_0", "Q4_K", "Q2_K", "Q6_K", "F32", "F16", "BF16"]


def check(name, operation, ggml_type):
    for one in CHECKS[operation]:
        one(gpu_backend(name), ggml_type)


def cells():
    """Dequantizing proves the type's unpack function. The other operations are templates, and take turns."""
    for name, (turn, ggml_type) in product(BACKENDS, enumerate(GPU_TYPES)):
        for operation in ["dequantize", list(CHECKS)[1 + turn % 4]]:
            keep = operation == "dequantize" or name == BACKENDS[turn // 4 % 2]
            yield sampled(name, operation, ggml_type, keep=keep, id=f"{name}-{ggml_type.name}-{operation}")


@pytest.mark.parametrize(("name", "operation", "ggml_type"), list(cells()))
def test_each_type(use_gpu, name, operation, ggml_type):
    use_gpu(name, reverse=bool(GPU_TYPES.index(ggml_type) % 3))
    check(name, operation, ggml_type)


@pytest.mark.parametrize(
    ("capability", "type_name"),
    [
        sampled(*case, keep=number % 2 == 0)
        for number, case in enumerate(
            [*product([61, 70, 75, 90], EVERY_SHAPE_OF_GROUP), (70, "F8_E4M3"), (75, "F8_E4M3")]
        )
    ],
)
def test_each_cuda_gemm(use_gpu, capability, type_name):
    use_gpu("cuda", capability, reverse=len(type_name) % 2 == 0)
    for operation in ("gemm", "experts"):
        check("cuda", operation, type_named(type_name))


@pytest.mark.parametrize("type_name", only(["Q4_K", "F16"], ["Q4_1", "Q5_1", "Q4_K", "Q5_K", "IQ1_S", "F16"]))
@pytest.mark.parametrize(("name", "capability"), [("cuda", 70), ("triton", None)])
def test_1e5_on_both_sides_of_each_change_of_kernel(use_gpu, name, capability, type_name):
    use_gpu(name, capability)
    backend, ggml_type, rng = gpu_backend(name), type_named(type_name), np.random.default_rng(0)
    data, x = random_blocks(ggml_type, 8, 256, rng), rng.standard_normal((65, 256), dtype=np.float32)
    x[:, :32], x[:, 40] = 3000, 1e5
    w = decode(data, ggml_type)
    for tokens in (1, 8, 9, 32, 33, 64, 65):
        limit = backend.rounding(ggml_type, tokens).limit(x[:tokens], w, independent=False)
        assert (
            np.abs(backend.matmul(x[:tokens], data, ggml_type) - x[:tokens].astype(float) @ w.T) <= limit
        ).all()


@pytest.mark.parametrize("name", only(["cuda"], BACKENDS))
def test_more_pairs_than_a_grid_has_rows(use_gpu, name):
    use_gpu(name)
    backend, q8_0, rng = gpu_backend(name), type_named("Q8_0"), np.random.default_rng(1)
    data, x = random_blocks(q8_0, 16 * 4, 32, rng), rng.standard_normal((8192, 32), dtype=np.float32)
    experts, w = rng.integers(16, size=(8192, 8)), decode(data, q8_0)
    got = backend.expert_matmul(x, data.reshape(16, 4, -1), q8_0, experts)
    chosen = np.arange(8192)[:, None], experts
    want, limit = (
        every.reshape(8192, 16, 4)[chosen] for every in (x @ w.T, backend.rounding(q8_0, 8192).limit(x, w))
    )
    assert (np.abs(got - want) <= limit).all()


@pytest.mark.parametrize("name", BACKENDS)
def test_the_last_expert_of_more_than_4_gb(use_gpu, name):
    gpu, q8_0, rng = use_gpu(name), type_named("Q8_0"), np.random.default_rng(2)
    backend, shape = Choice(name, 0).open_gpu(), Shape(q8_0, 2048, 7168, experts=300)
    data, x = random_blocks(q8_0, 2048, 7168, rng), rng.standard_normal((1, 7168), dtype=np.float32)
    whole, last = (
        gpu.allocate(shape.tiled_bytes),
        backend.matrix(data, Shape(q8_0, 2048, 7168)),
    )
    assert whole.size - last.data.size > 1 << 32
    gpu.copy(whole.part(whole.size - last.data.size), last.data)
    numbers = gpu.upload(np.array([300 * 2048 - 1], np.int32))
    out, tall = Rows(gpu.allocate(4 * 7168), 7168), Matrix(Shape(q8_0, 300 * 2048, 7168), whole)
    gpu.run(backend.kernels.gather(gpu, tall, numbers, 1, out))
    np.testing.assert_array_equal(gpu.download(out.buffer, (7168,), np.float32), decode(data[-1], q8_0))
    # The same bytes as thin experts keep the work small, at the same offsets.
    thin = Shape(q8_0, 32, 7168, experts=300 * 64)
    out, experts = Rows(gpu.allocate(4 * 32), 32), gpu.upload(np.array([thin.experts - 1], np.int32))
    inputs = Input(Rows(gpu.upload(x), 7168))
    gpu.run(
        backend.kernels.expert_matmul(gpu, Matrix(thin, whole), inputs, experts, 1, 1, out, Workspace(gpu))
    )
    w = decode(data[-32:], q8_0)
    error = np.abs(gpu.download(out.buffer, (1, 32), np.float32) - x @ w.T)
    assert (error <= gpu_backend(name).rounding(q8_0, 1).limit(x, w)).all()


@pytest.mark.parametrize("ggml_type", PLAIN_TYPES[4:], ids=lambda ggml_type: ggml_type.name)
def test_types_without_gpu_kernels_go_as_f32(use_gpu, ggml_type):
    use_gpu()
    for operation in ("dequantize", "gemv"):
        check("cuda", operation, ggml_type)


def test_weights_are_uploaded_in_pieces(use_gpu, monkeypatch):
    use_gpu()
    monkeypatch.setattr("quantkit.kernels.cuda.upload._PIECE_BYTES", 1)
    monkeypatch.setattr("quantkit.kernels.cuda.arrays._VALUES_PER_PASS", 4096)
    for operation in ("dequantize", "gemv", "experts"):
        check("cuda", operation, type_named("MXFP4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "capability", "operation"),
    [
        ("tiles.cuh", "start + 32 * p + lane", "(start + 2) + 32 * p + lane", 80, "gemv"),
        ("gemv.cu", "if (own_row < rows)", "if (own_row <= rows)", 80, "gemv"),
        ("gemm.cu", "min(tile_index, tiles - 1)", "tile_index", 80, "gemm"),
        ("gemm.cu", "    wait_for_copies();", "", 80, "gemm"),
        ("gemm.cu", "#endif\n        __syncthreads();", "#endif", 75, "gemm"),
        ("sums_mma.cuh", "a[0][0], a[0][1], a[LAST][0]", "a[0][0], a[LAST][0], a[0][1]", 80, "gemm"),
        ("sums_volta.cuh", "(i & 5) + (lane_id() & 2)", "(i & 6) + (lane_id() & 1)", 70, "gemm"),
        ("wgmma.cu", "barrier_wait(ring.full + ring.index, ring.lap);", "", 90, "gemm"),
        ("wgmma.cu", "^ row % 8) * 16", "^ row % 4) * 16", 90, "gemm"),
        ("reduce.cu", "start_kernel();", "", 90, "gemm"),
        ("unpack_k_quants.cuh", "early + 6", "early + 5", 80, "dequantize"),
    ],
)
def test_a_planted_bug_fails(use_gpu, tmp_path, file, right, wrong, capability, operation):
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    text = (sources / file).read_text("utf-8")
    assert text.count(right) == 1
    (sources / file).write_text(text.replace(right, wrong), "utf-8")
    use_gpu("cuda", capability, emulated=True, sources=sources)
    with pytest.raises((AssertionError, quantkit.errors.DeviceError)):
        check("cuda", operation, type_named("Q4_K"))
