"""K and IQ weights by activations with one scale for 256: on AMX, or else on a model of it."""

import numpy as np
import pytest

from quantkit import graph
from quantkit.graph.recording import Segment
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.bounds import has_steps
from quantkit.kernels.cpu.compiler.memory import SUPER_BLOCK_MARK
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.unpack import CODINGS
from quantkit.kernels.harness import AMX_BY_256, Rounding
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import ALL_TYPES, type_named
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.cpu.workspace import Workspace
from quantkit.runtime.devices.device import Capacity
from tests.kernels.harness import INT8_NMSE, nmse
from tests.kernels.modelled import model_cpu
from tests.runtime.test_cpu_nodes import (
    LooseWeights,
    attention_of,
    experts_of,
    normal,
    on_both,
    runner,
    step_of,
)


@pytest.fixture
def amx(monkeypatch):
    if not current_target().has_avx2:
        pytest.skip("needs AVX2")
    if not current_target().has_amx:
        model_cpu("amx", monkeypatch)


def as_q8_k(x):
    """llama.cpp's rounding, for values that are no ties."""
    steps = Rounding(group=256).int8_steps(x)
    return np.rint(x / steps) * steps


def activations(rng, tokens, columns):
    """Heavy tails, and a quarter of a step at most from their codes. The first rows have the largest sums."""
    x = as_q8_k(rng.standard_t(3, (tokens, columns)))
    steps = Rounding(group=256).int8_steps(x)
    x += rng.uniform(-0.25, 0.25, x.shape) * np.where(np.abs(x) < 126.5 * steps, steps, 0)
    x[:2] = [[1], [-1]]
    return x.astype(np.float32)


@pytest.mark.parametrize("name", ["Q3_K", "Q4_K"])
def test_only_the_activations_are_rounded_and_any_batch_has_the_same_bits(amx, name):
    """One plane with a zero point, and two with offsets. Blocks of one byte repeated have extreme weights."""
    rng, ggml_type = np.random.default_rng(0), type_named(name)
    data = random_blocks(ggml_type, 70, 768, rng)
    for field, octets in [("scales", [0, 0, 255, 255]), ("qs", [0, 255] * 2), ("hmask", [0, 255] * 2)]:
        if field in ggml_type.layout.names:
            data.view(ggml_type.layout)[field][:4] = np.reshape(octets, (4, 1, 1))
    x, w, matrix = activations(rng, 53, 768), decode(data, ggml_type), Matrix.of(data, ggml_type).repacked(1)
    got = multiply(x, matrix, threads=2)
    assert (np.abs(got - as_q8_k(x) @ w.T) <= Rounding().limit(x, w)).all()
    for tokens in (1, 7, 11, 12, 16, 17, 32):
        np.testing.assert_array_equal(multiply(x[-tokens:], matrix, threads=1), got[-tokens:])


def test_joined_jobs_cover_a_ragged_matrix_once(amx, monkeypatch):
    """With 129 jobs on two cores, every other does two, if it has 32 tokens."""
    monkeypatch.setattr("quantkit.kernels.cpu.matrix._cores", lambda: 2)
    rng, q4_k, jobs = np.random.default_rng(1), type_named("Q4_K"), 129
    matrix = Matrix.of(random_blocks(q4_k, 32 * jobs - 5, 512, rng), q4_k).repacked(1)
    x = activations(rng, 33, 512)
    np.testing.assert_array_equal(multiply(x, matrix, threads=2)[-20:], multiply(x[-20:], matrix, threads=1))


def test_experts_gather_their_tokens(amx):
    weights, node = experts_of(graph.Router(4, 2), 256, 256, ("Q4_K", "Q4_K", "Q3_K"))
    x, logits = normal(90, 256, 4)
    got, want = on_both(weights, node, x, logits)
    assert nmse(got - x, want - x) < 4 * INT8_NMSE
    run = runner(CpuDevice(weights, Capacity(4), threads=1), node)
    for rows in (1, 9, 30):
        np.testing.assert_array_equal(run(step_of(rows), x[-rows:], logits[-rows:]), got[-rows:])


def test_the_types_are_those_with_steps():
    assert {each.name for each in ALL_TYPES if has_steps(each)} == set(AMX_BY_256)
    assert all(has_steps(t) == CODINGS[t.name].is_stepped for t in (*ALL_TYPES, *RECODED_TYPES.values()))


def has_super_blocks(weights, x, *outputs):
    nodes = dict.fromkeys(node for output in outputs for node in graph.in_order(output))
    inputs = tuple(node for node in nodes if isinstance(node, graph.Hidden))
    segment = Segment(inputs, tuple(node for node in nodes if node not in inputs), outputs)
    return Workspace(weights, [segment], Capacity(4), has_amx=True).quantized[x].dtype == SUPER_BLOCK_MARK


@pytest.mark.parametrize(("other", "wanted"), [("IQ2_S", True), ("F16", True), ("Q8_0", False)])
def test_no_matrix_gets_coarser_activations_than_in_llama_cpp(other, wanted):
    weights, x = LooseWeights(), graph.Hidden(256)
    products = [graph.Matmul(32, x, weights.add(kind, 32, 256, kind)) for kind in ("Q4_K", other)]
    assert has_super_blocks(weights, x, *products) == wanted


@pytest.mark.parametrize(("stride", "wanted"), [(512, True), (320, False)])
def test_heads_do_not_start_inside_a_super_block(stride, wanted):
    weights, x = LooseWeights(), graph.Hidden(4 * stride)
    product = graph.HeadMatmul(128, x, weights.add("heads", 128, 256, "Q4_K"), 4, 256)
    assert has_super_blocks(weights, x, product) == wanted


@pytest.mark.parametrize(("size", "wanted"), [(64, True), (96, False)])
def test_no_two_jobs_of_attention_write_one_super_block(size, wanted):
    weights, x = LooseWeights(), attention_of(4, 2, size, size, size)
    assert has_super_blocks(weights, x, graph.Matmul(32, x, weights.add("o", 32, x.width, "Q4_K"))) == wanted
