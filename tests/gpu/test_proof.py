"""A GPU is checked against the CPU before it is used: with faults planted in the stand-in driver."""

import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import quantkit
from quantkit import graph
from quantkit.errors import DeviceError
from quantkit.format import open_gguf
from quantkit.graph.rope import NO_ROPE
from quantkit.graph.weights import Weights
from quantkit.kernels import proof, trials, verdicts
from quantkit.kernels.backends import Choice
from quantkit.kernels.common import isolation
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.source import SOURCES
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.paths import FastPath
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu import device as gpu_device
from quantkit.runtime.devices.gpu import proof as gpu_proof
from quantkit.runtime.devices.gpu import sketches
from quantkit.runtime.devices.gpu import trials as gpu_trials
from quantkit.runtime.devices.gpu.program import GpuProgram
from quantkit.runtime.devices.gpu.samples import sample_trials
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import EmulatorMissingError, emulated_driver
from tests.gpu.emulator.faults import Fault, planted
from tests.kernels.harness import nmse
from tests.large_models import write_ling_mini
from tests.runtime.attention_cases import SharingModel
from tests.runtime.common import INT8_MODEL_NMSE, some_tokens
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES, MIXED_TYPES, write_llama

GPU, Q4_0 = Choice("cuda", 0), type_named("Q4_0")
MATMUL = MatmulTrial(Q4_0, 64, 64)
DATA = quantkit.quantize(np.random.default_rng(0).standard_normal((40, 96)), "Q4_0")
WEIGHTS = quantkit.dequantize(DATA, "Q4_0", "reference")
GREEDY = ("--raw", "-p", "the", "--temp", 0, "-n", 4)
_IN_WORKER = ExitStack()


def _emulate_in_worker(capability, uuids, faults):
    _IN_WORKER.enter_context(emulated_driver(capability)).uuids = uuids
    _IN_WORKER.enter_context(planted(*faults))


def _no_worker():
    raise OSError


@pytest.fixture
def faulty(monkeypatch, caplog):
    """`faulty(*faults)` starts afresh, as a new process does. `apart` lets workers see the same card."""
    caplog.set_level("WARNING", "quantkit")  # an earlier test's command may have lowered it
    for module in (trials, gpu_trials):  # the rest are slow to emulate, and counted by another test
        monkeypatch.setattr(module, "ROW_COUNTS", (1, 13, 33))
    monkeypatch.setattr(gpu_trials, "CPU_ROWS", 33)
    monkeypatch.setattr(sketches, "SMALL_COLUMNS", 256)
    with ExitStack() as stack:

        def start(*faults, capability=90, apart=False, uuids=None, **options):
            stack.close()
            try:
                emulation = stack.enter_context(emulated_driver(capability, **options))
            except EmulatorMissingError as error:
                pytest.skip(str(error))
            stack.enter_context(planted(*faults))
            emulation.uuids = uuids or emulation.uuids

            def worker():
                hired = isolation.Worker()
                hired.run(partial(_emulate_in_worker, capability, emulation.uuids, faults))
                return hired

            monkeypatch.setattr(proof, "Worker", worker if apart else _no_worker)
            return emulation

        yield start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"width": 64, "ffn": 96, "heads": 2, "kv_heads": 2, "key_length": 32, "vocab": 300}
    path = tmp_path_factory.mktemp("proof") / "m.gguf"
    return write_llama(path, **shape, layers=1, context_length=64, types="Q4_0")


def assert_right(path, **options):
    """After a prompt, and then token by token."""
    tokens, engine = some_tokens(38, vocabulary=300), Engine(open_gguf(path), Settings(**options))
    want = quantkit.load(path, backend="reference").logits(tokens)
    for length in (36, 37, 38):
        assert nmse(engine.next_logits(tokens[:length]), want[length - 1]) < INT8_MODEL_NMSE


def sample_of(kind, **parts):
    found = (trial for trial in sample_trials([Q4_0]) if isinstance(trial, gpu_trials.NodeTrial))
    return next(t for t in found if t.sketch.kind is kind and parts.items() <= dict(t.sketch.parts).items())


