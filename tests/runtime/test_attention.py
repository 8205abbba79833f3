"""The options of attention on the CPU, and what a device keeps of a sequence."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from quantkit import graph
from quantkit.errors import UnsupportedError
from quantkit.graph.recording import Recording, Segment
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.cpu import memory as cpu_memory
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.devices.reference.device import ReferenceDevice
from quantkit.runtime.plan import Plan
from tests.kernels.harness import nmse
from tests.runtime import attention_cases as cases
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.runtime.test_cpu_nodes import CACHE_NMSE, LooseWeights, attention_of, check_attention
from tests.runtime.test_steps import engine_of

on_cpu = partial(CpuDevice, threads=2)


@pytest.mark.parametrize("name", cases.CASES)
def test_an_option_agrees_with_the_reference(name):
    cases.check(name, on_cpu, CACHE_NMSE)


@pytest.mark.parametrize(("name", "size"), [("shared-for-logit-rows", 512), ("sequence", 72)])
def test_heads_of_gemma_4_and_of_vision_encoders(name, size):
    cases.check(name, on_cpu, CACHE_NMSE, size)


def test_sinks_and_caps_keep_their_bits_however_rows_are_batched():
    weights = LooseWeights()
    node, *_ = cases.sinks_and_a_cap(weights, 32)
    check_attention(node, [128] * 18 + [20, 1, 1], weights=weights)


@pytest.mark.parametrize("lengths", [[20] * 400 + [192], [4096] * 4], ids=["passages", "pictures"])
def test_steps_of_many_rows(lengths):
    node = replace(cases.plain(window=300), sight=graph.Sight.SEQUENCE)
    cases.compare(on_cpu, LooseWeights(), node, [dict(enumerate(lengths))], CACHE_NMSE)


@pytest.mark.parametrize("make_device", [on_cpu, ReferenceDevice], ids=["cpu", "reference"])
def test_pages_and_states_move_between_devices(make_device):
    cases.check_export(make_device)


@pytest.mark.parametrize("memory", [cpu_memory, gpu_memory], ids=["cpu", "gpu"])
def test_each_cache_is_counted_once_and_by_its_own_pages(memory):
    full, windowed = cases.plain(), replace(cases.plain(window=70), layer=1)
    again, (sharing, *_) = attention_of(2, 1, 32, 32, turned=32), cases.shared(None, 32, False)
    nodes = full, windowed, again, replace(sharing, q=windowed, source=windowed.cache)
    inputs = tuple(x for node in nodes for x in node.inputs if x not in nodes)
    segment = Segment(inputs, nodes, nodes)
    footprint = memory.footprint(LooseWeights(), [segment], Capacity(100, window_page_count=3))
    assert footprint.kv_cache_bytes == (100 + 3) * 64 * 2 * 32 * np.float16().nbytes


def test_a_shared_cache_gives_the_same_logits_for_any_rows_and_placement(mixed):
    engine = engine_of(mixed)
    model, seen = cases.SharingModel(engine.architecture), []

    def logits(engine, ranges, kept, **options):
        plan = Plan(model, engine.ops, [(engine.new_device(), layers) for layers in ranges], **options)
        pages = PageTable(4)
        assert not len(plan.run(pages.extend({"a": some_tokens(70)}, [])))
        return plan.run(pages.extend({"a": some_tokens(9), "b": some_tokens(5, seed=1)}, kept))

    want = logits(engine, [range(4)], range(14), taps={"blk.3.attn_q.weight": lambda x: seen.append(len(x))})
    assert seen == [70, 14]
    assert nmse(want, logits(engine_of(mixed, "reference"), [range(4)], range(14))) < INT8_MODEL_NMSE
    for ranges in ([range(4)], [range(2), range(2, 3), range(3, 4)]):
        np.testing.assert_array_equal(logits(engine, ranges, [13, 7, 8]), want[[13, 7, 8]])


def test_layers_that_share_a_cache_have_only_the_rows_of_logits_and_stay_with_it(mixed):
    engine = engine_of(mixed)
    model = cases.SharingModel(engine.architecture)
    recording = Recording(model, engine.ops, range(4), narrow=True)
    wide = set(recording.nodes) - graph.logit_nodes(recording.nodes)
    last = max((node for node in wide if node.matrices), key=lambda node: node.serial)
    assert last.weight == "blk.1.attn_v.weight"
    assert recording.tied_layers == {2, 3}
    with pytest.raises(UnsupportedError, match="KV cache of layer 1"):
        Recording(model, engine.ops, range(2, 4), embed=False)
