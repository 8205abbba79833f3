"""What is particular to the Triton backend, in the interpreter. The correctness matrix has the rest."""

import gc

import numpy as np
import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Launch, Rows
from quantkit.kernels.gpu.matrix import Input, Matrix, Shape
from quantkit.kernels.triton import catalog, products
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import TYPES_BY_NAME

pytest.importorskip("triton")

from quantkit.kernels.triton import templates
from tests.gpu.emulator import EmulatorMissingError, emulated_gpu
from tests.gpu.triton_interpreter import interpreted_triton

F32, F16, Q8_0, IQ2_XS = (TYPES_BY_NAME[name] for name in ("F32", "F16", "Q8_0", "IQ2_XS"))


@pytest.fixture
def gpu():
    try:
        with emulated_gpu() as gpu, interpreted_triton():
            yield gpu
    except EmulatorMissingError as error:
        pytest.skip(str(error))


@pytest.fixture
def backend(gpu):
    return GpuBackend(gpu, products)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_product(got, x, weights, ggml_type, on_tensor_cores, addend=0.0):
    """Each operand that is rounded errs by half a unit in its last place, and float32 sums add theirs."""
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    rounding = {"F32": 0, "F16": 2**-11, "BF16": 2**-8}.get(ggml_type.name, 2**-7 + 2**-16) * on_tensor_cores
    limit = (rounding + (x.shape[1] + 2) * 2**-24) * (abs(x) @ abs(weights).T) + 2**-24 * abs(addend)
    assert (abs(got - (x @ weights.T + addend)) <= limit).all()


def total(gpu, partials, out, rows):
    gpu.run([Launch(catalog.TOTAL, 1, partials, rows, out, rows, None, 0, 1, rows, 1)])
    gpu.synchronize()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda gpu, good: total(gpu, gpu.allocate(36), good, 10), "reads bytes 0 to 40 of partials"),
        (lambda gpu, good: total(gpu, good, gpu.allocate(39), 10), "writes bytes 0 to 40 of out"),
        (lambda gpu, good: total(gpu, None, good, 10), "of a null pointer"),
        (lambda gpu, good: total(gpu, good.part(2), good, 9), "promised a multiple of 4"),
    ],
    ids=["read", "write", "null", "misaligned"],
)
def test_a_planted_bad_access_is_caught(gpu, fault, message, capfd):
    good = gpu.upload(np.ones(10, np.float32))
    total(gpu, good, good, 10)
    with pytest.raises(DeviceError):
        fault(gpu, good)
    assert message in capfd.readouterr().err


def test_an_access_that_lands_in_another_allocation_is_caught(gpu, capfd):
    first, second = gpu.allocate(40), gpu.allocate(40)
    stride = (second.address - first.address) // 4
    gpu.run([Launch(catalog.TOTAL, 1, first, stride, second, 10, None, 0, 1, 10, 2)])
    with pytest.raises(DeviceError):
        gpu.synchronize()
    assert "of partials, which has 40" in capfd.readouterr().err


def test_a_misaligned_vector_load_is_caught(gpu, monkeypatch, capfd):
    monkeypatch.setitem(templates.PARAMETERS, "weights", ("*u8", 4))
    matrix = Matrix(Shape(F32, 1, 64), gpu.allocate(1 << 14).part(4))
    gpu.run(products.dequantize(gpu, matrix, gpu.allocate(256), "f32"))
    with pytest.raises(DeviceError):
        gpu.synchronize()
    assert "An address is misaligned" in capfd.readouterr().err


def test_real_compiles_and_interpreted_launches_take_turns(backend, rng):
    data, kernel = random_blocks(Q8_0, 2, 64, rng), catalog.dequantize(Q8_0)
    before = kernel.compile(80).ptx
    np.testing.assert_array_equal(backend.dequantize(data, Q8_0), decode(data, Q8_0))
    assert kernel.compile(80).ptx == before


@pytest.mark.parametrize("tokens", [1, 5, 9, 65])
@pytest.mark.parametrize(
    ("ggml_type", "rows", "columns", "offset"),
    [
        pytest.param(Q8_0, 36, 96, 0, id="direct"),
        pytest.param(Q8_0, 36, 96, 1, id="misaligned"),
        pytest.param(F16, 33, 45, 0, id="ragged"),
        pytest.param(F16, 4, 1090, 0, id="split"),
    ],
)
def test_strided_rows_with_the_addend_in_place(gpu, backend, rng, ggml_type, rows, columns, offset, tokens):
    data = random_blocks(ggml_type, rows, columns, rng)
    x = np.full((tokens, columns + 4 + offset), np.nan, np.float32)
    x[:, offset:-4] = rng.standard_normal((tokens, columns))
    before = rng.standard_normal((tokens, rows + 4 + offset), np.float32)
    buffer = gpu.upload(before)
    inputs, out = (
        Rows(gpu.upload(x).part(4 * offset), x.shape[1]),
        Rows(buffer.part(4 * offset), rows + 4 + offset),
    )
    matrix = backend.matrix(data, Shape(ggml_type, rows, columns))
    launches = products.matmul(gpu, matrix, Input(inputs), tokens, out, out, Workspace(gpu))
    listed = catalog.kernels_for(ggml_type, "gemv" if tokens <= 8 else "gemm")
    assert all(launch.kernel in listed for launch in launches)
    if (columns, offset) == (96, 0):
        assert len(launches) == (1 if tokens <= 8 else 2)
    if columns > 1024:
        assert launches[-1].kernel == catalog.TOTAL
        assert launches[-1].arguments[-1] == 2
    gpu.run(launches)
    got, written = gpu.download(buffer, before.shape, np.float32), np.s_[:, offset:-4]
    assert_product(got[written], x[written], decode(data, ggml_type), ggml_type, tokens > 8, before[written])
    got[written] = before[written]
    np.testing.assert_array_equal(got, before)