def test_a_sound_card_passes_the_hadamard_transforms_trial(faulty, caplog):
    card = faulty()
    proof.prove(GPU, [sample_of(graph.Hadamard)])
    assert "hadamard" in {launch.entry for launch in card.launches}
    assert not caplog.text


def test_a_sound_card_is_checked_once(faulty, model, caplog):
    first = faulty()
    assert_right(model)
    assert not caplog.text
    assert not first.refusals
    again = faulty(uuids=first.uuids)
    Engine(open_gguf(model), Settings()).load()
    assert {launch.entry for launch in again.launches} == {"repack"}


@pytest.mark.parametrize("change", ["card", "driver", "kernels", "cut short", "none"])
def test_a_verdict_holds_for_one_card_driver_and_kernel(faulty, monkeypatch, tmp_path, change):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path))
    first = faulty()
    proof.prove(GPU, [DequantizeTrial(Q4_0)])
    if change == "kernels":
        monkeypatch.setattr(verdicts, "_source_digest", lambda: "newer")
    if change == "cut short":
        (path,) = tmp_path.glob("verdicts/*/*")
        path.write_text("was")
    version = 13000 if change == "driver" else 12090
    second = faulty(uuids=None if change == "card" else first.uuids, driver_version=version)
    proof.prove(GPU, [DequantizeTrial(Q4_0)])
    assert bool(second.launches) == (change != "none")


@pytest.mark.parametrize(
    ("fault", "path"),
    [
        (Fault("idle", "gemv"), FastPath.GEMV),
        (Fault("nan", "gemm"), FastPath.GEMM),
        (Fault("unloadable", "wgmma"), FastPath.WGMMA),
        (Fault("idle", "attend_token"), FastPath.TOKEN_ATTENTION),
        (Fault("idle", "attend_prompt"), FastPath.PROMPT_ATTENTION),
        (Fault("idle", "graphs"), FastPath.GRAPHS),
        (Fault("idle", "pdl"), FastPath.PDL),
    ],
    ids=lambda value: getattr(value, "where", ""),
)
def test_a_model_does_without_the_one_wrong_path(faulty, model, caplog, fault, path):
    faulty(fault)
    assert_right(model, device="cuda")
    (warning,) = caplog.messages
    assert f"It passes without {path.value}, and" in warning


def test_two_faults_cost_two_paths(faulty):
    faulty(Fault("idle", "wgmma"), Fault("nan", "gemv"))
    assert proof.prove(GPU, [MATMUL]).avoided == {FastPath.GEMV, FastPath.WGMMA}


def test_attention_does_without_wgmma(faulty):
    x = graph.Hidden(64)
    (trial,) = gpu_trials.trials_of(
        [graph.Attention(64, x, x, x, 0, 1, NO_ROPE, 0.125)], (), lambda _: None, Capacity(1)
    )
    faulty(Fault("idle", "attend_wgmma"))
    assert proof.prove(GPU, [trial]).avoided == {FastPath.WGMMA}


