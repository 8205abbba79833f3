"""A model gives the same logits however it is cut."""

import numpy as np
import pytest

from quantkit import graph
from quantkit.errors import ArgumentError
from quantkit.format import open_gguf
from quantkit.kernels.backends import Choice
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Weight
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan, Run, Transfer
from tests.gpu.emulator import emulation_of
from tests.runtime.common import F16_CACHE_ERROR, some_tokens
from tests.tiny_models import CASES

LAYERS = range(2)
REFERENCE, CPU, GPU, OTHER_GPU = Choice("reference"), Choice("cpu"), Choice("cuda", 0), Choice("cuda", 1)


def engine_of(case, tmp_path, **options):
    return Engine(open_gguf(CASES[case].write(tmp_path / "m.gguf", **options)), Settings(context=256))


def plan_of(engine, home, elsewhere=None, **options):
    layers = range(engine.architecture.layer_count)
    return Plan(engine.architecture, engine.ops, [(home, layers)], elsewhere, **options)


def scattered(engine, choices, seed):
    """Each tensor that can move is on a device drawn at random."""
    devices, random = [engine.new_device(choice) for choice in choices], np.random.default_rng(seed)
    elsewhere = {name: devices[random.integers(len(devices))] for name in engine.recording.tensors.values()}
    return plan_of(engine, devices[0], elsewhere)


def experts_on(engine, device):
    return {name: device for name in engine.file.tensors if "_exps" in name}


def logits_in_steps(plan):
    """A prompt with no logits, one with some, and two decoded tokens."""
    pages, tokens = PageTable(4), iter(some_tokens(23))
    steps = [(10, []), (11, [2, 10]), (1, [0]), (1, [0])]
    return np.concatenate(
        [plan.run(pages.extend({0: [next(tokens) for _ in range(rows)]}, kept)) for rows, kept in steps]
    )


@pytest.mark.parametrize("case", CASES)
def test_any_cut_leaves_every_architecture_exact(tmp_path, case):
    engine = engine_of(case, tmp_path)
    plan = scattered(engine, [REFERENCE] * 3, seed=0)
    assert len(plan.actions) > 15
    want = logits_in_steps(plan_of(engine, engine.new_device(REFERENCE)))
    np.testing.assert_array_equal(logits_in_steps(plan), want)


@pytest.mark.parametrize(
    ("case", "choices", "seed"),
    [
        ("bailingmoe2", (GPU, OTHER_GPU, CPU), 1),
        ("deepseek2-older", (GPU, OTHER_GPU, CPU), 1),
        ("deepseek2-older", (CPU, GPU), 2),
        ("gemma3", (CPU, GPU), 2),
    ],
)
def test_any_cut_between_real_devices(use_gpu, tmp_path, case, choices, seed):
    use_gpu(emulated=True, devices=2)
    engine = engine_of(case, tmp_path)
    want = logits_in_steps(plan_of(engine, engine.new_device(REFERENCE)))
    got = logits_in_steps(scattered(engine, choices, seed))
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


def test_experts_on_the_cpu_cost_two_transfers_a_layer(use_gpu, tmp_path):
    emulation = emulation_of(use_gpu(emulated=True))
    engine = engine_of("qwen3moe", tmp_path)
    gpu, cpu = engine.new_device(GPU), engine.new_device(CPU)
    plan, pages = plan_of(engine, gpu, experts_on(engine, cpu)), PageTable(4)
    assert [type(action) for action in plan.actions] == [Run, Transfer] * 5
    assert [action.device for action in plan.actions[::2]] == [gpu, cpu, gpu, cpu, gpu]
    there, back = (plan.actions[index].nodes for index in (1, 3))
    assert sorted(node.width for node in there) == [
        4,
        256,
        256,
    ]  # the router's logits, its input, the residual
    assert [type(node) for node in back] == [graph.Experts]

    plan.run(pages.extend({0: [1]}, [0]))
    emulation.calls.clear()
    plan.run(pages.extend({0: [2]}, [0]))
    assert (emulation.calls["cuGraphLaunch"], emulation.calls["cuLaunchKernel"]) == (3, 0)
    assert emulation.calls["cuMemcpyHtoDAsync_v2"] <= 3  # the step once, and each layer's result


def test_taps_and_replaced_weights_follow_their_tensors(tmp_path):
    engine, name, seen = engine_of("qwen3moe", tmp_path), "blk.1.ffn_down_exps.weight", {}
    other = open_gguf(CASES["qwen3moe"].write(tmp_path / "other.gguf", types={name: "Q8_0"}))
    taps = {(name, expert): lambda x, expert=expert: seen.update({expert: len(x)}) for expert in range(4)}
    plan = plan_of(
        engine, engine.new_device(REFERENCE), experts_on(engine, engine.new_device(REFERENCE)), taps=taps
    )
    plan.run(PageTable(4).extend({0: some_tokens(20)}, []))
    assert sum(seen.values()) == 2 * 20

    plan.replace_weight(name, Weight(other.tensors[name].data.reshape(4 * 256, -1), type_named("Q8_0")))
    changed = Engine(other, Settings(context=256))
    want = logits_in_steps(plan_of(changed, changed.new_device(REFERENCE)))
    np.testing.assert_array_equal(logits_in_steps(plan), want)
    with pytest.raises(ArgumentError, match="No matmul"):
        plan_of(engine, engine.new_device(REFERENCE), taps={(name, 4): print})
