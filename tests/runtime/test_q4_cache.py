"""The 4-bit KV cache, and the rotation of quantized ones."""

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.errors import UnsupportedError
from quantkit.reference.decode import decode
from quantkit.reference.kv_cache import nearest_q4_0
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice
from tests.kernels.harness import nmse
from tests.placement.common import plan
from tests.runtime.common import some_tokens
from tests.runtime.test_cpu_nodes import attention_of, check_attention, normal, runner
from tests.tiny_mixtures import SHORT
from tests.tiny_models import CASES

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def test_the_search_leaves_less_error_than_ggmls_rule():
    (values,) = normal(500, 64)
    theirs = nmse(gguf.dequantize(gguf.quantize(values, Q4_0), Q4_0), values)
    assert nmse(gguf.dequantize(nearest_q4_0(values), Q4_0), values) < 0.91 * theirs
    assert nmse(gguf.dequantize(nearest_q4_0(values, range(0)), Q4_0), values) == pytest.approx(theirs, 1e-3)


def test_zeros_stay_large_values_saturate_and_nan_shows():
    values = np.tile(np.linspace(-1, 1, 32, dtype=np.float32), (3, 1)) * np.float32([[0], [1e30], [1]])
    values[2, 5] = np.nan
    zeros, large, spoiled = decode(nearest_q4_0(values), type_named("Q4_0"))
    assert not zeros.any()
    np.testing.assert_allclose(large, 65504 * np.sign(values[1]), rtol=1e-3)
    assert np.isnan(spoiled).all()


def test_a_window_on_every_path(cpu):
    node = attention_of(2, 2, 64, 96, turned=32, window=100, neox=True)
    check_attention(node, [128, 128, 90, 1, 1], "q4_0", "q4_0")


@pytest.mark.parametrize(("key_type", "value_type"), [("q4_0", "f16"), ("q8_0", "q4_0")])
def test_mixed_types(key_type, value_type):
    check_attention(attention_of(1, 2, 32, 32, turned=32), [70, 1], key_type, value_type)


def test_a_latent_whose_value_ends_within_a_group():
    check_attention(attention_of(13, 1, 96, 80, turned=16, latent=True, last=True), [70, 13, 1], "q4_0")


@pytest.mark.parametrize(("kind", "limit"), [("q8_0", 1e-4), ("q4_0", 2e-2)])
def test_an_outlier_in_the_keys_does_not_swamp_their_other_values(kind, limit):
    """Unrotated, a scale that holds it would round the rest of its 32 to zero."""
    node, step = attention_of(1, 1, 128, 64, turned=2), PageTable(1).extend({"a": [0] * 60}, [])
    q, k, v = normal(60, 128, 128, 64)
    q, q[:, 9], k[:, 9] = q / 8, 0, 40
    got, want = (
        runner(ReferenceDevice(None, Capacity(1, 60, name, name)), node)(step, q, k, v)
        for name in (kind, "f16")
    )
    assert nmse(got, want) < limit


def test_more_threads_than_kv_heads_give_the_same_bits():
    node, results = attention_of(2, 2, 64, 96, turned=32, window=100, neox=True), []
    for threads in (1, 4):
        run, pages = runner(CpuDevice(None, Capacity(1, 64, "q4_0", "q4_0"), threads), node), PageTable(1)
        steps = (pages.extend({"a": [0] * rows}, []) for rows in (20, 1, 7))
        results.append(np.vstack([run(step, *normal(len(step.tokens), 256, 128, 192)) for step in steps]))
    np.testing.assert_array_equal(*results)


def test_a_model_is_planned_and_runs(tmp_path):
    path, tokens = CASES["qwen3"].write(tmp_path / "model.gguf"), some_tokens(70)
    sizes = [plan(path, "-ctk", name, "-ctv", name)["kv_cache_bytes"] for name in ("f16", "q4_0")]
    assert sizes[1] == sizes[0] * 18 // 64
    types = {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    assert (
        1e-4
        < nmse(*(quantkit.load(path, backend="reference", **own).logits(tokens) for own in (types, {})))
        < 3e-2
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sparse_attention_refuses_it(tmp_path, backend):
    path = SHORT["deepseek4"].write(tmp_path / "model.gguf")
    with pytest.raises(UnsupportedError, match="-ctk q4_0 is not supported for models with sparse attention"):
        quantkit.load(path, backend=backend, cache_type_k="q4_0")