@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize(
    ("name", "deviation"),
    [
        ("F16", 1e4),
        ("Q4_K", 1e6),
        *((name, size) for name in ("MXFP4", "Q8_K", "BF16", "F32") for size in (1e-20, 1e20)),
    ],
)
def test_nothing_overflows_or_vanishes(backend, rng, name, deviation, tokens):
    ggml_type = TYPES_BY_NAME[name]
    data = random_blocks(ggml_type, 4, 256, rng, deviation=deviation)
    x = rng.standard_normal((tokens, 256), np.float32)
    x[0, 7], x[1, :32], x[2] = 1e5, 3000, 1e-10 * x[2]
    assert_product(backend.matmul(x, data, ggml_type), x, decode(data, ggml_type), ggml_type, tokens > 8)


@pytest.mark.parametrize("tokens", [4, 9])
@pytest.mark.parametrize("ggml_type", [F16, Q8_0], ids=lambda ggml_type: ggml_type.name)
def test_a_token_of_nan_or_infinity_spoils_no_other(backend, rng, ggml_type, tokens):
    data, x = random_blocks(ggml_type, 4, 96, rng), rng.standard_normal((tokens, 96), np.float32)
    x[1] = 0
    clean = backend.matmul(x, data, ggml_type)
    x[0, 95], x[-1, 0] = np.nan, np.inf
    got = backend.matmul(x, data, ggml_type)
    np.testing.assert_array_equal(got[1:-1], clean[1:-1])
    assert not got[1].any()
    assert not np.isfinite(got[[0, -1]]).any()


@pytest.mark.parametrize(("tokens", "batch"), [(2, 1), (40, 32), (140, 128)])
@pytest.mark.parametrize(("ggml_type", "columns"), [(F16, 1030), (IQ2_XS, 256)], ids=["F16", "IQ2_XS"])
def test_experts_on_each_kernel(gpu, backend, rng, ggml_type, columns, tokens, batch, monkeypatch):
    data = random_blocks(ggml_type, 3 * 5, columns, rng).reshape(3, 5, -1)
    x = rng.standard_normal((tokens, columns), np.float32) * np.geomspace(1, 1e6, tokens, dtype="f4")[:, None]
    experts = rng.choice([0, 2], (tokens, 2))
    loaded, load = [], gpu.load
    monkeypatch.setattr(gpu, "load", lambda kernel: loaded.append(kernel) or load(kernel))
    got = backend.expert_matmul(x, data, ggml_type, experts)
    assert (catalog.gemm if batch > 1 else catalog.gemv)(ggml_type, batch) in loaded
    for expert in (0, 2):
        token, slot = np.nonzero(experts == expert)
        assert_product(got[token, slot], x[token], decode(data[expert], ggml_type), ggml_type, batch > 1)


@pytest.mark.parametrize("pairs", [1, 9])
def test_weights_beyond_4_gib(gpu, rng, pairs):
    """Only the last expert is written, so the rest takes no memory."""
    shape, one = Shape(F32, 32, 64, experts=600_000), Shape(F32, 32, 64)
    data, x = random_blocks(F32, 32, 64, rng), rng.standard_normal((pairs, 64), np.float32)
    matrix = Matrix(shape, gpu.allocate(shape.tiled_bytes))
    gpu.copy(
        matrix.data.part(matrix.data.size - one.tiled_bytes), GpuBackend(gpu, products).matrix(data, one).data
    )
    out = Rows(gpu.allocate(4 * 32 * pairs), 32)
    (*before, launch) = products.matmul(
        gpu, matrix, Input(Rows(gpu.upload(x), 64)), pairs, out, None, Workspace(gpu)
    )
    # More experts than can be grouped, so the routes are put in by hand.
    arguments = list(launch.arguments)
    if pairs == 1:
        arguments[8] = gpu.upload(np.int32([shape.experts - 1]))
    else:
        arguments[9:11] = (
            gpu.upload(np.arange(pairs, dtype="i4")),
            gpu.upload(np.int32([shape.experts - 1, 0, pairs])),
        )
    gpu.run([*before, Launch(launch.kernel, launch.blocks, *arguments)])
    assert matrix.data.size > 1 << 32
    assert_product(gpu.download(out.buffer, (pairs, 32), np.float32), x, decode(data, F32), F32, False)


def test_a_lookup_table_is_uploaded_once_and_freed_with_its_matrix(gpu):
    free, shape = gpu.memory()[0], Shape(IQ2_XS, 1, 256)
    matrix = Matrix(shape, gpu.allocate(shape.tiled_bytes))
    tables = {products.dequantize(gpu, matrix, None, "f32")[0].arguments[1].address for _ in range(2)}
    assert len(tables) == 1
    del matrix
    gc.collect()
    assert gpu.memory()[0] == free
