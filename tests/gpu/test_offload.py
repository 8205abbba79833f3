"""Weights that the CPU holds, streamed to a GPU for prompts and cached there for decoding."""

from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import quantkit
from quantkit.errors import DeviceError, DeviceMemoryError
from quantkit.format import open_gguf
from quantkit.graph.weights import Weight
from quantkit.kernels import proof
from quantkit.kernels.backends import Choice
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.matrix import GPU_TYPES, Shape
from quantkit.kernels.gpu.streams import Event
from quantkit.kernels.tuning.cases import Case
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.cpu.device import CpuDevice
from quantkit.runtime.devices.gpu import conveyor, crossover, offloaded, slots
from quantkit.runtime.devices.gpu.conveyor import Conveyor, Load
from quantkit.runtime.devices.gpu.host_weights import HostWeights
from quantkit.runtime.devices.gpu.offload_trials import OffloadTrial
from quantkit.runtime.devices.gpu.samples import sample_trials
from quantkit.runtime.engine import Engine
from quantkit.runtime.offloading import OffloadingPlan
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for
from quantkit.runtime.plan import Plan, Run
from tests.adapters.test_gguf import EVERY_MATRIX, write_adapter
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import emulation_of
from tests.gpu.emulator.faults import Fault, planted
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, GPU, narrow
from tests.kernels.harness import nmse
from tests.runtime.common import some_tokens
from tests.tiny_models import CASES

EXPERTS, USED, SIDE = 48, 2, 64
EXPERT_BYTES = 3 * 4 * SIDE * SIDE
SAME_KERNELS_NMSE = 1e-8  # another order of float sums, which now and then rounds a key the other way
MIXTURES = [name for name, case in CASES.items() if case.keys.get("expert_count")]
TILED_WHOLE = [kind for kind in GPU_TYPES if kind.name not in ("Q8_1", "Q8_K")]  # whose sums nothing reads
CACHED = {"cpu_moe": True, "moe_cache_mib": 1}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    keys = {"expert_count": EXPERTS, "expert_used_count": USED, "expert_feed_forward_length": SIDE}
    return narrow("qwen3moe").but(keys).write(tmp_path_factory.mktemp("offload") / "m.gguf")


@pytest.fixture
def card(use_gpu, monkeypatch):
    """Two GPUs, on which streaming always wins, in waves of four experts."""
    monkeypatch.setattr(slots, "WAVE_BYTES", 4 * EXPERT_BYTES + 512)
    monkeypatch.setattr(crossover._Probe, "_measure", lambda self, rows: [2.0, 1.0])
    return emulation_of(use_gpu("cuda", 90, emulated=True, devices=2))


def loaded(path, taps=(), **options):
    settings = Settings(threads=1, **{"context": 128, "device": "cuda:0"} | options)
    engine = Engine(open_gguf(path), settings)
    engine.taps.update(taps)
    return engine.plan_on(gpus_for(settings))


def logits_of(plan, sizes):
    pages, parts = PageTable(2), np.split(np.array(some_tokens(sum(sizes))), np.cumsum(sizes)[:-1])
    return np.concatenate([plan.run(pages.extend({0: part.tolist()}, range(len(part)))) for part in parts])


def recorder(seen, keys):
    return {key: lambda rows, key=key: seen[key].append(rows.copy()) for key in keys}


def test_a_streamed_prompt_sends_each_chosen_expert_once(card, mixture):
    plan, layout = loaded(mixture, **CACHED)
    device, (gpu,) = card.devices[0], plan.gpus
    held = {down: layer.slot_of >= 0 for down, layer in gpu.offload.cache.layers.items()}
    assert sum(map(sum, held.values())) == (1 << 20) // EXPERT_BYTES
    before, overlapped = card.uploaded_bytes, device.order.overlapped_bytes
    got = logits_of(plan, [33])
    sent, overlapped = card.uploaded_bytes - before, device.order.overlapped_bytes - overlapped
    assert device.memory.peak <= layout.shares["cuda:0"].footprint.total - (64 << 20)  # which kernels take

    seen = defaultdict(list)
    resident, _ = loaded(mixture, recorder(seen, [(down, n) for down in held for n in range(EXPERTS)]))
    assert nmse(got, logits_of(resident, [33])) < SAME_KERNELS_NMSE
    needed = sum(not held[down][expert] for down, expert in seen)
    assert 0 < needed < sum(map(sum, map(np.logical_not, held.values())))
    assert sent // EXPERT_BYTES == needed == overlapped / EXPERT_BYTES