def test_experts_do_without_grouping_but_not_without_routing(faulty):
    trial = replace(sample_of(graph.Experts), capacity=Capacity(1, 13))
    faulty(Fault("nan", "gemm"))
    assert proof.prove(GPU, [trial]).avoided == {FastPath.GEMM}
    faulty(Fault("idle", "combine"))
    with pytest.raises(proof.UnfitGpuError, match="its Q4_0 experts gave"):
        proof.prove(GPU, [trial])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "file", "right", "wrong", "name"),
    [
        (graph.CausalConv, "causal_conv.cu", "save(run.target, values);", "", "causal conv"),
        (graph.DeltaRule, "scan.cuh", "tiled ? head", "!tiled ? head", "delta rule"),
        (graph.Mamba2, "scan.cuh", "chain.source >= 0", "chain.source >= 1", "mamba2"),
    ],
    ids=["state-not-saved", "heads-mixed-up", "state-not-read"],
)
def test_a_miscompiled_recurrent_kernel_is_found(faulty, tmp_path, kind, file, right, wrong, name):
    faulty()
    assert proof.prove(GPU, [sample_of(kind)]) == proof.Proof()
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    (sources / file).write_text((SOURCES / file).read_text("utf-8").replace(right, wrong), "utf-8")
    faulty(sources=sources)
    with pytest.raises(proof.UnfitGpuError, match=f"its {name} gave wrong values"):
        proof.prove(GPU, [sample_of(kind)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sight", "file", "right", "wrong"),
    [
        (graph.Sight.THROUGH_SPAN, "kv_cache.cuh", "total = sinks && counts", "total = 0"),
        (graph.Sight.THROUGH_SPAN, "kv_cache.cuh", "return cap * LOG2_E", "return score + 0"),
        (graph.Sight.SEQUENCE, "heads.cuh", "AXES && rotates(i)", "false"),
    ],
    ids=["sinks", "cap", "axes"],
)
def test_an_option_of_attention_that_is_ignored_is_found(faulty, tmp_path, sight, file, right, wrong):
    trial, rng = sample_of(graph.Attention, sight=sight), np.random.default_rng(0)
    faulty(capability=70)
    assert not trial.run(GPU.open_gpu(), rng)
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    (sources / file).write_text((SOURCES / file).read_text("utf-8").replace(right, wrong), "utf-8")
    faulty(capability=70, sources=sources)
    assert "wrong values" in trial.run(GPU.open_gpu(), rng)


def test_a_model_with_a_shared_cache_and_host_inputs_passes(faulty, tmp_path, caplog):
    shape = {"width": 64, "ffn": 96, "heads": 2, "kv_heads": 2, "key_length": 32, "vocab": 300}
    engine = Engine(open_gguf(write_llama(tmp_path / "m.gguf", **shape, layers=4, types="Q4_0")), Settings())
    emulation, capacity = faulty(), Capacity(2, 33, window_page_count=2)
    Plan(SharingModel(engine.architecture), engine.ops, [(engine.new_device(GPU, capacity), range(4))])
    assert {"attend_token", "attend_prompt", "pick"} <= {launch.entry for launch in emulation.launches}
    assert not caplog.text


def test_a_hybrid_model_leaves_a_card_that_gets_its_state_wrong(faulty, tmp_path):
    faulty(Fault("idle", "delta_rule"))
    path = CASES["qwen35"].but({"block_count": 1}).write(tmp_path / "m.gguf")
    with pytest.raises(DeviceError, match="its delta rule gave"):
        quantkit.load(path, device="cuda")


@pytest.mark.parametrize("effect", ["idle", "nan", "unloadable", "trap"])
def test_a_card_that_gets_nothing_right_is_left_for_the_cpu(faulty, model, effect):
    faulty(Fault(effect))
    result = run_cli("run", model, *GREEDY)
    assert (result.exit_code, result.stdout) == (0, run_cli("run", model, *GREEDY, "--device", "cpu").stdout)
    assert "Using the CPU. cuda:0 (Emulated sm_90, capability 9.0) failed a check" in result.stderr
    assert "Using cuda:0" not in result.stderr
    for flags in (("--device", "cuda"), ("-ngl", 99)):
        faulty(Fault(effect))
        result = run_cli("run", model, *GREEDY, *flags)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "failed a check against the CPU: its Q4_0 embedding" in result.stderr.splitlines()[-1]


def test_calibration_leaves_a_bad_card_too(faulty, model):
    faulty(Fault("idle"))
    assert type(Engine(open_gguf(model), Settings()).new_device()).__name__ == "CpuDevice"


def test_a_sound_second_card_takes_over(faulty, model, caplog):
    emulation = faulty(Fault("idle"), devices=2)
    engine = Engine(open_gguf(model), Settings(device="cuda"))
    assert {action.device.gpu.ordinal for action in engine.loaded_plan().actions} == {1}
    assert "Not using cuda:0" in caplog.text
    assert emulation.launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("effect", "finding"),
    [("trap", "failed with CUDA_ERROR_ILLEGAL_ADDRESS"), ("hang", "hung"), ("crash", "crashed (SIGSEGV)")],
    ids=["trap", "hang", "crash"],
)
def test_a_fault_that_ends_a_process_spares_ours(faulty, caplog, effect, finding):
    faults, trial = [Fault(effect, "gemm")], MatmulTrial(Q4_0, 32, 32)
    emulation = faulty(*faults, capability=80, apart=True)
    backend, x = proof.proven(GPU, [trial]), np.ones((20, 96), np.float32)
    assert not emulation.launches
    assert f"its Q4_0 matmul {finding}" in caplog.text
    np.testing.assert_allclose(backend.matmul(x, DATA, Q4_0), x @ WEIGHTS.T, atol=1e-3)
    assert not faulty(*faults, capability=80, uuids=emulation.uuids).launches
    assert proof.prove(GPU, [trial]).avoided == {FastPath.GEMM}


