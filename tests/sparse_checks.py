"""What the kernels of streams and sparse attention must do on any device, at sizes that leave ragged ends."""

import numpy as np

from quantkit import graph
from quantkit.graph import Hidden, Vector
from quantkit.graph.recording import Segment
from quantkit.graph.sparse import Indexer, Pool, Rotate, SparseAttention, StoreCells
from quantkit.graph.streams import StreamWeights
from quantkit.graph.weights import Form, Weight
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import NO_SLOT, PAGE, Span, pages_for, step_of
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice


class RandomVectors:
    """A weight's name is its width."""

    def form(self, name):
        return Form(type_named("F32"), 1, int(name))

    def read(self, name):
        values = np.random.default_rng(int(name)).uniform(-1, 1, (1, int(name))).astype(np.float32)
        return Weight(values.view(np.uint8), type_named("F32"))


def _vector(width):
    return Vector(width, str(width))


def indexer(heads, size, ratio, top, weighted=True):
    keys = StoreCells(1, Hidden(size), None, 0, ratio=ratio, for_index=True)
    return Indexer(top, Hidden(heads * size), Hidden(heads) if weighted else None, keys)


def _grouped(size, value_size):
    chosen, cells = (
        indexer(3, 32, 4, 30, False),
        StoreCells(1, Hidden(2 * size), Hidden(2 * value_size), 0, 2),
    )
    return SparseAttention(6 * value_size, Hidden(6 * size), cells, cells, chosen, 4, 0.05)


def _compressed(ratio, heads):
    near, far = StoreCells(1, Hidden(20), None, 0, window=70), StoreCells(1, Hidden(20), None, 0, ratio=ratio)
    return SparseAttention(20 * heads, Hidden(20 * heads), near, far, None, ratio, 0.05, _vector(heads))


def _without_tail():
    return SparseAttention(
        40, Hidden(40), None, StoreCells(1, Hidden(20), None, 0), indexer(3, 32, 4, 2), 4, 0.1
    )


def _channel_decays():
    decays = graph.elementwise(lambda x: x * x * -0.02, Hidden(3 * 24))
    beta = graph.elementwise(lambda x: x * x * 0.1, Hidden(3))
    return graph.DeltaRule(60, Hidden(72), Hidden(72), Hidden(60), decays, beta, 3, False, 1e-6, 0)


CASES = {
    "indexer-with-ties": (indexer(3, 32, 1, 37), "f16"),
    "indexer-of-two-teams": (indexer(20, 12, 3, 5), "f16"),
    "chosen-blocks-in-q8": (_grouped(32, 64), "q8_0"),
    "window-and-pooled": (_compressed(3, 18), "f16"),
    "blocks-longer-than-a-page": (_compressed(128, 2), "f16"),
    "first-rows-see-nothing": (_without_tail(), "f16"),
    "overlapping-pool": (Pool(140, Hidden(280), Hidden(280), _vector(3 * 280), 3, 0, False), "f16"),
    "mean-pool": (Pool(20, Hidden(20), None, None, 5, 0, False), "f16"),
    "rotate": (Rotate(60, Hidden(60), Hidden(24), 3, 8, 6), "f16"),
    "streams": (
        StreamWeights(15, Hidden(1101), _vector(15 * 1101), _vector(3), _vector(15), 3, 4, 1e-2, 1e-5),
        "f16",
    ),
    "dilated-conv": (graph.CausalConv(20, Hidden(20), _vector(60), None, True, 0, 1, 3), "f16"),
    "decay-by-channel": (_channel_decays(), "f16"),
}


def results(new_device, node, cache_type, steps):
    """Of each sequence. A step lists the rows that each has in it."""
    everything = graph.in_order(node)
    inputs = tuple(each for each in everything if isinstance(each, Hidden))
    totals = np.sum(steps, axis=0)
    each = pages_for(int(totals.max()))
    pages = np.random.default_rng(0).permutation(2 * each).reshape(2, each)
    capacity = Capacity(2 * each, max(map(sum, steps)), cache_type, cache_type, 2, 2 * each + 1)
    segment = Segment(inputs, tuple(other for other in everything if other not in inputs), (node,))
    program = new_device(RandomVectors(), capacity).load([segment], {})
    # Whole numbers make scores exact, and many equal. In Q8_0 they stay exact with a scale of 1 / 32.
    data = [
        [
            np.random.default_rng([own, n]).integers(-3, 4, (total, x.width)).astype(np.float32)
            for n, x in enumerate(inputs)
        ]
        for own, total in enumerate(totals)
    ]
    if cache_type == "q8_0":
        for rows in (rows for own in data for rows in own):
            rows[:, ::32] = 127 / 32
    found, done = [[], []], np.zeros(2, int)
    for counts in steps:
        parts = [(own, done[own], count) for own, count in enumerate(counts) if count]
        spans = [
            Span(
                [0] * count,
                first,
                pages[own],
                [(count, own if first else NO_SLOT, own)],
                (),
                pages[1 - own] + 1,
            )
            for own, first, count in parts
        ]
        program.begin(step_of(spans, []))
        program.run(
            0, [np.vstack([data[own][n][a : a + b] for own, a, b in parts]) for n in range(len(inputs))]
        )
        for own, rows in enumerate(np.split(program.fetch(0)[0], [counts[0]])):
            found[own].append(rows)
        done += counts
    return np.vstack(found[0] + found[1])


def steps_through(length):
    """A prompt, then decoding alone and together, of a long sequence and a short one."""
    return [(length - 8, 0), (3, PAGE // 4), (1, 0), (1, 1), (3, 2)]


def assert_as_reference(new_device, name, steps):
    got, want = (results(each, *CASES[name], steps) for each in (new_device, ReferenceDevice))
    assert want.std() > 0.05
    np.testing.assert_allclose(got, want, rtol=0, atol=0 if name.startswith("indexer") else 2e-4)
    return got
