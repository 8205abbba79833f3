"""The tuner, on emulated cards with planted timings and faults."""

import json
import random
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.graph.weights import Weights
from quantkit.kernels import verdicts
from quantkit.kernels.cuda import gemv
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.gpu.choices import Choices, attention_candidates
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.tuning import rig, search, timing
from quantkit.kernels.tuning.cases import AttentionCase, Case, choosing
from quantkit.kernels.tuning.results import Result, Results
from quantkit.kernels.tuning.tuned import TunedKernels
from quantkit.reference.types import type_named
from quantkit.runtime import tuning as whole_search
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu import device as gpu_device
from quantkit.runtime.devices.gpu import memory, tuning
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.trials import NodeTrial
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.gpu.emulator import EmulatorMissingError
from tests.gpu.tuning_cards import GPU, Planted, distinct_candidates, is_right, least_seconds, planted_card
from tests.kernels.harness import nmse
from tests.large_models import write_ling_mini
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import write_llama

Q4_0, ROOM = type_named("Q4_0"), 1 << 30
CASE = Case(Shape(Q4_0, 40, 1024), 16)
BY_GEMM = Choices(gemv_tokens=0, gemv_pairs=0)


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("QUANTKIT_TUNE", raising=False)
    with ExitStack() as stack:

        def start(what=None, *arguments, **options):
            stack.close()
            try:
                return stack.enter_context(planted_card(what or Planted(), *arguments, **options))
            except EmulatorMissingError as error:
                pytest.skip(str(error))

        yield start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"width": 64, "ffn": 96, "heads": 2, "kv_heads": 2, "key_length": 32, "vocab": 300}
    path = tmp_path_factory.mktemp("tuning") / "m.gguf"
    return write_llama(path, **shape, layers=1, context_length=64, types="Q4_0")


def searched(case=CASE, room=ROOM, **options):
    running = search.Search(GPU, GPU.open_gpu(), room, **options)
    try:
        return running.run(case)
    finally:
        running.close()


def decoded(path, **options):
    return Engine(open_gguf(path), Settings(device="cuda", **options)).next_logits(
        some_tokens(1, vocabulary=300)
    )


def test_it_picks_the_fastest_right_candidate_and_survives_a_fault_and_a_hang(card):
    effects = {r"gemv.* 4 blocks": "idle", "gemm.*tokens=32": "trap", "gemm.*tokens=64": "hang"}
    what = Planted(effects, slowest="gemm.*tokens=16.* 2 blocks")  # the default
    emulation = card(what, apart=True)
    result = searched()
    choices, seconds = result.best()
    assert seconds == pytest.approx(least_seconds(what, CASE), rel=0.02)
    assert seconds < result.default_seconds
    assert not what.effect(str(CASE.outline(choosing(GPU.open_gpu(), choices))))
    *wrong, trapped, hung = result.failures  # a broken kernel gets one turn
    assert wrong
    assert all(failure.endswith("gave wrong values") for failure in wrong)
    assert "failed with CUDA_ERROR_ILLEGAL_ADDRESS" in trapped
    assert hung.endswith("hung")
    assert result.is_complete
    assert not emulation.launches


def test_a_winner_must_also_be_right_at_the_low_end_of_its_range(card):
    card(Planted({r"gemv.*tokens=1\b": "nan"}, fastest="gemv"))  # which takes the ninth token
    result = searched(kernels=CASE.outline(choosing(GPU.open_gpu(), Choices(gemv_tokens=16))).kernels)
    assert result.failures
    assert not result.winners


@pytest.mark.parametrize("ignored", ["norm", "gate"])
def test_a_winner_must_also_be_right_with_what_it_fuses(card, monkeypatch, ignored):
    card()
    case, fused, real = Case(Shape(Q4_0, 40, 64), 1), Choices(gemv_fuses=True), gemv.launches
    assert is_right(case, fused)

    def faulty(gpu, matrix, x, *others):
        return real(gpu, matrix, replace(x, **{ignored: None}), *others)

    monkeypatch.setattr(gemv, "launches", faulty)
    assert not is_right(case, fused)