def test_decoding_shares_a_layers_experts_between_gpu_and_cpu(card, mixture):
    plan, _ = loaded(mixture, **CACHED, op_offload=False)
    sizes = [70, 9, *[1] * 4]  # more pairs than a graph's buffers hold, a padded step, and graphs
    got, want = logits_of(plan, sizes), logits_of(loaded(mixture)[0], sizes)
    assert max(map(nmse, got, want)) < FLOAT_MODEL_NMSE
    on_cpu = [
        pair
        for pair in pairwise(plan.actions)
        if isinstance(pair[1], Run) and isinstance(pair[1].device, CpuDevice)
    ]
    assert len(on_cpu) == 2
    for earlier, _ in on_cpu:  # started, and not waited for
        assert isinstance(earlier, Run)
        assert plan.segments_of(earlier.device)[earlier.index].cached


def test_rows_of_padding_choose_no_cached_expert_of_their_own(card, mixture, monkeypatch):
    """Their values are left over from anything, and the count of pairs chooses the kernels."""
    plan, _ = loaded(mixture, **CACHED, op_offload=False)
    seen, sort = [], offloaded._Experts._sort
    monkeypatch.setattr(offloaded._Experts, "_sort", lambda *given: seen.append(given[1]) or sort(*given))
    monkeypatch.setattr(offloaded._Experts, "_fits_graph", False)
    logits_of(plan, [9])
    assert len(seen) == 2
    assert all((ids.reshape(16, USED)[9:] == ids[8 * USED :][:USED]).all() for ids in seen)


def test_both_programs_and_the_probe_share_one_set_of_buffers(card, mixture, monkeypatch):
    plan, _ = loaded(mixture, **CACHED)
    (gpu,), before = plan.gpus, card.devices[0].memory.used
    gpu.offload.buffers.give_all_back()
    monkeypatch.setattr(proof, "prove", None)  # a probe starts no trial in the middle of a chat
    streamed = [node for segment in plan._long.segments_of(gpu) for node in segment.streamed]
    assert crossover._Probe(gpu.offload.host.cpu, gpu, streamed)._programs
    assert len({make for make, *_ in gpu.offload.buffers._free}) == 1
    assert card.devices[0].memory.used - before < 100_000  # its tables of a step


