"""Every architecture on the GPU backends, against the NumPy interpreter."""

from collections import defaultdict

import numpy as np
import pytest

from quantkit.format import open_gguf
from quantkit.graph.recording import Recording
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.runtime.cache.step import PageTable, pages_for
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import emulation_of
from tests.kernels.harness import nmse
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import CASES, HYBRIDS, MIXED_TYPES

GPU, REFERENCE = Choice("cuda", 0), Choice("reference")
FLOAT_MODEL_NMSE = 1e-5  # halves in attention leave about 1e-6, and a wrong formula more than 1e-2
SIZES = [300, 1, 1, 1, 1, 5, 700, 1, 1, 1, 1, 3] if ON_HARDWARE else [16, 1, 1, 3, 1]
TYPES = MIXED_TYPES if ON_HARDWARE else {"*ffn_up*": "Q4_0", "*": "Q8_0"}  # each type is more to compile

on_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="too slow to emulate")


def narrow(name):
    """Its matrices are quick to emulate. Heads and state keep their sizes, and so their kernels."""
    widths = ("feed_forward_length", "expert_feed_forward_length", "moe_latent_size")
    usual = {"embedding_length": 64, "feed_forward_length": 64}
    return CASES[name].but(
        usual | {key: value and 64 for key, value in CASES[name].keys.items() if key in widths}
    )


def plan_of(path, home, away=None, names=(), taps=None, **settings):
    engine = Engine(open_gguf(path), Settings(**settings))
    capacity = Capacity(pages_for(2048), 1024, *(settings.get(f"cache_type_{part}", "f16") for part in "kv"))
    device, other = engine.new_device(home, capacity), away and engine.new_device(away, capacity)
    layers = range(engine.architecture.layer_count)
    return Plan(engine.architecture, engine.ops, [(device, layers)], dict.fromkeys(names, other), taps=taps)


def logits_of(plan, sizes=SIZES):
    pages, parts = PageTable(32), np.split(np.array(some_tokens(sum(sizes))), np.cumsum(sizes)[:-1])
    return np.concatenate([plan.run(pages.extend({0: part.tolist()}, range(len(part)))) for part in parts])


def assert_agree(got, want, limit, has_experts):
    """Rounding may turn a near tie between experts, which spoils a row; but not most rows of a kind."""
    errors = np.array([nmse(row, wanted) for row, wanted in zip(got, want, strict=True)])
    if not has_experts:
        assert errors.max() < limit
    sizes = np.repeat(SIZES, SIZES)
    for kind in (sizes == 1, (sizes > 1) & (sizes <= 8), sizes > 8):
        assert np.mean(errors[kind] < limit) > 0.6, errors[kind]


def check(path, name, backend, limit, **settings):
    got, want = (logits_of(plan_of(path, on, **settings)) for on in (Choice(backend, 0), REFERENCE))
    assert_agree(got, want, limit, "expert_count" in CASES[name].keys)