def test_a_right_candidate_replaces_a_wrong_default(card, caplog):
    card(Planted({"gemv": "nan"}))
    case = Case(Shape(Q4_0, 40, 64), 1)
    result = searched(case, kernels=case.outline(choosing(GPU.open_gpu(), BY_GEMM)).kernels)
    assert (result.default_seconds, result.best()[0].gemv_tokens) == (None, 0)
    assert "the usual kernel for Q4_0 40 x 64, 1 token gave wrong values" in caplog.text


@pytest.mark.parametrize(
    ("gain", "noise", "wins"), [(0, 0.2, 0), (0.02, 0, 0), (0.05, 0.3, 0), (0.1, 0.01, 200), (0.6, 0.1, 200)]
)
def test_a_winner_beats_the_noise(gain, noise, wins):
    rng = random.Random(0)
    ours, theirs = (partial(rng.gauss, mean, noise * mean) for mean in (1 - gain, 1))
    assert sum(timing.beats(ours, theirs) for _ in range(200)) == pytest.approx(wins, abs=1)


def test_each_sample_reads_weights_that_are_not_in_l2(card, monkeypatch):
    emulation, zeroed = card(), []
    backend = GPU.open_gpu()
    sample = rig._Rig(backend, Case(Shape(Q4_0, 32, 64), 1))._timer(Choices())
    monkeypatch.setattr(Gpu, "zero", lambda _, buffer: zeroed.append(buffer.size))
    emulation.cost = lambda launch: 5e-6 * (launch.entry == "gemv")
    assert [sample(), sample()] == pytest.approx([5e-6] * 2)
    assert zeroed == [2 * backend.gpu.l2_bytes] * 2
    assert len({launch.slots for launch in emulation.launches if launch.entry == "gemv"}) == 16


@pytest.mark.parametrize("change", ["none", "card", "driver", "kernels", "paths", "digit", "cut", "bytes"])
def test_a_result_holds_only_unchanged_and_for_its_card(card, monkeypatch, change):
    emulation, result = card(), Result(str(CASE), 2e-5, ((BY_GEMM, 1e-5),), 9, ("a failure",), True)
    Results(GPU.open_gpu().gpu, "cuda").put(CASE, result)
    (path,) = Results(GPU.open_gpu().gpu, "cuda").folder.iterdir()
    content = path.read_bytes()
    damaged = {"digit": content.replace(b": 32", b": 33"), "cut": content[:-9], "bytes": b"\xff\n\xfe"}
    path.write_bytes(damaged.get(change, content))
    again = card()
    again.uuids = again.uuids if change == "card" else emulation.uuids
    again.driver_version += 10 * (change == "driver")
    if change == "kernels":
        monkeypatch.setattr(verdicts, "_source_digest", lambda: "newer")
    gpu = GPU.open_gpu().gpu.variant(frozenset([FastPath.WGMMA] * (change == "paths")))
    assert Results(gpu, "cuda").get(CASE) == (result if change == "none" else None)


def test_a_first_run_tunes_once_and_later_ones_give_its_bits(card, model, monkeypatch):
    monkeypatch.setattr(tuning, "_QUICK_TOKENS", (1,))
    monkeypatch.setattr(tuning, "QUICK_SECONDS", 600)
    emulation, runs = card(Planted(fastest="gemm")), {}
    for mode in ("cached", "", "quick", "OFF"):
        monkeypatch.setenv("QUANTKIT_TUNE", mode)
        timed = emulation.calls["cuEventElapsedTime"]
        logits = decoded(model)
        runs[mode] = (
            logits.tobytes(),
            emulation.calls["cuEventElapsedTime"] > timed,
            emulation.launches[-1].entry,
        )
        assert (
            nmse(logits, quantkit.load(model, backend="reference").logits(some_tokens(1, vocabulary=300))[0])
            < INT8_MODEL_NMSE
        )
    assert runs["cached"] == runs["OFF"] == (runs["OFF"][0], False, "gemv")
    assert (runs[""][1:], runs["quick"]) == ((True, "gemm"), (runs[""][0], False, "gemm"))
    monkeypatch.setenv("QUANTKIT_TUNE", "full")
    with pytest.raises(quantkit.errors.ArgumentError, match="Set it to quick, cached or off"):
        decoded(model)


