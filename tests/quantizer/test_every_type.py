"""What every quantized type's encoder must do."""

import logging

import numpy as np
import pytest

from bench.encoders import Ggml
from quantkit.errors import NumericError
from quantkit.kernels.cpu.encode import ENCODERS, lattices
from quantkit.quantizer import encoders
from quantkit.quantizer.encoders import encode
from quantkit.reference.decode import decode
from quantkit.reference.types import QUANTIZED_TYPES, type_named
from tests.cpus import require_cpu

SCALAR_TYPES = [t for t in QUANTIZED_TYPES if t.name not in lattices.ENCODERS]
IMPORTANCE = np.random.default_rng(1).lognormal(0, 1, 768).astype(np.float32)
every_type = pytest.mark.parametrize("ggml_type", QUANTIZED_TYPES, ids=lambda t: t.name)


def normal(rows):
    return np.random.default_rng(0).standard_normal((rows, 768), dtype=np.float32) * 0.02


def error(values, data, ggml_type, importance):
    return (np.square(decode(data, ggml_type) - values) * (1 if importance is None else importance)).sum()


@every_type
def test_extreme_blocks_stay_finite(ggml_type):
    limit = ENCODERS[ggml_type.name].largest * 0.999 if ggml_type.name in ("Q8_0", "Q4_0") else 3.4e38
    ones, rng = np.ones(768), np.random.default_rng(2)
    shapes = np.array([ones, -ones, np.arange(768) % 97 == 0, rng.uniform(-1, 1, 768), rng.random(768)])
    sizes = np.minimum([0, *10.0 ** np.arange(-45, 39), 3.4e38], limit)
    values = (sizes[:, None, None] * shapes).astype(np.float32)
    for importance in (IMPORTANCE, 0 * IMPORTANCE, (10 ** rng.uniform(-40, 38, 768)).astype(np.float32)):
        got = decode(encode(values, ggml_type, importance), ggml_type)
        assert np.isfinite(got).all()
        assert not got[0].any()


@every_type
def test_nan_is_refused(ggml_type):
    for row in (0, -1):  # among whole vectors of blocks, and in the rest
        values = normal(7)
        values[row, -1] = np.nan
        with pytest.raises(NumericError, match="NaN or infinity"):
            encode(values, ggml_type, IMPORTANCE)


@every_type
def test_bytes_depend_on_neither_threads_nor_other_rows(ggml_type):
    values = normal(181)
    want = encode(values, ggml_type, IMPORTANCE)
    np.testing.assert_array_equal(encode(values, ggml_type, IMPORTANCE, threads=3), want)
    np.testing.assert_array_equal(encode(values[171:174], ggml_type, IMPORTANCE), want[171:174])


@pytest.mark.parametrize("ggml_type", SCALAR_TYPES, ids=lambda t: t.name)
@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["plain", "weighted"])
def test_error_is_no_higher_than_ggmls(llama_cpp, ggml_type, importance):
    ggml, values = Ggml(llama_cpp.library("ggml-base")), normal(64)
    if not ggml.has(ggml_type):
        pytest.skip(f"this libggml is older than {ggml_type.name}")
    ours, theirs = (
        error(values, f(values, ggml_type, importance), ggml_type, importance) for f in (encode, ggml.encode)
    )
    assert ours <= theirs * (1 + 1e-6)  # where both choose the same, sums may round apart


@pytest.mark.parametrize("cpu", ["avx2", "portable"])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "IQ4_XS", "NVFP4"])
def test_other_cpus_are_as_exact(monkeypatch, cpu, name):
    values, ggml_type = normal(16), type_named(name)
    want = error(values, encode(values, ggml_type, IMPORTANCE), ggml_type, IMPORTANCE)
    monkeypatch.setenv("QUANTKIT_CPU", cpu)
    require_cpu()
    got = error(values, encode(values, ggml_type, IMPORTANCE), ggml_type, IMPORTANCE)
    assert got == pytest.approx(want, rel=2e-3)


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q2_0", "MXFP4", "NVFP4"])
def test_ternary_weights_are_kept_exactly(name):
    values = np.random.default_rng(0).integers(-1, 2, (8, 768)).astype(np.float32) * 0.375
    np.testing.assert_array_equal(
        decode(encode(values, type_named(name), IMPORTANCE), type_named(name)), values
    )


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ4_NL"])
def test_weights_do_not_shrink(name):
    values, ggml_type = normal(64), type_named(name)
    got = decode(encode(values, ggml_type, np.ones(768, np.float32)), ggml_type)
    assert (got * values).sum() / np.square(values).sum() == pytest.approx(1, abs=3e-3)


def test_stored_sums_match_the_codes():
    q8_k, q8_1 = (
        encode(normal(4), t, IMPORTANCE).reshape(-1).view(t.layout) for t in map(type_named, ["Q8_K", "Q8_1"])
    )
    np.testing.assert_array_equal(q8_k["bsums"], q8_k["qs"].reshape(-1, 16, 16).sum(-1))
    np.testing.assert_allclose(q8_1["s"], q8_1["d"] * q8_1["qs"].sum(-1), rtol=1e-3)


def test_clipping_is_reported(caplog):
    encoders._warn_of_clipping.cache_clear()
    with caplog.at_level(logging.WARNING, "quantkit"):
        encode(normal(1) * 1e30, type_named("Q4_K"), IMPORTANCE)
    assert "clipped" in caplog.text
