"""What llama.cpp's logits do not show of the reference device: edges of routing, and the caches."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.graph import CacheShape, Hidden, Router, in_order
from quantkit.graph.derived import head_rows, source_of, tensor_of
from quantkit.reference.decode import decode
from quantkit.reference.operations import nearest_q8_0
from quantkit.reference.types import type_named
from quantkit.runtime.devices.reference.experts import route
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.kernels.harness import nmse
from tests.runtime.common import F16_CACHE_ERROR, some_tokens
from tests.runtime.routing import decisive_tokens
from tests.tiny_models import CASES


def routed(router, probabilities, bias=None):
    odds = np.float32([probabilities]) / (1 - np.float32([probabilities]))
    chosen, shares = route(router, np.log(odds), None if bias is None else np.float32(bias))
    return chosen[0].tolist(), shares[0]


def test_the_bias_chooses_but_does_not_weigh():
    router = Router(4, 2, sigmoid=True, normalise=True, scale=2.0)
    chosen, shares = routed(router, [0.1, 0.9, 0.3, 0.8], bias=[1, 0, 1, 0])
    assert chosen == [2, 0]
    np.testing.assert_allclose(shares, [1.5, 0.5], rtol=1e-5)


def test_a_group_is_ranked_by_its_two_best_and_losers_stay_out_below_zero():
    router = Router(9, 3, sigmoid=True, groups=3, groups_used=1)
    probabilities = [0.9, 0.1, 0.1, 0.5, 0.5, 0.5, 0.01, 0.6, 0.55]  # best alone, best in all, best two
    assert routed(router, probabilities, bias=[-2] * 9)[0] == [7, 8, 6]
    assert routed(replace(router, groups_by_best=True), probabilities)[0] == [0, 1, 2]


def test_ties_go_to_the_lower_index_and_a_tiny_sum_is_floored():
    chosen, shares = routed(Router(40, 2, sigmoid=True, normalise=True), [2.0**-20] * 40)
    assert chosen == [0, 1]
    np.testing.assert_allclose(shares, 2.0**-6, rtol=1e-4)


def test_the_q8_0_cache_rounds_as_ggml_does():
    values = np.random.default_rng(0).standard_normal((3, 2, 64), np.float32)
    values[0, 0, :32] = 0
    np.testing.assert_array_equal(nearest_q8_0(values), gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0))
    assert np.isfinite(decode(nearest_q8_0(1e30 * values), type_named("Q8_0"))).all()


@pytest.mark.parametrize("option", ["cache_type_k", "cache_type_v"])
def test_each_q8_0_cache_costs_a_little_precision(tmp_path, option):
    path, tokens = CASES["qwen3"].write(tmp_path / "model.gguf"), some_tokens(20)
    got = quantkit.load(path, backend="reference", **{option: "q8_0"}).logits(tokens)
    assert 1e-6 < nmse(got, quantkit.load(path, backend="reference").logits(tokens)) < 1e-4


@pytest.mark.parametrize("name", ["gemma3", "deepseek2"])
def test_decoding_continues_a_prompt(tmp_path, name):
    path = CASES[name].write(tmp_path / "model.gguf")
    tokens, engine = (
        decisive_tokens(path, 20, 0.02),
        Engine(quantkit.open(path), Settings(backend="reference")),
    )
    got = [engine.next_logits(tokens[:count]) for count in range(10, 21)]
    np.testing.assert_allclose(got, engine.all_logits(tokens)[9:], rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize("name", ["deepseek2", "deepseek2-older"])
def test_both_deepseek_layouts_cache_only_the_latent_key(tmp_path, name):
    engine = Engine(quantkit.open(CASES[name].write(tmp_path / "model.gguf")), Settings(backend="reference"))
    nodes = in_order(engine.architecture.layer(engine.ops, Hidden(256), 1))
    assert [node.cache for node in nodes if node.cache] == [CacheShape(1, 1, 256 + 32, 0)]


@pytest.mark.parametrize(
    ("stored", "rows", "made"), [("BF16", 64, "BF16"), ("Q4_K", 64, "Q8_0"), ("IQ2_S", 40, "F32")]
)
def test_derived_weights_are_what_their_headers_promise(tmp_path, stored, rows, made):
    file = quantkit.open(CASES["deepseek2-older"].write(tmp_path / "model.gguf", types={"*kv_b*": stored}))
    source = file.tensors["blk.0.attn_kv_b.weight"]
    heads = decode(source.data, source.ggml_type).reshape(4, -1, 256)[:, 8 : 8 + rows]
    for transposed, want, type_name in ((False, heads, stored), (True, heads.transpose(0, 2, 1), made)):
        tensor = tensor_of(file, head_rows(source.name, 4, range(8, 8 + rows), transposed=transposed))
        assert (source_of(tensor.name), tensor.shape, tensor.type) == (source.name, want.shape, type_name)
        assert tensor.data.nbytes == tensor.nbytes
        assert nmse(decode(tensor.data, tensor.ggml_type), want) <= (1e-4 if type_name == "Q8_0" else 0)
