"""Single nodes on the CPU against the reference, at sizes that whole models do not reach.

Both devices get the same inputs, so rounding cannot send a token to different experts.
"""

import ctypes
import itertools
import mmap
import os
import sys

import numpy as np
import pytest

from quantkit import graph
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Form, Weight
from quantkit.reference import formulas
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference.device import ReferenceDevice
from tests.kernels.harness import INT8_NMSE, nmse

FLOAT_NMSE = 1e-11
CACHE_NMSE = 1e-7  # the last bit of a rotated key can change how it rounds in the cache


class LooseWeights(dict):
    def add(self, name, rows, columns, kind="F32", deviation=None):
        rng, ggml_type = np.random.default_rng(len(self)), type_named(kind)
        data = random_blocks(ggml_type, rows, columns, rng, deviation=deviation or columns**-0.5)
        self[name] = Weight(data, ggml_type)
        return name

    def vector(self, name, width, deviation=1.0):
        return graph.Vector(width, self.add(name, 1, width, deviation=deviation))

    def form(self, name):
        return Form(self[name].ggml_type, *self[name].shape)

    def read(self, name):
        return self[name]


def runner(device, output, taps=None):
    """A function of a step and its inputs' rows, which are in the order that they were made."""
    nodes = graph.in_order(output)
    inputs = tuple(node for node in nodes if isinstance(node, graph.Hidden))
    own = tuple(node for node in nodes if node not in inputs)
    program = device.load([Segment(inputs, own, (output,))], taps or {})

    def run(step, *rows):
        program.begin(step)
        program.run(0, rows)
        return program.fetch(0)[0]

    return run


def step_of(rows):
    return PageTable(4).extend({0: [0] * rows}, [])


def normal(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((rows, width), dtype=np.float32) for width in widths]


def on_both(weights, output, *rows, taps=(None, None)):
    devices = CpuDevice(weights, Capacity(4), threads=2), ReferenceDevice(weights, Capacity(4))
    return [runner(d, output, t)(step_of(len(rows[0])), *rows) for d, t in zip(devices, taps, strict=True)]


def experts_of(router, width=40, inner=24, kinds=("F32", "F32", "F32"), bias=False):
    weights, count = LooseWeights(), router.experts
    x, logits = graph.Hidden(width), graph.Hidden(count)
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    for (name, (rows, columns)), kind in zip(shapes.items(), kinds, strict=True):
        weights.add(name, count * rows, columns, kind)
    vector = weights.vector("bias", count, 0.2) if bias else None
    return weights, graph.Experts(width, x, logits, vector, router, *shapes, inner, addend=x)