@pytest.mark.parametrize("name", CASES)
def test_in_float32(use_gpu, tmp_path, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    case = narrow(name) if name in HYBRIDS and not ON_HARDWARE else CASES[name]
    check(case.write(tmp_path / "m.gguf"), name, "cuda", FLOAT_MODEL_NMSE)


@pytest.mark.parametrize(
    ("name", "backend", "capability"),
    [
        *((name, backend, None) for name in CASES for backend in ("cuda", "triton") if ON_HARDWARE),
        ("deepseek2", "cuda", 70),
        ("bailingmoe2", "cuda", 75),
    ],
)
def test_in_mixed_types_with_a_q8_0_cache(use_gpu, tmp_path, name, backend, capability):
    use_gpu(backend, capability)
    path = CASES[name].write(tmp_path / "m.gguf", types=TYPES)
    # Both sides round the cache, and a small difference before that can make it a whole code.
    check(path, name, backend, 2 * INT8_MODEL_NMSE, cache_type_k="q8_0", cache_type_v="q8_0")


def test_experts_and_heads_on_triton(use_gpu, tmp_path):
    use_gpu("triton")
    small = {"block_count": 1, "leading_dense_block_count": 0, "embedding_length": 64}
    small |= {"attention.head_count": 2, "attention.head_count_kv": 2, "expert_feed_forward_length": 32}
    path = CASES["deepseek2-older"].but(small).write(tmp_path / "m.gguf")
    got, want = (logits_of(plan_of(path, on), [9, 1]) for on in (Choice("triton", 0), REFERENCE))
    assert nmse(got, want) < FLOAT_MODEL_NMSE


@on_hardware
def test_deepseeks_own_head_sizes(use_gpu, tmp_path):
    use_gpu()
    sizes = {"head_count": 16, "kv_lora_rank": 512, "key_length": 576, "value_length": 512}
    sizes |= {"key_length_mla": 192, "value_length_mla": 128}
    keys = {f"attention.{key}": size for key, size in sizes.items()} | {"rope.dimension_count": 64}
    check(CASES["deepseek2"].but(keys).write(tmp_path / "m.gguf"), "deepseek2", "cuda", FLOAT_MODEL_NMSE)


@pytest.mark.parametrize(
    ("home", "away", "part"),
    [
        (GPU, REFERENCE, "_exps"),
        (REFERENCE, GPU, "_exps"),
        (GPU, REFERENCE, "_norm"),
        (REFERENCE, GPU, "_norm"),
    ],
    ids=["experts-away", "only-experts", "norms-away", "only-norms"],
)
def test_some_tensors_on_another_device(use_gpu, tmp_path, home, away, part):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    path = CASES["deepseek2"].write(tmp_path / "m.gguf")
    plan = plan_of(path, home, away, [name for name in open_gguf(path).tensors if part in name])
    assert_agree(logits_of(plan), logits_of(plan_of(path, REFERENCE)), FLOAT_MODEL_NMSE, True)
    assert plan.run(PageTable(1).extend({0: [1]}, [])).shape == (0, 512)


def test_taps_on_experts_and_heads(use_gpu, tmp_path):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    path = CASES["deepseek2"].write(tmp_path / "m.gguf")
    experts = [f"blk.1.ffn_{role}_exps.weight" for role in ("up", "down")]
    keys = [*experts, *((name, e) for name in experts for e in range(9)), "blk.0.attn_k_b.weight"]
    got, want = defaultdict(list), defaultdict(list)
    for home, seen in ((GPU, got), (REFERENCE, want)):
        taps = {key: lambda x, key=key, seen=seen: seen[key].append(x.copy()) for key in keys}
        logits_of(plan_of(path, home, taps=taps), [3, 1])
    assert got.keys() == want.keys()
    for key in want:
        np.testing.assert_allclose(np.concatenate(got[key]), np.concatenate(want[key]), atol=2e-2)


def test_decoding_with_experts_never_waits_for_the_host(use_gpu, tmp_path):
    calls = emulation_of(use_gpu("cuda", 90, emulated=True)).calls
    plan, pages = plan_of(CASES["granitemoe"].write(tmp_path / "m.gguf"), GPU), PageTable(1)
    plan.run(pages.extend({0: [1]}, [0]))
    before = calls.copy()
    plan.run(pages.extend({0: [2]}, [0]))
    made = {name: count for name, count in (calls - before).items() if "Ctx" not in name}
    assert made == dict.fromkeys(
        ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"], 1
    )


@pytest.mark.parametrize(("name", "capability"), [("deepseek2", 70), ("granitemoe", 90), ("gemma3", 90)])
def test_the_footprint_bounds_what_is_taken(use_gpu, tmp_path, monkeypatch, name, capability):
    memory = emulation_of(use_gpu("cuda", capability, emulated=True)).devices[0].memory
    monkeypatch.setattr(gpu_memory, "_FIXED_WORK_BYTES", 0)
    path = CASES[name].write(tmp_path / "m.gguf", types=TYPES if name == "deepseek2" else "F32")
    engine, plan = Engine(open_gguf(path), Settings()), plan_of(path, GPU)
    device = plan.actions[0].device
    ((_, segment),) = Recording(engine.architecture, engine.ops, range(2)).cut(dict.fromkeys(range(3), 0), {})
    planned = gpu_memory.footprint(Weights(engine.file), [segment], device.capacity)
    assert planned.kv_cache_bytes == sum(buffer.size for layer in device.caches.values() for buffer in layer)
    loaded = [*(matrix.data for matrix in device.matrices.values()), *device.vectors.values()]
    assert planned.weight_bytes == sum(buffer.size for buffer in loaded)
    assert 0.5 * planned.total < memory.used <= planned.total
