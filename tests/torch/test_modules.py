"""Packed modules against dense ones with the reference's weights."""

import copy
import gc
import weakref

import numpy as np
import pytest

import quantkit
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from tests.gpu.conftest import use_gpu  # noqa: F401

torch = pytest.importorskip("torch")

from quantkit.torch import Embedding, Linear, operators  # noqa: E402
from quantkit.torch.modules import Stack  # noqa: E402


def weights(type_name="Q4_K", rows=70, columns=256, seed=0):
    data = random_blocks(type_named(type_name), rows, columns, np.random.default_rng(seed), deviation=0.1)
    return data, torch.from_numpy(quantkit.dequantize(data, type_name, "reference"))


def inputs(*shape):
    """Whole numbers that reach 127 in every group, so that int8 activations are exact, even if bounded."""
    x = torch.randint(-15, 16, shape, generator=torch.Generator().manual_seed(0)).float()
    x[..., ::32], x[..., 1::32] = 127, 0
    return x.requires_grad_()


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * want.detach().abs().max().item())


def assert_like_dense(function, dense, x):
    got, want = function(x), dense(x)
    assert_close(got, want)
    upstream = torch.randn(want.shape, generator=torch.Generator().manual_seed(1))
    assert_close(*(torch.autograd.grad(y, x, upstream)[0] for y in (got, want)))


@pytest.mark.parametrize("type_name", ["Q4_K", "Q8_0", "IQ2_S", "F16"])
def test_linear_and_its_gradient(type_name, monkeypatch):
    monkeypatch.setattr(operators, "_VALUES_PER_PIECE", 32 * 256)  # the last piece is ragged
    (data, dense), bias = weights(type_name), torch.linspace(-9, 9, 70)
    layer = Linear(data, type_name.lower(), bias)
    assert (layer.in_features, layer.out_features, layer.weight.nbytes) == (256, 70, data.nbytes)
    for shape in [(), (1,), (2, 3), (600,)]:
        assert_like_dense(layer, lambda x: x @ dense.T + bias, inputs(*shape, 256))
    assert layer(torch.empty(0, 256)).shape == (0, 70)


def test_experts_and_their_gradient():
    data, dense = weights(rows=3 * 40)
    stack, dense = Stack(data.reshape(3, 40, -1), "Q4_K"), dense.reshape(3, 40, -1)
    for tokens in (2, 300):
        chosen = torch.randint(3, (tokens, 2), generator=torch.Generator().manual_seed(0))
        assert_like_dense(
            lambda x, chosen=chosen: stack(x, chosen),
            lambda x, chosen=chosen: torch.einsum("tec,terc->ter", x, dense[chosen]),
            inputs(tokens, 2, 256),
        )
    with pytest.raises(quantkit.Error, match="from 0 to 2"):
        stack(inputs(1, 256), torch.tensor([3]))


def test_embedding():
    data, dense = weights()
    table, ids = Embedding(data, "Q4_K"), torch.tensor([[69, 0, 3], [3, 3, 1]])
    assert torch.equal(table(ids), dense[ids])
    assert torch.equal(table.to(torch.bfloat16)(ids), dense[ids].bfloat16())
    assert table(ids[:0]).shape == (0, 3, 256)
    for stray in (70, -1):
        with pytest.raises(IndexError):
            table(torch.tensor([stray]))


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_the_gpu_kernels(use_gpu, backend):  # noqa: F811
    use_gpu(backend)
    data, dense = weights("Q8_0", 6, 96)
    ids, x = torch.tensor([5, 0]), inputs(2, 96)
    assert torch.equal(Embedding(data, "Q8_0", backend=backend)(ids), dense[ids])
    assert_like_dense(Linear(data, "Q8_0", backend=backend), lambda x: x @ dense.T, x)


def test_the_operators_pass_torchs_own_checks():
    data = torch.from_numpy(weights(rows=8)[0])
    torch.library.opcheck(torch.ops.quantkit.linear, (inputs(3, 256), data, "Q4_K"))
    torch.library.opcheck(torch.ops.quantkit.dequantize, (data, "Q4_K"))


def test_compiled_as_one_graph_for_any_length():
    """Inductor's C++ compiler would take most of a minute, and only calls the operators."""
    data, _ = weights()
    table, layer = Embedding(data, "Q4_K"), Linear(data, "Q4_K", torch.ones(70))

    def model(x):
        return layer(x) + table(torch.arange(len(x)))[:, :70]

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        assert_like_dense(compiled, model, inputs(tokens, 256))


def test_a_low_rank_adapter_learns_through_frozen_layers():
    torch.manual_seed(0)
    first, second = Linear(weights(rows=256)[0], "Q4_K"), Linear(weights(seed=1)[0], "Q4_K")
    down, up, x = torch.nn.Linear(256, 4), torch.nn.Linear(4, 256), torch.randn(32, 256)
    target = second(first(x) + x[:, :2] @ torch.randn(2, 256))
    optimizer, losses = torch.optim.Adam([*down.parameters(), *up.parameters()], 0.03), []
    for _ in range(80):
        optimizer.zero_grad()
        loss = (second(first(x) + up(down(x))) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 50


def test_weights_can_be_cast_copied_replaced_and_freed():
    (data, dense), (other, other_dense), x = weights(), weights(seed=1), inputs(1, 256)
    layer = Linear(data, "Q4_K").to(torch.bfloat16)
    assert (layer.weight.dtype, layer(x.bfloat16()).dtype) == (torch.uint8, torch.bfloat16)
    twin = copy.deepcopy(layer)
    layer.load_state_dict(Linear(other, "Q4_K").state_dict())
    assert_close(layer(x), x @ other_dense.T)
    assert_close(twin(x), x @ dense.T)
    storage = weakref.ref(layer.weight.untyped_storage())
    del layer
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda data: Linear(data.astype(np.float32), "Q4_K"), "must be uint8"),
        (lambda data: Linear(data[0], "Q4_K"), "2 axes"),
        (lambda data: Linear(data, "Q6_K"), "Q6_K"),
        (lambda data: Linear(data, "Q4_K_M"), "Q4_K_M"),
        (lambda data: Linear(data, "Q4_K", np.ones(3)), r"Pass \[70\]"),
        (lambda data: Linear(data, "Q4_K", backend="metal"), "no backend"),
        (lambda data: Linear(data, "Q4_K")(torch.ones(2, 255)), r"\[\.\.\., 256\]"),
        (lambda data: Linear(data, "Q4_K")(torch.ones(2, 256, dtype=torch.int64)), "Pass floats"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(quantkit.Error, match=cause):
        misuse(weights()[0])