def test_a_first_run_does_not_wait_for_a_slow_card(card, model, monkeypatch):
    card(apart=True)
    workers, real = [], search.worker_on
    monkeypatch.setattr(search, "worker_on", lambda *arguments: workers.append(1) or real(*arguments))
    monkeypatch.setattr(search, "contest", _stall)
    monkeypatch.setattr(tuning, "QUICK_SECONDS", 2)
    assert np.array_equal(decoded(model), decoded(model))
    assert workers == [1]
    assert not any(result.failures or result.tried for result in Results(GPU.open_gpu().gpu, "cuda"))


def _stall(*_):
    time.sleep(3600)


def test_nothing_is_tuned_that_could_not_be_kept(card, model, tmp_path):
    emulation = card()
    (tmp_path / "cache").write_text("not a folder")
    decoded(model)
    assert not emulation.calls["cuEventElapsedTime"]
    assert "Set QUANTKIT_CACHE to a writable folder" in run_cli("tune", model).stderr


def test_the_command_goes_on_from_the_cache(card, model, monkeypatch):
    emulation = card(Planted({"gemm.*tokens=64": "idle"}, fastest="gemm.*tokens=16"))
    monkeypatch.setattr(whole_search, "cases_of", lambda *given: tuning.cases_of(*given)[:1])
    monkeypatch.setattr(whole_search, "attention_cases", lambda *_: [])
    shown, timed = run_cli("tune", model).stdout, emulation.calls["cuEventElapsedTime"]
    assert "Q4_0 192 x 64, 1 token" in shown
    assert "Left out: gemm(Q4_0, tokens=64" in shown
    assert "1 of 1 cases have a faster one" in shown
    (result,) = json.loads(run_cli("tune", model, "--json").stdout)["cuda:0"]
    assert result["winners"][-1][0]["gemm_batch"] == 16
    assert emulation.calls["cuEventElapsedTime"] == timed
    assert run_cli("tune", model, "--again").exit_code == 0
    assert emulation.calls["cuEventElapsedTime"] > timed
    assert "Only GPU kernels are tuned" in run_cli("tune", model, "--device", "cpu").stderr


def test_attention_is_tuned_and_a_run_takes_the_winner(card, model, monkeypatch):
    emulation, tried = card(Planted({"attend_prompt.*tile=32": "idle"}, fastest=r"attend\(")), []
    monkeypatch.setattr(whole_search, "cases_of", lambda *_: [])
    monkeypatch.setattr(tuning, "_ATTENTION_ROWS", (3,))
    monkeypatch.setattr(tuning, "_ATTENTION_CONTEXT", 40)
    # The planted card's graphs compute nothing, so it could pass no trial.
    monkeypatch.setattr(NodeTrial, "run", lambda _, backend, rng: tried.append(backend.gpu.choices))
    (result,) = json.loads(run_cli("tune", model, "--json").stdout)["cuda:0"]
    assert result["case"] == "Attention, 2 x 1 x 32, 3 tokens"
    assert [failure[-17:] for failure in result["failures"]] == ["gave wrong values"]
    assert result["winners"][-1][0]["prompt_tile"] == tried[-1].prompt_tile == 0
    for mode, kernel in (("cached", "attend"), ("off", "attend_prompt")):
        monkeypatch.setenv("QUANTKIT_TUNE", mode)
        emulation.launches.clear()
        Engine(open_gguf(model), Settings(device="cuda", context=128)).next_logits([5] * 65)
        assert {launch.entry for launch in emulation.launches if "attend" in launch.entry} == {kernel}