ROUTERS = {
    "softmax": graph.Router(33, 5, normalise=True),
    "every-expert": graph.Router(2, 2, scale=0.5),
    "deepseek": graph.Router(256, 8, sigmoid=True, groups=8, groups_used=4, normalise=True, scale=2.5),
    "deepseek-v2": graph.Router(160, 6, groups=8, groups_used=3, groups_by_best=True),
    "small-groups": graph.Router(12, 4, groups=4, groups_used=2),
}


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_routing(router):
    weights, node = experts_of(router, bias=router.groups > 1)
    x, logits = normal(256, 40, router.experts)
    logits[:20] = logits[:20].round()  # ties
    logits[20] = 0
    logits[21] -= 30  # sigmoid chances that sum to under the floor
    got, want = on_both(weights, node, x, logits)
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_a_logit_that_is_nan_spoils_only_its_row():
    weights, node = experts_of(ROUTERS["deepseek"], bias=True)
    x, logits = normal(3, 40, 256)
    logits[0, 200], logits[2] = np.nan, np.nan
    got = runner(CpuDevice(weights, Capacity(4), threads=2), node)(step_of(3), x, logits)
    assert np.isnan(got).all(axis=1).tolist() == np.isnan(got).any(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("kinds", [("Q4_K", "F16", "Q8_0"), ("IQ4_NL", "Q4_0", "F32")], ids="-".join)
def test_experts_of_mixed_types_depend_on_neither_rows_nor_threads_nor_layout(kinds):
    weights, node = experts_of(ROUTERS["softmax"], 256, 96, kinds)
    x, logits = normal(256, 256, 33)
    logits[:, 32] += 3  # more tokens than one batch holds
    got, want = on_both(weights, node, x, logits)
    assert nmse(got - x, want - x) < 4 * INT8_NMSE
    for threads, mapped in [(1, ()), (5, ("up",)), (3, ("gate", "up", "down"))]:
        run = runner(CpuDevice(weights, Capacity(4), threads, mapped), node)
        for rows in (1, 2, 256, 1, 19):
            np.testing.assert_array_equal(run(step_of(rows), x[-rows:], logits[-rows:]), got[-rows:])


def test_a_tap_sees_the_rows_of_its_expert():
    weights, node = experts_of(ROUTERS["softmax"])
    x, logits = normal(200, 40, 33)
    logits[:, 3], logits[:, 4] = 9, -9
    keys, seen = ["gate", "down", *itertools.product(("up", "down"), (2, 3, 4))], ({}, {})
    taps = [{key: lambda x, k=key, s=side: s.update({k: x.copy()}) for key in keys} for side in seen]
    on_both(weights, node, x, logits, taps=taps)
    assert seen[0].keys() == seen[1].keys() == {key for key in keys if key[1] != 4}
    for key, rows in seen[0].items():
        np.testing.assert_allclose(rows, seen[1][key], atol=1e-5)


def resident_pages(array):
    flags = (ctypes.c_ubyte * (array.size // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(
        ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size), flags
    )
    return np.array(flags) & 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs mincore and posix_fadvise")
def test_only_the_chosen_experts_are_read_from_the_file(tmp_path):
    weights, node = experts_of(ROUTERS["softmax"], 256, 256)
    for name, weight in weights.items():
        with (tmp_path / name).open("w+b") as file:
            file.write(weight.data)
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        weights[name] = Weight(data.reshape(weight.data.shape), weight.ggml_type)
        if resident_pages(data).any():
            pytest.skip("this file system keeps its files in memory")
    x, logits = normal(1, 256, 33)
    runner(CpuDevice(weights, Capacity(4), 2, mapped=weights), node)(step_of(1), x, logits)
    for weight in weights.values():
        read = resident_pages(weight.data).reshape(33, -1).any(axis=1)
        assert set(np.flatnonzero(read)) == set(np.argsort(logits[0])[-5:])


@pytest.mark.parametrize(
    ("kind", "stride", "columns", "size"),
    [("Q8_0", 96, 64, 64), ("Q8_0", 48, 32, 24), ("F32", 30, 20, 32), ("F32", 32, 20, 5)],
)
def test_head_matmul_and_join(kind, stride, columns, size):
    weights, x = LooseWeights(), graph.Hidden(3 * stride)
    product = graph.HeadMatmul(3 * size, x, weights.add("heads", 3 * size, columns, kind), 3, columns)
    joined = graph.Join(3 * (size + stride - columns), product, x, 3)
    got, want = on_both(weights, joined, *normal(140, x.width))
    assert nmse(got, want) < (FLOAT_NMSE if kind == "F32" else INT8_NMSE)


def test_head_norms_of_columns_scales_caps_and_gelu():
    weights, x = LooseWeights(), graph.Hidden(90)
    heads = graph.RmsNorm(60, graph.Columns(60, x, 7), weights.vector("heads", 20), 1e-3)
    whole = graph.RmsNorm(60, graph.Columns(60, x, 30), weights.vector("whole", 60), 1e-3)
    gated = graph.Elementwise(60, (whole * 3.0, heads), formulas.GELU_GATED)
    product = graph.Matmul(60, gated, weights.add("matrix", 60, 60), addend=whole, scale=0.7)
    got, want = on_both(weights, graph.elementwise(formulas.soft_cap, product * 2.0, 5.0), *normal(9, 90))
    np.testing.assert_allclose(got, want, atol=2e-5)


def attention_of(group, kv_heads, key_size, value_size, turned, latent=False, window=None, **style):
    q, k = graph.Hidden(group * kv_heads * key_size), graph.Hidden(kv_heads * key_size)
    v = None if latent else graph.Hidden(kv_heads * value_size)
    rope = Rope(100.0 ** -np.linspace(0, 1, turned // 2), 1.1, **style)
    return graph.Attention(
        group * kv_heads * value_size, q, k, v, 0, kv_heads, rope, 2 / key_size**0.5, window
    )


def check_attention(node, lengths, key_type="f16", value_type="f16", most_rows=256, weights=None):
    """Two sequences, whose pages interleave, grow by steps of those lengths. Then again, cut another way."""
    capacity, total = Capacity(2 * sum(lengths) // 64 + 2, most_rows, key_type, value_type), sum(lengths)
    rows = [
        normal(total, *(each.width for each in node.inputs if isinstance(each, graph.Hidden)), seed=seed)
        for seed in (1, 2)
    ]

    def outputs(device, lengths):
        run, pages, start, parts = runner(device, node), PageTable(capacity.page_count), 0, []
        for length in lengths:
            step = pages.extend({"a": [0] * length, "b": [0] * length}, [])
            inputs = [
                np.concatenate([x[start : start + length] for x in both]) for both in zip(*rows, strict=True)
            ]
            parts.append(run(step, *inputs).reshape(2, length, -1))
            start += length
        return np.concatenate(parts, axis=1)

    got, want = (
        outputs(d, lengths) for d in (CpuDevice(weights, capacity, 3), ReferenceDevice(weights, capacity))
    )
    assert max(nmse(got[:, part], want[:, part]) for part in (slice(None), slice(-2, None))) < CACHE_NMSE
    np.testing.assert_array_equal(outputs(CpuDevice(weights, capacity, 1), lengths[::-1]), got)


def test_quantized_caches_and_a_window(cpu):
    node = attention_of(2, 2, 64, 96, turned=32, window=100, neox=True)
    check_attention(node, [128] * 4 + [90, 1, 1], "q8_0", "q8_0")


@pytest.mark.parametrize(("key_type", "value_type"), [("q8_0", "f16"), ("f16", "q8_0")])
def test_keys_and_values_of_different_types(key_type, value_type):
    check_attention(attention_of(1, 2, 32, 32, turned=32), [70, 1], key_type, value_type)


@pytest.mark.parametrize("window", [None, 1, 256, 700])
def test_a_context_of_more_spans_than_shares(window):
    check_attention(attention_of(1, 1, 10, 6, turned=6, window=window, neox=True), [128] * 18 + [20, 1, 1])


@pytest.mark.parametrize("key_type", ["f16", "q8_0"])
def test_deepseeks_latent_attention(key_type):
    node = attention_of(128, 1, 576, 512, turned=64, latent=True, last=True)
    check_attention(node, [13, 1], key_type, most_rows=26)


def test_narrow_latents(cpu):
    check_attention(attention_of(13, 1, 28, 20, turned=8, latent=True, last=True), [128] * 4 + [9, 1])
