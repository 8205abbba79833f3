"""Small graphs of row-wise nodes and experts, each with its result in plain NumPy. Every device runs them."""

import math

import numpy as np

from quantkit import graph
from quantkit.graph.fusion import fuse
from quantkit.graph.recording import Segment
from quantkit.reference import formulas
from quantkit.reference.formulas import Read
from tests.runtime.test_cpu_nodes import LooseWeights, normal, step_of

OPS = graph.Ops(None)  # for the operations that name no tensor
EPSILON = 0.01


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normed(x, heads):
    x = x.reshape(len(x), heads, -1)
    return (x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)).reshape(len(x), -1)


def values(weights, name):
    return weights[name].decoded().astype(np.float64)


def gated_head_norm(weights, heads, size):
    """Qwen3.5's: heads that share a gain, then a gate. The input is each head's second half."""
    both, z = graph.Hidden(2 * heads * size), graph.Hidden(heads * size)
    _, x = OPS.split(both, [z.width, z.width], heads=heads)
    out = graph.RmsNorm(z.width, x, weights.vector("gain", size), EPSILON) * OPS.silu(z)

    def expected(both, z):
        x = both.reshape(len(z), heads, 2, size)[:, :, 1].reshape(z.shape)
        return normed(x, heads) * np.tile(values(weights, "gain"), heads) * z * sigmoid(z)

    return out, expected


def norm_of_gated_groups(weights, groups, size):
    """Mamba-2's: a gate, then a gain for every value. The gate is a view."""
    x, wide = graph.Hidden(groups * size), graph.Hidden(groups * size + 3)
    _, z = OPS.split(wide, [3, x.width])
    out = graph.RmsNorm(x.width, x * OPS.silu(z), weights.vector("gain", x.width), EPSILON, groups)
    return out, lambda x, w: normed(x * w[:, 3:] * sigmoid(w[:, 3:]), groups) * values(weights, "gain")


def factors_of_heads_and_rows(weights, heads, size):
    x, of_heads, of_rows = graph.Hidden(heads * size), graph.Hidden(heads), graph.Hidden(1)
    decay = OPS.softplus(of_heads + weights.vector("bias", heads))
    out = OPS.relu_squared(x) * decay * OPS.sigmoid(of_rows)

    def expected(x, of_heads, of_rows):
        decay = np.logaddexp(0, of_heads + values(weights, "bias"))
        return np.maximum(x, 0) ** 2 * np.repeat(decay, size, axis=1) * sigmoid(of_rows)

    return out, expected


def centred_norm(weights, heads, size):
    """LayerNorm of a sum, and then the activations that go with it."""
    x, y = graph.Hidden(heads * size), graph.Hidden(heads * size)
    centred = graph.Elementwise(x.width, (x + y,), formulas.centred(Read(0)), heads)
    h = graph.RmsNorm(x.width, centred, weights.vector("gain", x.width), EPSILON, heads)
    out = OPS.apply(lambda h: formulas.exact_gelu(h) + formulas.quick_gelu(h) + formulas.tanh(h), h)

    def expected(x, y):
        sums = (x + y).reshape(len(x), heads, size)
        h = normed(sums - sums.mean(-1, keepdims=True), heads) * values(weights, "gain")
        return h * (1 + np.vectorize(math.erf)(h / 2**0.5)) / 2 + h * sigmoid(1.702 * h) + np.tanh(h)

    return out, expected


def a_new_function(weights):
    """gpt-oss's clamped gate, which no backend has heard of."""

    def clamped(gate, up, limit):
        gate = formulas.minimum(gate, limit)
        return (
            gate
            * formulas.sigmoid(1.702 * gate)
            * (formulas.maximum(formulas.minimum(up, limit), -limit) + 1)
        )

    def expected(gate, up):
        gate = np.minimum(gate, 0.5)
        return gate * sigmoid(1.702 * gate) * (np.clip(up, -0.5, 0.5) + 1)

    return OPS.apply(clamped, graph.Hidden(70), graph.Hidden(70), 0.5), expected


def views_feed_products(weights):
    """The columns after the view would spoil a product that read whole groups."""
    _, part, _ = OPS.split(graph.Hidden(90), [7, 40, 43])
    _, bias = OPS.split(weights.vector("bias", 50), [10, 40])
    product = graph.Matmul(40, part, weights.add("matrix", 40, 40))
    out, _ = OPS.split(product + bias + part, [33, 7])

    def expected(x):
        return (x[:, 7:47] @ values(weights, "matrix").T + values(weights, "bias")[:, 10:] + x[:, 7:47])[
            :, :33
        ]

    return out, expected