def test_a_card_that_admits_one_process_steps_down_at_the_next_start(faulty, monkeypatch):
    uuids = faulty(Fault("trap", "wgmma")).uuids
    monkeypatch.setattr(proof, "Worker", isolation.Worker)  # which cannot open this card
    for _ in range(2):
        with pytest.raises(proof.UnfitGpuError, match="ILLEGAL_ADDRESS"):
            proof.prove(GPU, [MATMUL])
        faulty(Fault("trap", "wgmma"), uuids=uuids)
    assert proof.prove(GPU, [MATMUL]).avoided == {FastPath.WGMMA}


def test_a_full_card_gets_no_verdict(faulty):
    emulation = faulty(memory=1000)
    with pytest.raises(quantkit.errors.DeviceMemoryError):
        proof.prove(GPU, [MATMUL])
    emulation.capacity = 1 << 30
    assert proof.prove(GPU, [MATMUL]) == proof.Proof()


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_matmul_and_dequantize_are_checked(faulty, monkeypatch, caplog, backend):
    monkeypatch.setattr(MatmulTrial.__init__, "__defaults__", (32, 64))
    x = np.ones((1, 96), np.float32)
    with ExitStack() as stack:
        faulty(Fault("idle", "gemv"), Fault("idle", "dequantize"), capability=80)
        if backend == "triton":
            pytest.importorskip("triton")
            from tests.gpu.triton_interpreter import interpreted_triton

            stack.enter_context(interpreted_triton())
        for _ in range(2):
            assert nmse(quantkit.matmul(x, DATA, "Q4_0", backend), x @ WEIGHTS.T) < 1e-4
        with pytest.raises(DeviceError, match="its Q4_0 dequantize gave wrong values"):
            quantkit.dequantize(DATA, "Q4_0", backend)
    assert caplog.text.count("It passes without the GEMV kernels") == 1


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(("path", "tokens"), [(FastPath.GEMM, 13), (FastPath.GEMV, 1)])
def test_gemv_and_gemm_stand_in_for_each_other(use_gpu, backend, path, tokens):
    gpu, x = use_gpu(backend), np.random.default_rng(1).standard_normal((tokens, 96), np.float32)
    kernels = GpuBackend(gpu.variant(frozenset([path])), Choice(backend, 0).open_gpu().kernels)
    assert nmse(kernels.matmul(x, DATA, Q4_0), x @ WEIGHTS.T) < 1e-4


def test_tensors_on_a_bad_card_are_computed_on_the_cpu(faulty, monkeypatch, caplog):
    """A stand-in for torch. With `auto`, it is only where the data lies that chose the GPU."""

    class Tensor:
        is_cuda, device = True, "cuda:0"

        def __init__(self, array):
            self.shape, self.ndim, self.dtype, self.numpy = (
                array.shape,
                array.ndim,
                array.dtype,
                lambda: array,
            )

        def to(self, *_):
            return self

        detach = cpu = float = to

    faulty(Fault("idle"))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, from_numpy=Tensor))
    x = np.ones((1, 96), np.float32)
    for _ in range(2):
        np.testing.assert_array_equal(quantkit.dequantize(Tensor(DATA), "Q4_0").numpy(), WEIGHTS)
        assert nmse(quantkit.matmul(Tensor(x), DATA, "Q4_0").numpy(), x @ WEIGHTS.T) < 1e-4
    assert caplog.text.count("Using the CPU. cuda:0") == 2
    with pytest.raises(proof.UnfitGpuError):
        quantkit.matmul(Tensor(x), DATA, "Q4_0", device="cuda")


def test_a_forked_child_is_kept_off_the_gpu(faulty, monkeypatch):
    faulty()
    gpu = GPU.open_gpu().gpu
    monkeypatch.setattr(gpu, "_process", -1)
    with pytest.raises(DeviceError, match="spawn"):
        gpu.allocate(1)


