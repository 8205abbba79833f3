"""Trials of every operation and path, for a check that has no model to derive them from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit import graph
from quantkit.graph import Node
from quantkit.graph.rope import Rope
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.graph.weights import Form
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial, Trial
from quantkit.reference import formulas
from quantkit.reference.types import GGMLType
from quantkit.runtime.cache.step import GPU_ROWS
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.offload_trials import offload_trials
from quantkit.runtime.devices.gpu.sampling_trial import SamplingTrial
from quantkit.runtime.devices.gpu.trials import trials_of

_WIDTH = 1024


def sample_trials(types: Sequence[GGMLType]) -> list[Trial]:
    """Every type's own kernels; and with the first type, those that all share."""
    x, capacity = graph.Hidden(_WIDTH), Capacity(1, GPU_ROWS)

    def derived(ggml_type: GGMLType, nodes: list[Node], capacity: Capacity = capacity) -> list[Trial]:
        return [*trials_of(nodes, head_norms, lambda _: Form(ggml_type, _WIDTH, _WIDTH), capacity)]

    def normed(x: Node, width: int) -> Node:
        return graph.RmsNorm(x.width, x, graph.Vector(width, "gain"), 1e-5)

    def product(x: Node) -> list[Node]:
        return [x, graph.Matmul(_WIDTH, x, "weight", graph.Hidden(_WIDTH))]

    rope, kv = Rope(10_000.0 ** -np.linspace(0, 1, 32), 1.0), graph.Hidden(256)
    head_norms = normed(x, 128), normed(kv, 128)
    attention = graph.Attention(_WIDTH, *head_norms, kv, 0, 2, replace(rope, neox=True), 1.0, 1024)
    latent = graph.Attention(
        1024, graph.Hidden(1152), graph.Hidden(576), None, 0, 1, replace(rope, last=True), 1.0
    )
    softmax = graph.Sight.THROUGH_SPAN, graph.Vector(8, "sinks"), 50.0
    sharing = graph.Attention(_WIDTH, x, None, None, 0, 2, rope, 1.0, 1024, *softmax, attention.cache)
    patches, planar = graph.Hidden(144), replace(rope, neox=True, axes=(1, 2) * 16)
    vision = graph.Attention(144, patches, patches, patches, 0, 2, planar, 1.0, None, graph.Sight.SEQUENCE)
    router = graph.Router(8, 2, normalise=True)
    experts = graph.Experts(_WIDTH, x, graph.Hidden(8), None, router, "gate", "up", "down", _WIDTH, x)
    grouped = replace(router, sigmoid=True, groups=4, groups_used=2)
    scale, rates, each = graph.Vector(8, "scale"), graph.Hidden(8), graph.Vector(8, "each")
    ungated = replace(experts, gate=None, activation=formulas.relu_squared(formulas.Read(0)), up_scale=scale)
    shared = [
        graph.CausalConv(
            _WIDTH, x, graph.Vector(4 * _WIDTH, "kernel"), graph.Vector(_WIDTH, "bias"), True, 0
        ),
        graph.DeltaRule(_WIDTH, kv, kv, x, rates, rates, 2, True, 1e-6, 0),
        graph.Mamba2(_WIDTH, x, kv, kv, rates, each, each, 2, 0),
        graph.RmsNorm(_WIDTH, x, graph.Vector(_WIDTH, "gain"), 1e-5, groups=8),
        graph.elementwise(formulas.softplus, x),
        *_sparse_nodes(kv),
        graph.Hadamard(_WIDTH, x, graph.Vector(_WIDTH, "signs"), 256),
        ungated,
        *product(normed(x, _WIDTH)),
        *product(graph.Elementwise(_WIDTH, (x, x), formulas.SILU_GATED)),
        *product(attention),
        latent,
        sharing,
        vision,
        replace(experts, router=grouped, bias=graph.Vector(8, "bias")),
        graph.HeadMatmul(_WIDTH, x, "weight", 4, 256),
        graph.Elementwise(_WIDTH, (x, x), formulas.GELU_GATED),
        graph.Join(_WIDTH + 128, x, kv, 2),
        graph.elementwise(formulas.soft_cap, x, 2.0),
        x + x,
        graph.LogitRows(_WIDTH, x),
    ]
    trials: list[Trial] = []
    for kind in types:
        trials += [DequantizeTrial(kind), MatmulTrial(kind)]
        trials += derived(kind, [graph.Embedding(_WIDTH, "weight"), experts])
    trials += derived(types[0], shared)
    for name in ("q8_0", "q4_0"):
        trials += derived(types[0], [attention], replace(capacity, key_type=name, value_type=name))
    streamed = [product(x)[-1], experts]
    trials += offload_trials(
        [*streamed, replace(experts)], streamed, lambda _: Form(types[0], _WIDTH, _WIDTH)
    )
    return [*trials, SamplingTrial()]


def _sparse_nodes(x: Node) -> list[Node]:
    half = graph.Hidden(x.width // 2)
    near, far = StoreCells(1, half, None, 0, window=128), StoreCells(1, half, None, 0, ratio=4)
    matrix, scale, base = (graph.Vector(width, "mixing") for width in (24 * x.width, 3, 24))
    return [
        StreamWeights(24, x, matrix, scale, base, 4, 20, 1e-6, 1e-6),
        Rotate(x.width, x, half, 2, 64, 1),
        Pool(half.width, x, x, graph.Vector(4 * x.width, "bias"), 4, 0, False),
        Indexer(8, x, None, far),
        SparseAttention(x.width, x, near, far, graph.Hidden(8), 4, 0.1, graph.Vector(2, "sinks")),
    ]