def experts(weights, form, scaled):
    count, width, inner = 4, 64, 40
    x, logits, rows = graph.Hidden(width), graph.Hidden(count), 2 * inner if form == "fused" else inner
    gate = weights.add("gate", count * inner, width) if form == "separate" else None
    names = gate, weights.add("up", count * rows, width), weights.add("down", count * width, inner)
    scales = {
        f"{role}_scale": weights.vector(f"{role}_scale", count)
        for role in ("gate", "up", "down")
        if scaled and (role, form) != ("gate", "ungated")
    }
    activation = formulas.relu_squared(Read(0)) if form == "ungated" else formulas.SILU_GATED
    out = graph.Experts(
        width, x, logits, None, graph.Router(count, 2), *names, inner, None, activation, **scales
    )

    def expected(x, logits):
        def product(name, role, inputs):
            factors = values(weights, f"{role}_scale")[0] if f"{role}_scale" in scales else np.ones(count)
            stack = values(weights, name).reshape(count, -1, inputs.shape[-1])
            return np.einsum("erc,tec,e->ter", stack, inputs, factors)

        each = np.repeat(x[:, None], count, axis=1)
        up = product("up", "up", each)[..., -inner:]
        if form == "ungated":
            activated = np.maximum(up, 0) ** 2
        else:
            gates = product(gate or "up", "gate", each)[..., :inner]
            activated = gates * sigmoid(gates) * up
        shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        shares[shares < np.sort(shares)[:, -2:-1]] = 0
        return np.einsum("te,ter->tr", shares, product("down", "down", activated))

    return out, expected


def biased_experts_chosen_by_row(weights):
    """Biases on all three products, probabilities that come ready, and scores with a bias for each row."""
    count, width, inner = 4, 70, 40
    x, probabilities, lift = graph.Hidden(width), graph.Hidden(count), graph.Hidden(count)
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    names = [weights.add(role, count * rows, columns) for role, (rows, columns) in shapes.items()]
    tables = {f"{role}_bias": weights.vector(f"{role}_bias", count * n) for role, (n, _) in shapes.items()}
    tables |= {role: weights.vector(role, count) for role in ("up_scale", "down_scale")}
    router, activation = graph.Router(count, 2, given=True), formulas.minimum(Read(0), 0.5) * (Read(1) + 1)
    out = graph.Experts(width, x, probabilities, lift, router, *names, inner, None, activation, **tables)

    def expected(x, probabilities, lift):
        def product(role, inputs):
            stack = values(weights, role).reshape(count, *shapes[role])
            factors = values(weights, f"{role}_scale").T if f"{role}_scale" in tables else 1
            bias = values(weights, f"{role}_bias").reshape(count, -1)
            return np.einsum("erc,tec->ter", stack, inputs) * factors + bias

        each, scores = np.repeat(x[:, None], count, axis=1), probabilities + lift
        results = product("down", np.minimum(product("gate", each), 0.5) * (product("up", each) + 1))
        return np.einsum("te,ter->tr", probabilities * (scores >= np.sort(scores)[:, -2:-1]), results)

    return out, expected


CASES = {
    "heads-that-tile-a-warp": (gated_head_norm, 5, 32),
    "ragged-heads": (gated_head_norm, 5, 54),
    "groups-of-many-vectors": (norm_of_gated_groups, 2, 600),
    "a-row-of-many-rounds": (norm_of_gated_groups, 1, 4500),
    "factors": (factors_of_heads_and_rows, 3, 44),
    "factors-of-ragged-heads": (factors_of_heads_and_rows, 7, 33),
    "layer-norm": (centred_norm, 1, 1100),
    "layer-norm-of-heads": (centred_norm, 3, 54),
    "new-function": (a_new_function,),
    "views": (views_feed_products,),
    "fused-experts": (experts, "fused", False),
    "fused-scaled-experts": (experts, "fused", True),
    "scaled-experts": (experts, "separate", True),
    "ungated-scaled-experts": (experts, "ungated", True),
    "biased-experts-chosen-by-row": (biased_experts_chosen_by_row,),
}


def check(name, make_device, rows=(11, 1)):
    """`make_device(weights)` must agree with the case's own arithmetic."""
    (build, *sizes), weights = CASES[name], LooseWeights()
    recorded, expected = build(weights, *sizes)
    output = fuse(recorded)
    nodes = graph.in_order(output)
    inputs = tuple(node for node in nodes if isinstance(node, graph.Hidden))
    segment = Segment(inputs, tuple(node for node in nodes if node not in inputs), (output,))
    program = make_device(weights).load([segment], {})
    for count in rows:
        arrays = normal(count, *(node.width for node in inputs), seed=count)
        program.begin(step_of(count))
        program.run(0, arrays)
        want = expected(*(array.astype(np.float64) for array in arrays))
        np.testing.assert_allclose(program.fetch(0)[0], want, rtol=1e-5, atol=1e-5)