def test_dequant_writes_right_values_or_none(faulty, model, tmp_path):
    faulty(Fault("nan"))
    result = run_cli("dequant", model, "-o", tmp_path / "auto.safetensors", "--verify")
    assert "Using the CPU. cuda:0" in result.stderr
    assert "Verified: the cpu backend" in result.stdout
    assert run_cli("dequant", model, "-o", tmp_path / "gpu.safetensors", "--device", "cuda").exit_code == 1
    assert not (tmp_path / "gpu.safetensors").exists()


def test_one_wrong_value_or_row_is_enough():
    want, limit = np.random.default_rng(0).standard_normal((500, 160)), trials.error_limit([Q4_0])
    assert not trials.mismatch(want * 1.01, want, limit)
    for place, change in (((499, 159), 0.3), (250, 0.05 * want[250])):
        got = want.copy()
        got[place] += change
        assert trials.mismatch(got, want, limit) == "gave wrong values with 500 tokens"


@pytest.mark.parametrize(
    ("name", "capability", "backend"),
    [
        *((name, 90, "cuda") for name in ("gemma3", "qwen2", "granitemoe", "deepseek2", "ling-mini")),
        *((name, 90, "cuda") for name in ("qwen35moe", "lfm2", "nemotron_h_moe", "gemma4", "gpt-oss")),
        ("bailingmoe2", 70, "cuda"),
        ("qwen3moe", 90, "triton"),
    ],
)
def test_the_trials_run_every_kernel_that_a_model_can(monkeypatch, tmp_path, name, capability, backend):
    """Nothing is compiled or computed: launches are only listed, for a card of an H100's size."""
    if backend == "triton":
        pytest.importorskip("triton")
    tiny = (CASES | DECODERS).get(name)
    path = tiny.write(tmp_path / "m.gguf", types=MIXED_TYPES) if tiny else write_ling_mini(tmp_path)
    engine, capacity, seen = Engine(open_gguf(path), Settings()), Capacity(80, 1024), set()
    layers = engine.architecture.layer_count
    homes = {stage: stage in (0, 1, layers) for stage in range(layers + 1)}
    segments = [segment for is_ours, segment in engine.recording.cut(homes, {}) if is_ours]

    def note(program, step, inputs):
        seen.update(program.kernels_of(step) if isinstance(program, GpuProgram) else ())

    monkeypatch.setattr(Gpu, "load", lambda *_: None)
    monkeypatch.setattr(gpu_trials, "_result", note)
    monkeypatch.setattr(gpu_trials.Miniature, "inputs", lambda *_: [])
    monkeypatch.setattr(gpu_device, "place", lambda *_: None)
    monkeypatch.setattr(gpu_trials, "mismatch", lambda *_: None)
    try:
        with emulated_driver(capability, processors=132, memory=80 << 30, fill_limit=0):
            kernels, weights = Choice(backend, 0).open_gpu(), Weights(engine.file)
            for trial in gpu_proof._trials(weights, segments, capacity):
                if isinstance(trial, gpu_trials.NodeTrial):
                    trial.run(kernels, np.random.default_rng(0))
            program = gpu_device.GpuDevice(weights, capacity, kernels).load(segments, {})
            used = set()
            for rows in (1, 2, 3, 5, 9, 17, 33, 65, 129, 300, 1024):
                for cached in (0, 2000):
                    pages = PageTable(80)
                    pages.extend({0: [0] * (cached + 1)}, [])
                    used |= program.kernels_of(pages.extend({0: [0] * rows}, range(min(rows, 128))))
    except EmulatorMissingError as error:
        pytest.skip(str(error))
    assert len(used) > 12
    assert not {str(kernel) for kernel in used - seen}


@pytest.mark.skipif(not ON_HARDWARE, reason="there is no GPU")
@pytest.mark.parametrize("name", CASES)
def test_a_real_card_needs_no_step_down(tmp_path, caplog, name):
    quantkit.load(CASES[name].write(tmp_path / "m.gguf", types=MIXED_TYPES), device="cuda")
    assert not caplog.text
