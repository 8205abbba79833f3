"""What the fusion pass joins, and what it must leave apart."""

from types import SimpleNamespace

import pytest

from quantkit import graph
from quantkit.graph.fusion import fuse
from quantkit.graph.recording import Recording
from quantkit.reference import formulas
from tests.graph.cases import CASES, OPS
from tests.runtime.test_cpu_nodes import LooseWeights


def work(output, *arguments):
    """The kinds of the nodes that have kernels."""
    idle = graph.Hidden | graph.Vector | graph.Columns
    return [type(node) for node in graph.in_order(fuse(output, *arguments)) if not isinstance(node, idle)]


def norm(x, heads=1):
    return graph.RmsNorm(x.width, x, graph.Vector(x.width // heads, "gain"), 1e-5)


def test_a_product_takes_in_a_factor_and_then_an_addend():
    x = graph.Hidden(8)
    fused = fuse(x + graph.Matmul(8, x, "w") * 2 * 3)
    assert (type(fused), fused.scale, fused.addend) == (graph.Matmul, 6, x)
    assert work((graph.Matmul(8, x, "w") + x) * 2) == [graph.Matmul, graph.Elementwise]


def test_a_product_with_two_uses_is_computed_once():
    x = graph.Hidden(8)
    y = graph.Matmul(8, x, "w")
    for output in (OPS.gated(y + x, y), y + y, y * 2 + y):
        assert work(output) == [graph.Matmul, graph.Elementwise]


def test_a_formula_with_two_users_is_computed_once():
    y = OPS.silu(graph.Hidden(8))
    assert work(graph.Matmul(8, y, "w") * y) == [graph.Elementwise, graph.Matmul, graph.Elementwise]


@pytest.mark.parametrize("name", ["ragged-heads", "groups-of-many-vectors", "factors"])
def test_a_chain_is_one_node(name):
    build, *sizes = CASES[name]
    assert work(build(LooseWeights(), *sizes)[0]) == [graph.Elementwise]


def test_a_gate_written_out_is_the_one_that_a_gemv_applies():
    gate, up = graph.Hidden(8), graph.Hidden(8)
    fused = fuse(OPS.silu(gate) * up)
    assert (fused.formula, fused.operands) == (formulas.SILU_GATED, (gate, up))


def test_two_norms_or_different_heads_stay_apart():
    x = graph.Hidden(8)
    assert len(work(norm(norm(x)))) == len(work(norm(x, 2) * graph.Hidden(4))) == 2
    assert len(work(x * norm(graph.Hidden(2)))) == 2
    assert len(work(norm(x, 2) * graph.Hidden(2))) == 1


def test_boundaries_and_shown_norms_keep_their_values():
    x = graph.Hidden(8)
    normed = norm(x * 2)
    assert work(normed + x) == [graph.Elementwise]
    assert work(normed + x, [normed]) == [graph.Elementwise, graph.Elementwise]
    assert work(normed + x, [], ["gain"]) == [graph.Elementwise, graph.RmsNorm, graph.Elementwise]


def test_rows_with_and_without_logits_cannot_be_mixed():
    model = SimpleNamespace(layer_count=0, width=8, vocabulary=8, head=lambda ops, x: ops.logit_rows(x) + x)
    with pytest.raises(ValueError, match="needs every row"):
        Recording(model, OPS, range(0), embed=False)