def test_a_probe_without_memory_streams_only_full_steps_and_keeps_no_times(card, mixture, monkeypatch):
    def refuse(self, rows):
        raise DeviceMemoryError("It is full.")

    plans = [loaded(mixture, cpu_moe=True, context=256)[0] for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(crossover._Probe, "_measure", refuse)
        assert [plans[0].streams(rows) for rows in (128, 256)] == [False, True]
    assert plans[1].streams(32)


def test_the_trial_of_streamed_experts_has_the_kernels_of_long_steps(card):
    trials = [trial for trial in sample_trials([type_named("Q4_K")]) if isinstance(trial, OffloadTrial)]
    assert sorted(map(str, trials)) == [
        "cache of Q4_K experts",
        "streaming of Q4_K experts",
        "streaming of Q4_K matmul",
    ]
    (trial,) = (trial for trial in trials if str(trial) == "streaming of Q4_K experts")
    shape = Shape(type_named("Q4_K"), 64, 256, slots.LEAST_SLOTS)
    tried, needed = (
        {kernel for backend in backends for n in counts for kernel in Case(shape, n).outline(backend).kernels}
        for backends, counts in (
            (list(trial.backends(GPU.open_gpu())), (4, 24)),
            ([GPU.open_gpu()], (1 << power for power in range(13))),
        )
    )
    assert len(needed) > 3
    assert needed <= tried


def test_the_cache_follows_the_choices_a_few_experts_at_a_time(card, mixture):
    plan, _ = loaded(mixture, **CACHED)
    (gpu,), rng = plan.gpus, np.random.default_rng(0)
    offload, layers = gpu.offload, list(gpu.offload.cache.layers.values())

    def rounds(count, pool):
        for _ in range(count):
            before = offload.conveyor.sent_bytes
            for layer in layers:
                layer.count(rng.choice(pool, (64, USED)))
            offload.swap(gpu.gpu)
            yield offload.conveyor.sent_bytes - before

    assert sum(rounds(20, EXPERTS)) <= 8 * EXPERT_BYTES  # chance moves little
    for favourites in (np.arange(40, 46), np.arange(20, 26)):
        assert max(rounds(30, favourites)) == EXPERT_BYTES
        assert all((layer.slot_of[favourites] >= 0).all() for layer in layers)
    assert nmse(logits_of(plan, [8]), logits_of(loaded(mixture)[0], [8])) < FLOAT_MODEL_NMSE


def test_taps_see_what_a_resident_models_see(card, mixture):
    names = [f"blk.1.ffn_{role}_exps.weight" for role in ("up", "down")]
    keys, got, want = (
        [*names, *((name, n) for name in names for n in range(EXPERTS))],
        defaultdict(list),
        defaultdict(list),
    )
    plan, layout = loaded(mixture, recorder(got, keys), **CACHED)
    assert layout.streamed
    assert not layout.cached
    logits_of(plan, [32])
    logits_of(loaded(mixture, recorder(want, keys))[0], [32])
    assert got.keys() == want.keys()
    assert max(nmse(got[key][0], rows) for key, (rows,) in want.items()) < SAME_KERNELS_NMSE


def test_replaced_weights_reach_the_cache_and_the_stream(card, mixture):
    kind, plans = type_named("F32"), [loaded(mixture, **CACHED)[0], loaded(mixture)[0]]
    data = random_blocks(kind, EXPERTS * SIDE, SIDE, np.random.default_rng(0), deviation=0.3)
    for plan in plans:
        plan.replace_weight("blk.0.ffn_up_exps.weight", Weight(data, kind))
    got, want = (logits_of(plan, [32, 1, 1]) for plan in plans)
    assert max(map(nmse, got, want)) < FLOAT_MODEL_NMSE


def test_cpu_layers_stream_their_adapted_matrices_to_the_first_of_two_gpus(card, tmp_path):
    path = narrow("llama").but({"block_count": 3, "feed_forward_length": 1000}).write(tmp_path / "m.gguf")
    write_adapter(adapter := tmp_path / "adapter.gguf", path, EVERY_MATRIX)
    model = quantkit.load(path, context=64, lora=adapter, gpu_layers=2, tensor_split="1,1")
    tokens, before = some_tokens(33), card.uploaded_bytes
    want = quantkit.load(path, lora=adapter, backend="reference").logits(tokens)
    assert nmse(model.logits(tokens), want) < FLOAT_MODEL_NMSE
    assert card.uploaded_bytes - before > 2 * 3 * 4 * 1000 * SIDE
    assert [card.calls["cuStreamCreate"], len(card.devices[0].order.queues)] == [3, 2]


@pytest.mark.parametrize(
    "kind", TILED_WHOLE if ON_HARDWARE else [*map(type_named, ("F32", "Q6_K"))], ids=lambda kind: kind.name
)
def test_the_cpus_tiles_arrive_as_the_files_rows_would(use_gpu, kind):
    """With ragged rows and columns, from tiles, from the file, and where the CPU recodes."""
    gpu = use_gpu("cuda", None if ON_HARDWARE else 90)
    shape = Shape(kind, 40, 2 * kind.block_size + 37 * (kind.block_size == 1), 3)
    data = random_blocks(kind, 3 * shape.rows, shape.columns, np.random.default_rng(0))
    backend, belt = Choice("cuda", 0).open_gpu(), Conveyor(gpu, shape.tiled_bytes, 2)
    want = gpu.download(backend.matrix(data, shape).data, (3, shape.tiled_bytes // 3), np.uint8)
    mapped = Matrix.of(data, kind, 3)
    for held in (mapped, mapped.repacked(1), mapped.repacked(1, recode=kind.name in RECODED_TYPES)):
        cpu = SimpleNamespace(matrix=lambda name, held=held: held, weight=lambda name: Weight(data, kind))
        gpu.zero(belt.tiles)
        load = Load(HostWeights(cpu, gpu).matrix("w", 3), [2, 0], belt.tiles, want.shape[1])
        assert list(belt.deliver(gpu, [[load]])) == [0]
        np.testing.assert_array_equal(gpu.download(belt.tiles, want.shape, np.uint8)[:2], want[[2, 0]])


@pytest.mark.parametrize("name", MIXTURES if ON_HARDWARE else ["qwen35moe"])
def test_each_mixture_with_a_cpu_layer_and_a_cache(use_gpu, tmp_path, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    path = narrow(name).write(tmp_path / "m.gguf")
    layers = Engine(open_gguf(path), Settings()).architecture.layer_count
    plan, layout = loaded(path, **CACHED, gpu_layers=layers)
    assert layout.cached
    plan.streams = lambda rows: rows > 8
    sizes = [12, 1, 1, 3]
    got, want = (logits_of(each, sizes) for each in (plan, loaded(path, device="cpu")[0]))
    assert np.mean(np.array(list(map(nmse, got, want))) < FLOAT_MODEL_NMSE) > 0.8  # a near tie may turn


def test_an_interrupt_in_a_round_of_swaps_leaves_the_cache_right(card, mixture, monkeypatch):
    plan, _ = loaded(mixture, **CACHED)
    want, (gpu,) = logits_of(plan, [4]), plan.gpus
    for layer in gpu.offload.cache.layers.values():
        layer.count(np.full((64, USED), EXPERTS - 1))
    run = Gpu.run

    def interrupted(self, launches):
        run(self, launches[:1])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Gpu, "run", interrupted)
        gpu.offload.swap(gpu.gpu)
    assert nmse(logits_of(plan, [4]), want) < SAME_KERNELS_NMSE


def test_a_missing_wait_is_caught(card, mixture, monkeypatch):
    plan, _ = loaded(mixture, cpu_moe=True)
    monkeypatch.setattr(Event, "hold", lambda *_: None)
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        logits_of(plan, [32])


def test_a_card_that_fails_the_trials_leaves_the_weights_to_the_cpu(card, mixture, monkeypatch, caplog):
    def prove(choice, trials):
        for trial in (trial for trial in trials if isinstance(trial, OffloadTrial)):
            if finding := trial.run(backend := choice.open_gpu(), np.random.default_rng(0)):
                raise proof.UnfitGpuError(choice, backend.gpu, f"its {trial} {finding}")
        return proof.Proof()

    monkeypatch.setattr(proof, "prove", prove)
    with planted(Fault("idle", "add_pairs")):
        plan, _ = loaded(mixture, **CACHED)
    assert not isinstance(plan, OffloadingPlan)
    assert "The CPU alone computes" in caplog.text
    assert "of F32 experts" in caplog.text
    assert isinstance(loaded(mixture, **CACHED)[0], OffloadingPlan)


def test_a_card_without_room_for_the_buffers_still_runs(card, mixture, monkeypatch, caplog):
    def refuse(gpu, size):
        raise gpu.out_of_memory("pinned memory", size)

    monkeypatch.setattr(conveyor, "Pinned", refuse)
    plan, layout = loaded(mixture, **CACHED)
    assert (type(plan), layout.streamed, layout.cached) == (Plan, {}, {})
    assert card.devices[0].memory.used < layout.shares["cuda:0"].footprint.total - (64 << 20)
    assert "The CPU alone computes" in caplog.text


def test_the_crossover_is_measured_once(use_gpu, mixture, monkeypatch):
    use_gpu("cuda", 90, emulated=True)
    measure, measured = crossover._Probe._measure, []

    def planted_times(self, rows):
        measured.append(rows)
        assert rows > 32 or min(measure(self, rows)) > 0
        return [rows / 50, 1.0]

    monkeypatch.setattr(crossover._Probe, "_measure", planted_times)
    for plan, _ in (loaded(mixture, cpu_moe=True) for _ in range(2)):
        assert [plan.streams(rows) for rows in (31, 63, 128, 64, 40)] == [False, False, True, True, False]
    assert measured == [32, 64]
