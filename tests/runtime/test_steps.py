"""The general form of a step: any rows, sequences, layers and devices."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.errors import ContextFullError
from quantkit.format import open_gguf
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Weight
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.kernels.harness import nmse
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import write_llama

LAYERS = range(4)


def engine_of(path, backend="cpu", **settings):
    return Engine(open_gguf(path), Settings(backend=backend, **settings))


def plan_of(engine, layers=LAYERS, **options):
    return Plan(engine.architecture, engine.ops, [(engine.new_device(), layers)], **options)


def whole_step(tokens):
    return PageTable(4).extend({"only": tokens}, range(len(tokens)))


@pytest.fixture(params=["cpu", "reference"])
def engine(request, mixed):
    return engine_of(mixed, request.param)


def assert_same(engine, got, want):
    """BLAS, which the reference uses, sums in an order that depends on the shape."""
    exact = type(engine.new_device()).__name__ == "CpuDevice"
    np.testing.assert_allclose(got, want, rtol=0, atol=0 if exact else 5e-3)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_logits_depend_on_neither_threads_nor_rows(cpu, mixed, threads):
    tokens = some_tokens(200 + sum(range(1, 17)))  # the small steps cross a page and a span
    want = quantkit.load(mixed, threads=1).logits(tokens)
    plan, pages = plan_of(engine_of(mixed, threads=threads)), PageTable(8)
    start = 0
    for rows in [200, *range(1, 17)]:
        got = plan.run(pages.extend({0: tokens[start : start + rows]}, range(rows)))
        np.testing.assert_array_equal(got, want[start : start + rows])
        start += rows


def test_two_sequences_in_one_step(engine):
    first, second = some_tokens(150, seed=1), some_tokens(90, seed=2)
    want_first, want_second = engine.all_logits(first), engine.all_logits(second)
    plan, pages = plan_of(engine), PageTable(5)
    plan.run(pages.extend({"a": first[:60], "b": second[:20]}, []))
    got = plan.run(pages.extend({"b": second[20:89], "a": first[60:149]}, [157, 0, 68, 69]))
    assert_same(engine, got, [want_first[148], want_second[20], want_second[88], want_first[60]])
    step = pages.extend({"a": first[149:], "b": second[89:]}, [0, 1])
    assert step.pages[0].tolist() == [0, 3, 4]
    assert_same(engine, plan.run(step), [want_first[-1], want_second[-1]])


def test_a_model_in_two_halves(engine):
    tokens = some_tokens(30)
    want, step = engine.all_logits(tokens), whole_step(tokens)
    hidden = plan_of(engine, LAYERS[:2], head=False).run(step)
    assert hidden.shape == (30, 256)
    assert_same(engine, plan_of(engine, LAYERS[2:], embed=False).run(step, hidden), want)
    halves = [(engine.new_device(), LAYERS[:1]), (engine.new_device(), LAYERS[1:])]
    assert_same(engine, Plan(engine.architecture, engine.ops, halves).run(step), want)


def test_halves_on_different_kinds_of_device(mixed):
    fast, plain = engine_of(mixed), engine_of(mixed, "reference")
    plan = Plan(
        fast.architecture, fast.ops, [(plain.new_device(), LAYERS[:2]), (fast.new_device(), LAYERS[2:])]
    )
    assert nmse(plan.run(whole_step(some_tokens(30))), plain.all_logits(some_tokens(30))) < INT8_MODEL_NMSE


def test_hidden_states_are_checked(engine):
    with pytest.raises(quantkit.Error, match=r"shape \(3, 256\)"):
        plan_of(engine, embed=False).run(whole_step([1, 2, 3]), np.zeros((2, 256), np.float32))
    with pytest.raises(quantkit.Error, match="tokens alone"):
        plan_of(engine).run(whole_step([1]), np.zeros((1, 256), np.float32))


def test_a_tap_sees_the_input_of_its_matmul(engine):
    seen, tokens = {}, some_tokens(20)
    names = ["blk.0.attn_v.weight", "blk.2.ffn_down.weight", "token_embd.weight"]
    taps = {name: lambda x, name=name: seen.update({name: x.copy()}) for name in names}
    assert_same(engine, plan_of(engine, taps=taps).run(whole_step(tokens)), engine.all_logits(tokens))
    assert [seen[name].shape for name in names] == [(20, 256), (20, 512), (20, 256)]
    embedding, gain = (engine.new_device().weight(n).decoded() for n in (names[2], "blk.0.attn_norm.weight"))
    x = embedding[tokens]
    np.testing.assert_allclose(
        seen[names[0]], x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-5) * gain, atol=1e-5
    )
    with pytest.raises(quantkit.Error, match=r"No matmul.*blk\.9"):
        plan_of(engine, taps={"blk.9.attn_q.weight": print})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_replaced_weight_is_used_from_the_next_step(tmp_path, tiny, backend):
    name, tokens = "blk.1.ffn_down.weight", some_tokens(10)
    other = write_llama(tmp_path / "other.gguf", types={name: "Q4_0"})
    engine = engine_of(tiny, backend)
    device = engine.new_device()
    plan = Plan(engine.architecture, engine.ops, [(device, range(2))])
    before = plan.run(whole_step(tokens))
    data = open_gguf(other).tensors[name].data
    device.replace_weight(name, Weight(data, type_named("Q4_0")))
    after = plan.run(whole_step(tokens))
    np.testing.assert_array_equal(after, quantkit.load(other, backend=backend).logits(tokens))
    assert np.abs(after - before).max() > 0.5
    with pytest.raises(quantkit.Error, match="shape"):
        device.replace_weight(name, Weight(data[1:], type_named("Q4_0")))


def test_pages_run_out_cleanly_and_come_back():
    pages = PageTable(3)
    pages.extend({"a": [0] * 100}, [])
    with pytest.raises(ContextFullError):
        pages.extend({"a": [0], "b": [0] * 65}, [])
    pages.truncate("a", 64)
    step = pages.extend({"b": [0] * 65}, [])
    assert (step.pages.tolist(), step.positions[0]) == ([[1, 2]], 0)
    pages.truncate("b", 0)
    assert pages.extend({"a": [0]}, []).cells.tolist() == [64]


def test_more_sequences_than_pages_and_spans_beyond_the_step_are_refused(tmp_path):
    plan = plan_of(engine_of(write_llama(tmp_path / "m.gguf", layers=4), "reference", context=128))
    with pytest.raises(quantkit.Error, match="3 sequences, but the KV cache has 2 page"):
        plan.run(PageTable(3).extend({name: [1] for name in "abc"}, [0]))
    step = PageTable(2).extend({"a": [1, 2, 3], "b": [4, 5]}, [0])
    spans = np.array([[0, 3]] * 3 + [[0, 2]] * 2)
    assert len(plan.run(replace(step, spans=spans))) == 1
    for stop in (1, 3):
        spans[-1, 1] = stop
        with pytest.raises(quantkit.Error, match=f"at position 1 stops at {stop}, and the step at 2"):
            plan.run(replace(step, spans=spans))