@pytest.mark.parametrize(("capability", "processors"), [(70, 80), (90, 132)])
def test_every_candidate_of_attention_fits_the_planned_workspace(card, capability, processors):
    card(None, capability, processors)
    models = Heads(8, 4, 128, 128, 64), Heads(1, 8, 256, 256, 64), Heads(1, 128, 576, 512, 64, latent=True)
    for heads, rows, choices in product(models, (1, 65, 256), attention_candidates(capability)):
        outline = AttentionCase(heads, rows, 1 << 16, None).outline(choosing(GPU.open_gpu(), choices))
        assert outline.work_bytes <= heads.scratch_bytes(256)


def test_triton_may_win_unless_cuda_was_asked_for(card, model, monkeypatch):
    pytest.importorskip("triton")
    emulation = card(Planted(fastest="Triton's gemv"), triton=True)
    case = Case(Shape(Q4_0, 64, 64), 1)
    result = searched(case, kernels=case.outline(choosing(GPU.open_gpu(), Choices(triton=True))).kernels)
    Results(GPU.open_gpu().gpu, "cuda").put(case, result)
    monkeypatch.setenv("QUANTKIT_TUNE", "cached")
    logits = {}
    for backend in ("auto", "cuda"):
        emulation.launches.clear()
        logits[backend] = decoded(model, backend=backend)
        assert any(callable(launch.kernel) for launch in emulation.launches) == (backend == "auto")
    assert nmse(logits["auto"], logits["cuda"]) < INT8_MODEL_NMSE


def test_the_hungriest_winners_stay_within_the_plan(card, monkeypatch, tmp_path):
    """Launches are only listed, for a real model's shapes on a card of an H100's size."""
    emulation = card(None, 90, 132)
    emulation.fill_limit = 0
    monkeypatch.setattr(Gpu, "load", lambda *_: None)
    monkeypatch.setattr(gpu_device, "place", lambda *_: None)
    engine, capacity, backend = (
        Engine(open_gguf(write_ling_mini(tmp_path)), Settings()),
        Capacity(16, 1024),
        GPU.open_gpu(),
    )
    homes = {stage: stage in (0, 1) for stage in range(engine.architecture.layer_count + 1)}
    segments, weights = [part for ours, part in engine.recording.cut(homes, {}) if ours], Weights(engine.file)
    layout, winners = GpuLayout(weights, segments, capacity), {}
    for case in tuning.cases_of(weights, layout):
        options = distinct_candidates(case) | distinct_candidates(case, triton=True)
        winners[case] = options[max(options, key=lambda outline: outline.work_bytes)]

    def used(room):
        device, before = gpu_device.GpuDevice(weights, capacity, backend), backend.gpu.memory()[0]
        device.kernels = TunedKernels(backend.kernels, winners, room)
        program = device.load(segments, {})
        for rows in (1, 3, 9, 33, 129, 300, 513, 1024):
            program.kernels_of(PageTable(16).extend({0: [0] * rows}, [0]))
        return before - backend.gpu.memory()[0]

    planned = memory.footprint(weights, segments, capacity).total
    assert used(memory.scratch_bytes(layout)) <= planned - memory._FIXED_WORK_BYTES < planned < used(1 << 40)


def test_the_search_leaves_out_what_would_not_fit(card):
    card(Planted(fastest=r"gemv.* 4 blocks"))
    case = Case(Shape(Q4_0, 40, 1024), 1)
    kernels = case.outline(GPU.open_gpu()).kernels
    for room, splits in ((ROOM, True), (0, False)):
        best = searched(case, room, kernels=kernels).best()
        assert bool(best and case.outline(choosing(GPU.open_gpu(), best[0])).work_bytes) == splits
