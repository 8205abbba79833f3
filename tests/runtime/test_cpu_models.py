"""Every architecture on the CPU against the reference, and the memory that the CPU device takes."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import quantkit
from quantkit.errors import ArgumentError
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.cpu.memory import footprint
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.kernels.harness import nmse
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.runtime.routing import decisive_tokens
from tests.tiny_models import CASES, MIXED_TYPES

# With float32 weights the devices differ only where a value's last bit changes how the cache rounds it.
MODEL_NMSE = {"f16": 1e-6, "q8_0": 1e-4}


def logits_of(engine, device, first, second):
    """Two prompts in one step, then the last three tokens of both, a step at a time."""
    plan = Plan(engine.architecture, engine.ops, [(device, range(engine.architecture.layer_count))])
    pages, prompts = PageTable(device.capacity.page_count), {"a": first[:-3], "b": second[:-3]}
    steps = [pages.extend(prompts, range(len(first) + len(second) - 6))]
    steps += [pages.extend({"b": [second[i]], "a": [first[i]]}, [0, 1]) for i in (-3, -2)]
    steps += [pages.extend({name: tokens[-1:]}, [0]) for name, tokens in (("a", first), ("b", second))]
    return np.concatenate([plan.run(step) for step in steps])


def engine_of(path):
    return Engine(quantkit.open(path), Settings(backend="cpu"))


@pytest.mark.parametrize("name", CASES)
def test_prompts_and_decoding_with_either_cache(name, tmp_path):
    engine, tokens = (
        engine_of(CASES[name].write(tmp_path / "m.gguf")),
        (some_tokens(66), some_tokens(9, seed=1)),
    )
    for kind, limit in MODEL_NMSE.items():
        weights, capacity = Weights(engine.file), Capacity(3, 80, kind, kind, state_slots=2)
        got = logits_of(engine, CpuDevice(weights, capacity, threads=2), *tokens)
        assert nmse(got, logits_of(engine, ReferenceDevice(weights, capacity), *tokens)) < limit, kind


def test_more_sequences_than_state_slots_are_refused(tmp_path):
    engine = engine_of(CASES["lfm2"].write(tmp_path / "m.gguf"))
    with pytest.raises(ArgumentError, match="state slot 1, but the devices have 1"):
        logits_of(engine, ReferenceDevice(Weights(engine.file), Capacity(2)), some_tokens(5), some_tokens(5))


@pytest.mark.parametrize("name", ["deepseek2", "deepseek2-older"])
def test_mixed_types_on_any_number_of_threads(name, tmp_path):
    path = CASES[name].write(tmp_path / "m.gguf", types=MIXED_TYPES)
    engine, tokens = engine_of(path), decisive_tokens(path, 8)
    weights, capacity, both = Weights(engine.file), Capacity(2), (tokens, tokens[:5])
    got = logits_of(engine, CpuDevice(weights, capacity, threads=1), *both)
    assert nmse(got, logits_of(engine, ReferenceDevice(weights, capacity), *both)) < INT8_MODEL_NMSE
    np.testing.assert_array_equal(logits_of(engine, CpuDevice(weights, capacity, threads=7), *both), got)


@pytest.mark.parametrize("name", ["gemma3", "granitemoe", "deepseek2-older", "qwen35moe"])
def test_the_footprint_is_what_a_device_allocates(name, tmp_path):
    engine = engine_of(CASES[name].write(tmp_path / "m.gguf"))
    weights, capacity = Weights(engine.file), Capacity(64, key_type="q8_0", value_type="q8_0")
    ((_, segment),) = engine.recording.cut(dict.fromkeys(range(engine.architecture.layer_count + 1)), {})
    CpuDevice(weights, capacity, threads=1).load([segment], {})  # compiles, which is not counted
    tracemalloc.start()
    try:
        program = CpuDevice(weights, capacity, threads=1).load([segment], {})
        allocated, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    del program
    planned = footprint(weights, [segment], capacity)
    assert planned.total - planned.mapped_bytes == pytest.approx(allocated, rel=0.05)
    assert (
        footprint(weights, [segment], Capacity(64_000, 256, "q8_0", "q8_0")).work_bytes == planned.work_bytes
    )


def test_planning_imports_no_compiler():
    script = "import sys, quantkit.runtime.devices.cpu.memory; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
