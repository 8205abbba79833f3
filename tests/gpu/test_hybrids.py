"""Models with recurrent state: on both backends, in graphs, from snapshots and over several devices."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import UnsupportedError
from quantkit.format import open_gguf
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.runtime.cache.step import NO_SLOT, Span, step_of
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.gpu.emulator import emulation_of
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, narrow
from tests.kernels.harness import nmse
from tests.runtime.common import Recital, finish, some_tokens

GPU, REFERENCE = Choice("cuda", 0), Choice("reference")
CAPACITY = Capacity(2, 16, state_slots=3)
# For each sequence, (page, first position, runs). The last two steps replay the graphs of the two before.
STEPS = (
    [(0, 0, [(7, NO_SLOT, 0), (2, 0, 1)]), (1, 0, [(1, NO_SLOT, 2)])],
    [(0, 9, [(1, 1, 1)])],
    [(0, 10, [(1, 1, 1)]), (1, 1, [(1, 2, 2)])],
    [(0, 7, [(1, 0, 1)])],
    [(1, 2, [(1, 2, 0)]), (0, 8, [(1, 1, 1)])],
)


def plan_of(path, *choices):
    """With a device for each of the equal parts of the layers."""
    engine = Engine(open_gguf(path), Settings())
    layers = np.array_split(range(engine.architecture.layer_count), len(choices))
    devices = [
        (engine.new_device(choice, CAPACITY), range(own[0], own[-1] + 1))
        for choice, own in zip(choices, layers, strict=True)
    ]
    return Plan(engine.architecture, engine.ops, devices)


def logits_of(plan, steps=STEPS):
    for seed, sequences in enumerate(steps):
        spans = [
            Span(some_tokens(sum(run[0] for run in runs), seed + page, 300), first, np.array([page]), runs)
            for page, first, runs in sequences
        ]
        yield from plan.run(step_of(spans, range(sum(len(span.tokens) for span in spans))))


def assert_right(plan, path, steps=STEPS):
    pairs = zip(logits_of(plan, steps), logits_of(plan_of(path, REFERENCE), steps), strict=True)
    assert max(nmse(got, want) for got, want in pairs) < FLOAT_MODEL_NMSE


@pytest.mark.parametrize("name", ["qwen35", "nemotron_h"])
def test_graphs_take_their_slots_from_the_step(use_gpu, tmp_path, name):
    calls = emulation_of(use_gpu("cuda", 90, emulated=True)).calls
    path = narrow(name).write(tmp_path / "m.gguf", vocab=300)
    assert_right(plan_of(path, GPU), path)
    assert (calls["cuGraphInstantiateWithFlags"], calls["cuGraphLaunch"]) == (3, 5)


@pytest.mark.parametrize("name", ["qwen35", "nemotron_h"])
def test_on_triton(use_gpu, tmp_path, name):
    use_gpu("triton")
    path = narrow(name).but({"block_count": 1}).write(tmp_path / "m.gguf", vocab=300)
    assert_right(plan_of(path, Choice("triton", 0)), path, STEPS[:2])


def test_each_device_keeps_the_state_of_its_own_layers(use_gpu, tmp_path):
    use_gpu("cuda", 90, emulated=True, devices=2)
    path = narrow("qwen35").but({"block_count": 5}).write(tmp_path / "m.gguf", vocab=300)
    plan = plan_of(path, GPU, REFERENCE, Choice("cuda", 1))
    assert_right(plan, path)
    first, _, last = dict.fromkeys(action.device for action in plan.actions)
    assert [{state.layer for state in device.states} for device in (first, last)] == [{0}, {4}]


def test_replies_in_a_batch_and_one_that_resumes(use_gpu, tmp_path):
    use_gpu()
    path = narrow("qwen35").but({"block_count": 1}).write(tmp_path / "m.gguf", vocab=300)
    batch = Batch(Engine(open_gguf(path), Settings("cuda", context=256)), 2)
    jobs = [Recital(some_tokens(count + 2, count, 300), count) for count in (9, 5)]
    finish(batch, *jobs)
    finish(batch, later := Recital(jobs[0].text + some_tokens(3, 1, 300), 13))
    assert later.reused >= 9
    for job in (*jobs, later):
        want = quantkit.load(path, backend="reference").logits(job.text)[job.first :]
        assert nmse(np.array(job.logits), want) < FLOAT_MODEL_NMSE


def test_the_footprint_has_the_state_exactly(use_gpu, tmp_path):
    use_gpu("cuda", 90, emulated=True)
    path = narrow("qwen35").but({"ssm.state_size": 24, "ssm.inner_size": 96}).write(tmp_path / "m.gguf")
    engine, device = Engine(open_gguf(path), Settings()), plan_of(path, GPU).actions[0].device
    ((_, segment),) = engine.recording.cut(dict.fromkeys(range(3), 0), {})
    planned = gpu_memory.footprint(Weights(engine.file), [segment], CAPACITY)
    # Four heads, padded from 24 x 24; and three inputs of the convolution.
    assert planned.state_bytes == sum(buffer.size for buffer in device.states.values())
    assert planned.state_bytes == CAPACITY.state_slots * 4 * (4 * 32 * 32 + 3 * 192)


def test_too_large_a_head_is_refused(use_gpu, tmp_path):
    use_gpu()
    path = narrow("nemotron_h").but({"ssm.state_size": 513}).write(tmp_path / "m.gguf")
    with pytest.raises(UnsupportedError, match="512 keys in a head of recurrent state, not 513"):
        quantkit.load(path, device="cuda")
