"""The kernels around a mixture of experts, and the gated activations, against NumPy."""

import numpy as np
import pytest

from quantkit.kernels.cuda import routing, rowwise
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.routing import Router
from quantkit.kernels.gpu.launch import Rows
from quantkit.reference import formulas

RNG = np.random.default_rng


@pytest.fixture(params=[False, True], ids=["forward", "reverse"])
def gpu(request, use_gpu):
    return use_gpu(reverse=request.param)


def rows_of(gpu, array):
    return Rows(gpu.upload(array.astype(np.float32)), array.shape[-1])


def routed(gpu, router, logits, bias=None):
    shape = (len(logits), router.used)
    ids, weights = gpu.allocate(4 * np.prod(shape)), gpu.allocate(4 * np.prod(shape))
    bias = None if bias is None else Rows(rows_of(gpu, bias).buffer, 0)
    gpu.run([routing.route(router, ids, weights, rows_of(gpu, logits), bias, len(logits))])
    return gpu.download(ids, shape, np.int32), gpu.download(weights, shape, np.float32)


def route_in_numpy(router, logits, bias):
    probabilities = (
        1 / (1 + np.exp(-logits)) if router.sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    )
    scores = (probabilities + bias).reshape(len(logits), router.groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(scores)[..., router.groups_by_best - 2 :].sum(-1)))
    scores[ranks >= router.groups_used] = -np.inf
    ids = np.argsort(-scores.reshape(len(logits), -1), kind="stable")[:, : router.used]
    weights = np.take_along_axis(probabilities, ids, 1)
    if router.normalise:
        weights /= np.maximum(weights.sum(1, keepdims=True), 2.0**-14)
    return ids, weights * router.scale


@pytest.mark.parametrize(
    ("router", "has_bias", "shift"),
    [
        pytest.param(Router(8, 2, normalise=True), False, 0, id="mixtral"),
        pytest.param(Router(70, 40), False, 0, id="more-slots-than-lanes"),
        pytest.param(Router(256, 8, True, 8, 4, True, 2.5), True, 0, id="deepseek"),
        pytest.param(Router(160, 6, False, 8, 3, groups_by_best=True), False, 0, id="deepseek-v2"),
        pytest.param(Router(256, 8, True, 8, 4, True), False, -20, id="weights-under-the-floor"),
    ],
)
def test_route(gpu, router, has_bias, shift):
    logits = RNG(0).standard_normal((7, router.experts)).astype(np.float32).astype(float) + shift
    bias = RNG(1).uniform(-2, -1, router.experts) if has_bias else None  # every score is then below zero
    ids, weights = routed(gpu, router, logits, bias)
    want_ids, want_weights = route_in_numpy(router, logits, 0 if bias is None else bias)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(weights, want_weights, rtol=1e-5)


def test_ties_and_nan_still_give_distinct_experts(gpu):
    ids, weights = routed(gpu, Router(256, 8, True, 8, 4), np.array([[0.0] * 256, [np.nan] * 256]))
    assert ids.tolist() == [list(range(8))] * 2
    np.testing.assert_array_equal(weights, [[0.5] * 8, [np.nan] * 8])


@pytest.mark.parametrize("counts", [[0, 0, 1000], [17, 17, 17], [1, 0, 1]])
def test_every_pair_lands_in_one_batch_of_its_expert(gpu, counts):
    experts = RNG(2).permutation(np.repeat(np.arange(3, dtype=np.int32), counts))
    limit = routing.batch_limit(len(experts), 3, 16)
    order, batches = gpu.allocate(4 * len(experts)), gpu.allocate(12 * limit)
    gpu.run([routing.group_pairs(gpu.upload(experts), len(experts), 3, 16, order, batches)])
    order, batches = gpu.download(order, experts.shape, np.int32), gpu.download(batches, (limit, 3), np.int32)
    found = {pair: expert for expert, first, count in batches for pair in order[first : first + count]}
    assert found == dict(enumerate(experts))
    assert (batches[:, 2].sum(), batches[:, 2].max()) == (len(experts), min(16, max(counts)))


def test_combine(gpu):
    results, weights, addend = (RNG(3).standard_normal(shape) for shape in [(5, 3, 70), (5, 3), (5, 70)])
    out = Output(5, 70, Rows(gpu.allocate(4 * 5 * 70), 70))
    gpu.run(
        [routing.combine(out, rows_of(gpu, results), rows_of(gpu, weights).buffer, 3, rows_of(gpu, addend))]
    )
    want = np.einsum("tsc,ts->tc", results, weights) + addend
    np.testing.assert_allclose(gpu.download(out.floats.buffer, (5, 70), np.float32), want, atol=1e-5)


@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activations(gpu, gelu):
    gate = np.concatenate([np.linspace(-12, 12, 98), [-500, 1e5]]).reshape(2, 50)
    out, up = Output(2, 50, Rows(gpu.allocate(400), 50)), RNG(4).standard_normal((2, 50))
    formula = formulas.GELU_GATED if gelu else formulas.SILU_GATED
    gpu.run([rowwise.elementwise(out, formula, rows_of(gpu, gate), rows_of(gpu, up))])
    tanh_gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    want = (tanh_gelu if gelu else gate / (1 + np.exp(-gate))) * up
    np.testing.assert_allclose(
        gpu.download(out.floats.buffer, (2, 50), np.float32), want, rtol=1e-5, atol=1e-7
    )
