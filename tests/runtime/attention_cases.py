"""Attention with each of its options, and the steps that exercise them. Every device runs them."""

from dataclasses import replace

import numpy as np

from quantkit import graph
from quantkit.graph import Sight
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.runtime.cache.step import PAGE, PageTable, Store, pages_for
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice
from tests.kernels.harness import nmse
from tests.runtime.test_cpu_nodes import LooseWeights, attention_of, normal

OPS = graph.Ops(None)
IMAGE = 50  # positions in a span


def loaded(device, output):
    """A function of a step and its inputs' rows."""
    nodes = graph.in_order(output)
    inputs = tuple(node for node in nodes if isinstance(node, graph.Hidden))
    own = [node for node in nodes if node not in inputs]
    program = device.load([Segment(inputs, tuple(own), (output,), frozenset(graph.logit_nodes(own)))], {})

    def run(step, seed=0):
        program.begin(step)
        program.run(0, normal(len(step.tokens), *(node.width for node in inputs), seed=seed))
        return program.fetch(0)[0]

    return run


def steps_of(lengths, page_count, *, window=None, images=False):
    """Each of `lengths` says how sequences grow. Window pages out of sight are page 0, which none writes."""
    table = PageTable(page_count)
    for growth in lengths:
        rows = sum(growth.values())
        step = table.extend({name: [0] * n for name, n in growth.items()}, sorted({0, rows // 2, rows - 1}))
        firsts = np.array([step.positions[step.sequences == s].min() for s in range(len(growth))])
        if images:  # which end with the step
            stops = (firsts + list(growth.values()))[step.sequences]
            starts = step.positions - (step.positions - firsts[step.sequences]) % IMAGE
            spans = np.stack([starts, np.minimum(starts + IMAGE, stops)], axis=1)
            turns = np.stack([starts // 2, step.positions % 7, step.positions // 7, starts], axis=1)
            step = replace(step, spans=spans, coordinates=turns)
        if window:
            is_seen = np.arange(step.pages.shape[1]) >= (firsts[:, None] + 1 - window) // PAGE
            step = replace(step, window_pages=np.where(is_seen, page_count - step.pages, 0))
        yield step


def compare(make_device, weights, output, lengths, limit, *, unlike=None, window=None, images=False):
    """With the reference, on caches full of NaN. The reference's result for `unlike` must be far off."""
    totals = {name: sum(growth.get(name, 0) for growth in lengths) for each in lengths for name in each}
    pages, rows = sum(map(pages_for, totals.values())), max(sum(growth.values()) for growth in lengths)
    capacity = Capacity(pages, rows, window_page_count=pages + 1 if window else 0)

    def results(device, output):
        run = loaded(device, output)
        for kind, count in ((Store.PAGES, pages), (Store.WINDOW_PAGES, capacity.window_page_count)):
            device.write(kind, range(count), np.full((count, device.item_bytes(kind)), 0xFF, np.uint8))
        steps = steps_of(lengths, pages, window=window, images=images)
        return [run(step, seed) for seed, step in enumerate(steps)]

    got = results(make_device(weights, capacity), output)
    want = results(ReferenceDevice(weights, capacity), output)
    for growth, own, expected in zip(lengths, got, want, strict=True):
        assert nmse(own, expected) < limit, growth
    if unlike:
        assert nmse(np.vstack(results(ReferenceDevice(weights, capacity), unlike)), np.vstack(want)) > 1e-3


GROWING = [{"a": 1}, {"a": 120, "b": 3}, {"b": 1, "a": 1}, {"a": 150}, {"a": 1}, {"a": 2}]


def plain(size=32, window=None):
    return attention_of(2, 1, size, size, turned=size, window=window, neox=True)


def sinks_and_a_cap(weights, size):
    sinks = weights.vector("sinks", 2, 3.0)
    node = replace(plain(size, 70), sinks=sinks, soft_cap=2.0)
    return node, GROWING, {"unlike": replace(node, sinks=None), "window": 70}


def a_cap(weights, size):
    node, *_ = sinks_and_a_cap(weights, size)
    return node, GROWING[:3], {"unlike": replace(node, soft_cap=0.0)}


def sight(weights, size, kind, window):
    node = replace(plain(size, window), sight=kind)
    lengths = [{"a": 270, "b": 1, "c": 5}, {"d": 1}] if kind is Sight.SEQUENCE else GROWING
    return node, lengths, {"unlike": replace(node, sight=Sight.CAUSAL), "images": True}


def axes(weights, size):
    node = plain(size)
    rope = Rope(node.rope.frequencies, 1.0, neox=True, axes=tuple(i % 4 for i in range(size // 2)))
    unlike = replace(node, rope=replace(rope, axes=()))
    return replace(node, rope=rope), GROWING[:3], {"unlike": unlike, "images": True}


def shared(weights, size, narrow):
    source = replace(plain(size, 70), sight=Sight.THROUGH_SPAN)
    q = OPS.logit_rows(source) if narrow else source
    node = OPS.shared_attention(q, source.cache, rope=source.rope, scale=source.scale, sight=source.sight)
    return node, GROWING, {"window": 70, "images": True}


CASES = {
    "sinks-in-window-pages": (sinks_and_a_cap,),
    "cap": (a_cap,),
    "through-span": (sight, Sight.THROUGH_SPAN, 20),
    "span": (sight, Sight.SPAN, None),
    "sequence": (sight, Sight.SEQUENCE, None),
    "sequence-in-a-window": (sight, Sight.SEQUENCE, 40),
    "axes": (axes,),
    "shared": (shared, False),
    "shared-for-logit-rows": (shared, True),
}


def check(name, make_device, limit, size=32):
    (build, *arguments), weights = CASES[name], LooseWeights()
    output, lengths, options = build(weights, size, *arguments)
    compare(make_device, weights, output, lengths, limit, **options)


def check_export(make_device):
    """A sequence goes on from other pages and another slot of a new device as if it had stayed."""
    weights, full = LooseWeights(), plain()
    mixed = graph.CausalConv(full.width, full, weights.vector("taps", 4 * full.width), None, False, 1)
    output = replace(plain(window=70), q=mixed, layer=2)
    capacity = Capacity(5, state_slots=2, window_page_count=6)
    old, new = make_device(weights, capacity), make_device(weights, capacity)
    prompt, token = steps_of([{"a": 150}, {"a": 1}], 5, window=70)
    run, resumed = loaded(old, output), loaded(new, output)
    run(prompt)
    new.write(Store.PAGES, [3, 4, 0], old.read(Store.PAGES, token.pages[0].tolist()))
    new.write(Store.WINDOW_PAGES, [1, 2], old.read(Store.WINDOW_PAGES, token.window_pages[0, 1:].tolist()))
    new.write(Store.STATES, [1], old.read(Store.STATES, [0]))
    new.copy_page(0, 1)
    new.copy_page(2, 4, windowed=True)
    places = {"pages": [[3, 4, 1]], "window_pages": [[0, 1, 4]], "state_runs": [[0, 1, 1, 1]]}
    moved = replace(token, **{name: np.array(value) for name, value in places.items()})
    np.testing.assert_array_equal(resumed(moved), run(token))
    assert 0 < new.item_bytes(Store.PAGES) == new.item_bytes(Store.WINDOW_PAGES)


class SharingModel:
    """A Llama of four layers whose last two read the cache of layer 1. They also have host inputs."""

    def __init__(self, llama):
        self.llama, self.embed, self.head = llama, llama.embed, llama.head
        self.layer_count, self.width, self.vocabulary = llama.layer_count, llama.width, llama.vocabulary

    def layer(self, ops, x, index):
        llama, name, size = self.llama, f"blk.{index}.", self.llama.key_size
        if index < 2:
            return llama.layer(ops, x, index)
        q = ops.linear(ops.rms_norm(x, name + "attn_norm", 1e-5), name + "attn_q", llama.heads[index] * size)
        source = graph.CacheShape(1, llama.kv_heads[1], size, size)
        h = ops.shared_attention(q, source, rope=llama.rope, scale=llama.score_scale)
        factor = graph.Input(1, lambda step, _: np.cos(step.positions[:, None], dtype=np.float32))
        return x + ops.linear(h, name + "attn_output", self.width) + self.embed(ops) * factor
