"""The attention kernels alone, against float64; and each option of the node against the reference."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from quantkit.graph import Sight
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda import attention
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.runtime.cache.step import PAGE, PageTable
from quantkit.runtime.devices.gpu.device import GpuDevice
from quantkit.runtime.plan import Plan
from tests.gpu import ON_HARDWARE
from tests.gpu.attention_checks import Bench
from tests.kernels.harness import nmse
from tests.runtime import attention_cases as cases
from tests.runtime.common import some_tokens
from tests.runtime.test_steps import engine_of
from tests.tiny_models import write_llama

HALF_NMSE = 2**-20  # queries and weights are rounded to halves

LLAMA = Heads(2, 1, 128, 128, PAGE, range(128))
QWEN = Heads(1, 11, 64, 96, PAGE, range(32), neox=True, normed=True, key_type="q8_0", value_type="q8_0")
GEMMA = Heads(1, 2, 256, 256, PAGE, range(256), neox=True, window=70, value_type="q8_0")
GROUPED = Heads(1, 3, 128, 64, PAGE, range(64), window=150, key_type="q8_0", value_type="q4_0")
LATENT = Heads(1, 3, 576, 512, PAGE, range(512, 576), latent=True, key_type="q8_0")
ODD = Heads(2, 3, 22, 10, PAGE, range(12), neox=True, window=9)
REAL = {
    "llama-2-7b": replace(LLAMA, kv_heads=32),
    "llama-3-70b": replace(LLAMA, kv_heads=8, group=8),
    "ling": Heads(
        4, 4, 128, 128, PAGE, range(64), neox=True, normed=True, key_type="q8_0", value_type="q8_0"
    ),
    "granite": Heads(8, 2, 64, 64, PAGE, range(64)),
    "gemma-3": Heads(4, 2, 256, 256, PAGE, range(256), neox=True, normed=True, window=1024),
    "deepseek": replace(LATENT, group=128, key_type="f16"),
}


@pytest.mark.parametrize(
    ("heads", "capability", "reverse"),
    [
        pytest.param(LLAMA, 90, False, id="llama"),
        pytest.param(QWEN, 75, True, id="qwen-on-turing"),
        pytest.param(QWEN, 70, False, id="qwen-on-volta"),
        pytest.param(GROUPED, 90, True, id="quantized-groups-on-hopper"),
        pytest.param(GEMMA, 80, True, id="gemma"),
        pytest.param(LATENT, 75, False, id="latent-on-turing"),
        pytest.param(LATENT, 70, True, id="latent-on-volta"),
        pytest.param(LATENT, 61, True, id="latent-on-pascal"),
        pytest.param(
            replace(GEMMA, key_size=64, value_size=64, rotated=range(64), value_type="q4_0"),
            86,
            True,
            id="q4-values",
        ),
        pytest.param(ODD, 80, False, id="odd-sizes"),
    ],
)
def test_prompts_and_tokens_of_two_sequences(use_gpu, heads, capability, reverse):
    bench = Bench(use_gpu("cuda", capability, processors=12, reverse=reverse), heads, 300)
    bench.check(a=1)
    bench.check(b=5, a=62)
    bench.check(a=1, b=1)  # the last of a page
    bench.check(a=1)
    if heads.latent and not ON_HARDWARE:
        return
    bench.check(a=191)
    bench.check(b=1, a=1)  # past the short contexts, so that the positions are split
    bench.check(a=1)
    bench.check(a=3)


@pytest.mark.parametrize("window", [None, 1400])
def test_more_tiles_than_splits(use_gpu, window):
    heads = Heads(1, 1, 32, 32, PAGE, range(32), window=window)
    bench = Bench(use_gpu("cuda", 80, processors=10, reverse=window is None), heads, 1500)
    for length in (1000, 1, 450, 1, 1, 2):
        bench.check(a=length)


def test_the_kernels_that_serve_a_step(use_gpu):
    bench = Bench(use_gpu("cuda", 90, processors=12), LLAMA, 300)
    assert bench.check(a=256) == ["store_kv", "attend_wgmma"]
    assert bench.check(a=1) == ["attend_token"]
    assert bench.check(a=2) == ["store_kv", "attend_prompt", "merge"]
    assert bench.check(a=33) == ["store_kv", "attend_wgmma", "merge"]


def test_volta_decodes_on_tensor_cores_where_heads_share_a_kv_head(use_gpu):
    gpu = use_gpu("cuda", 70)
    bench = Bench(gpu, QWEN, 64)
    assert bench.check(a=1) == ["store_kv", "attend_prompt", "merge"]
    assert dict(bench.kernel.constants)["warp_queries"] == 8
    bench.gpu = gpu.variant(choices=replace(gpu.choices, mma_group=QWEN.group + 1))
    assert bench.check(a=1) == ["store_kv", "attend", "merge"]


def test_queries_beyond_the_range_of_halves(use_gpu):
    bench = Bench(use_gpu("cuda", 90), LLAMA, 64, query_size=1e5, key_size=1e-2)
    bench.layer = replace(bench.layer, scale=bench.layer.scale * 2e-3)
    bench.check(a=20)
    bench.check(a=1)


def on_gpu(weights, capacity):
    return GpuDevice(weights, capacity, Choice("cuda", 0).open_gpu())


@pytest.mark.parametrize(
    ("name", "capability"),
    [*product(cases.CASES, (70, 90)), ("sinks-in-window-pages", 61), ("through-span", 61)],
)
def test_an_option_agrees_with_the_reference(use_gpu, name, capability):
    """Only heads of 64 values or more take wgmma."""
    use_gpu("cuda", capability, processors=12)
    cases.check(name, on_gpu, HALF_NMSE, 64 if capability == 90 else 32)


@pytest.mark.parametrize(
    ("name", "size", "capability"),
    [("shared-for-logit-rows", 512, 75), ("sequence", 72, 80), ("span", 72, 70)],
)
def test_heads_of_gemma_4_and_of_vision_encoders(use_gpu, name, size, capability):
    use_gpu("cuda", capability, processors=12, reverse=True)
    cases.check(name, on_gpu, HALF_NMSE, size)


def test_a_step_of_hundreds_of_sequences(use_gpu):
    use_gpu("cuda", 90)
    node = replace(cases.plain(), sight=Sight.SEQUENCE)
    cases.compare(on_gpu, None, node, [dict(enumerate([3] * 299 + [200]))], HALF_NMSE)


def test_a_model_with_a_shared_cache_and_host_inputs(use_gpu, tmp_path):
    use_gpu("cuda", 90)
    shape = {"width": 64, "ffn": 96, "heads": 2, "kv_heads": 1, "key_length": 32, "vocab": 300}
    engine = engine_of(write_llama(tmp_path / "m.gguf", **shape, layers=4, context_length=128), "reference")
    model, tokens = cases.SharingModel(engine.architecture), some_tokens(20, vocabulary=300)

    def logits(*placement):
        plan, pages = Plan(model, engine.ops, placement), PageTable(2)
        steps = (
            ({"a": tokens}, []),
            ({"a": tokens, "b": [5]}, [20, 3, 4]),
            ({"a": tokens}, [19]),
            ({"b": [7]}, [0]),
        )
        return np.vstack([plan.run(pages.extend(*step)) for step in steps])

    want, gpu = logits((engine.new_device(), range(4))), Choice("cuda", 0)
    assert nmse(logits((engine.new_device(gpu), range(4))), want) < 4 * HALF_NMSE
    assert (
        nmse(logits((engine.new_device(gpu), range(3)), (engine.new_device(), range(3, 4))), want)
        < 4 * HALF_NMSE
    )


def test_pages_and_states_move_between_devices(use_gpu):
    use_gpu("cuda", 90)
    cases.check_export(on_gpu)


def test_rotation_is_exact_a_million_positions_on():
    frequencies = np.array([1.0, 0.01, 1e-6, 7.0])
    turns = attention.rope_speeds(frequencies).astype(np.uint64) * 10**6 % 2**32 / 2**32
    np.testing.assert_allclose(np.exp(2j * np.pi * turns), np.exp(1j * frequencies * 10**6), atol=1e-3)


@pytest.mark.skipif(not ON_HARDWARE, reason="too slow to emulate")
@pytest.mark.parametrize(
    ("name", "capability"), [*((name, None) for name in REAL), ("ling", 75), ("ling", 70), ("deepseek", 70)]
)
def test_real_heads_at_long_contexts(use_gpu, name, capability):
    many_heads = REAL[name].count * REAL[name].key_size > 4000
    bench = Bench(use_gpu("cuda", capability), REAL[name], 9000)
    for length in [512, 1000] if many_heads else [512, 1000, *[1024] * 6]:
        bench.check(a=length)
        bench.check(a=1)
    bench.check(b=17, a=5)
    bench.check(a=1, b=1)
