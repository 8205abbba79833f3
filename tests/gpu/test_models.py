"""Whole models through each GPU backend's own host code, against the NumPy interpreter."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest

import quantkit
from quantkit.errors import DeviceError, DeviceMemoryError, NumericError
from quantkit.format import open_gguf
from quantkit.kernels.backends import Choice
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable, pages_for
from quantkit.runtime.devices.device import Weight
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.commands import run_cli
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import emulation_of
from tests.kernels.harness import nmse
from tests.llama_cpp import CHECKOUT
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE, some_tokens
from tests.sampling import sampled
from tests.tiny_models import write_llama

SMALL = {"width": 64, "ffn": 96, "heads": 4, "kv_heads": 2, "key_length": 32, "vocab": 300}
MIXED = {"token_embd*": "Q6_K", "*attn_[qk]*": "Q4_K", "*attn_v*": "F16", "*ffn_gate*": "IQ4_NL", "*": "Q4_0"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small") / "small.gguf", **SMALL)


def tokens_of(count, seed=0):
    return some_tokens(count, seed, vocabulary=300)


def reference_logits(path, tokens):
    return quantkit.load(path, backend="reference").logits(tokens)


def plan_on(path, *placement, **options):
    engine = Engine(open_gguf(path), Settings())
    devices = [(engine.new_device(choice), layers) for choice, layers in placement]
    return Plan(engine.architecture, engine.ops, devices, **options), devices[0][0]


def in_steps(plan, tokens, sizes):
    pages, parts = PageTable(pages_for(len(tokens))), np.split(np.array(tokens), np.cumsum(sizes)[:-1])
    return np.concatenate([plan.run(pages.extend({0: part.tolist()}, range(len(part)))) for part in parts])


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *(sampled("cuda", c, keep=c in (70, 80)) for c in (61, 70, 75, 80)),
        sampled("triton", None, keep=False),
    ],
)
def test_a_model_of_mixed_types(use_gpu, tmp_path, name, capability):
    use_gpu(name, capability)
    path = write_llama(tmp_path / "m.gguf", **SMALL | {"width": 256}, types=MIXED, tied_output=True)
    plan, _ = plan_on(path, (Choice(name, 0), range(2)))
    got, want = in_steps(plan, tokens_of(39), [34, 1, 1, 3]), reference_logits(path, tokens_of(39))
    assert max(nmse(row, wanted) for row, wanted in zip(got, want, strict=True)) < INT8_MODEL_NMSE


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        pytest.param({"width": 256, "ffn": 256, "heads": 2, "kv_heads": 2}, [130, 1], id="small"),
        pytest.param(
            {"width": 4096, "ffn": 11008, "heads": 32, "kv_heads": 32},
            [512, 1, 1, 3, 16, 70, 1],
            id="llama-2-7b",
            marks=pytest.mark.skipif(not ON_HARDWARE, reason="too slow to emulate"),
        ),
    ],
)
def test_a_long_prompt_on_the_newest_path(use_gpu, tmp_path, shape, sizes):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    path = write_llama(
        tmp_path / "m.gguf", **shape, layers=1, key_length=128, vocab=300, context_length=1024, types="Q4_0"
    )
    tokens, (plan, _) = tokens_of(sum(sizes)), plan_on(path, (Choice("cuda", 0), range(1)))
    got, want = in_steps(plan, tokens, sizes), reference_logits(path, tokens)
    assert max(nmse(row, wanted) for row, wanted in zip(got, want, strict=True)) < INT8_MODEL_NMSE


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_float_model(use_gpu, small, name):
    use_gpu(name)
    assert_close(
        quantkit.load(small, backend=name).logits(tokens_of(20)), reference_logits(small, tokens_of(20))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"width": 100, "ffn": 75, "heads": 11, "kv_heads": 1, "key_length": 22},
        {"heads": 3, "kv_heads": 3, "key_length": 144, "rope_freqs": True},
        {"rope_dimensions": 24, "biases": True},
        {"layers": 4, "kv_heads": [0, 4, 0, 1]},
    ],
    ids=["nothing-divides", "wide-heads", "partial-rope-and-biases", "kv-heads-by-layer"],
)
def test_odd_shapes_over_several_pages(use_gpu, tmp_path, options):
    use_gpu(processors=132, reverse=True)
    path, sizes = write_llama(tmp_path / "m.gguf", **SMALL | options), [62, 1, 1, 1, 5, 100, 1]
    plan, _ = plan_on(path, (Choice("cuda", 0), range(options.get("layers", 2))))
    assert_close(in_steps(plan, tokens_of(171), sizes), reference_logits(path, tokens_of(171)))


def test_two_sequences_in_one_step(use_gpu, small):
    use_gpu()
    first, second = tokens_of(80, seed=1), tokens_of(30, seed=2)
    want_first, want_second = reference_logits(small, first), reference_logits(small, second)
    (plan, _), pages = plan_on(small, (Choice("cuda", 0), range(2))), PageTable(3)
    assert plan.run(pages.extend({"a": first[:60], "b": second[:9]}, [])).shape == (0, 300)
    got = plan.run(pages.extend({"b": second[9:27], "a": first[60:77]}, [34, 0]))
    assert_close(got, [want_first[76], want_second[9]])
    # These two steps replay one graph, with different data.
    assert_close(
        plan.run(pages.extend({"a": first[77:79], "b": second[27:28]}, [1, 2])),
        [want_first[78], want_second[27]],
    )
    assert_close(
        plan.run(pages.extend({"b": second[28:], "a": first[79:]}, [1, 2])), [want_second[29], want_first[79]]
    )


@pytest.mark.parametrize("choices", [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_a_model_in_two_halves(use_gpu, small, choices):
    use_gpu(emulated=True, devices=2)
    halves = [
        (Choice(name, n if name == "cuda" else None), range(n, n + 1)) for n, name in enumerate(choices)
    ]
    assert_close(
        in_steps(plan_on(small, *halves)[0], tokens_of(14), [12, 1, 1]),
        reference_logits(small, tokens_of(14)),
    )


def test_taps_and_replaced_weights(use_gpu, small, tmp_path):
    use_gpu()
    name, seen = "blk.1.attn_k.weight", []  # in the middle of a stack
    plan, device = plan_on(small, (Choice("cuda", 0), range(2)), taps={name: seen.append})
    in_steps(plan, tokens_of(5), [5])
    in_steps(plan_on(small, (Choice("reference"), range(2)), taps={name: seen.append})[0], tokens_of(5), [5])
    assert_close(*seen)
    other = write_llama(tmp_path / "other.gguf", **SMALL, types={name: "Q8_0"})
    device.replace_weight(name, Weight(open_gguf(other).tensors[name].data, type_named("Q8_0")))
    assert nmse(in_steps(plan, tokens_of(5), [5]), reference_logits(other, tokens_of(5))) < INT8_MODEL_NMSE


def test_decoding_is_one_graph_and_two_copies(use_gpu, small):
    calls = emulation_of(use_gpu(emulated=True)).calls
    (plan, _), pages = plan_on(small, (Choice("cuda", 0), range(2))), PageTable(8)

    def calls_of(tokens, logit_rows):
        before = calls.copy()
        plan.run(pages.extend({0: tokens}, logit_rows))
        return {
            name: n for name, n in (calls - before).items() if "Ctx" not in name and "Synchronize" not in name
        }

    assert "cuMemcpyDtoHAsync_v2" not in calls_of(tokens_of(20), [])
    # The embedding, the head, and for each layer Q, K and V; attention; its output; gate and up; down.
    assert calls_of([1], [0])["cuLaunchKernel"] == 1 + 2 * 5 + 1
    assert calls_of([2], [0]) == {"cuMemcpyHtoDAsync_v2": 1, "cuGraphLaunch": 1, "cuMemcpyDtoHAsync_v2": 1}


def test_memory_is_steady_and_comes_back(use_gpu, small):
    memory = emulation_of(use_gpu(emulated=True)).devices[0].memory
    model = quantkit.load(small, device="cuda")
    for count in (30, 3):
        model.logits(tokens_of(count))
    used = memory.used
    for count in (29, 2, 12, 8):
        model.logits(tokens_of(count))
    assert memory.used == used
    del model
    gc.collect()
    assert memory.used == 0


def test_nan_in_a_weight_is_an_error(use_gpu, tmp_path):
    use_gpu()
    weight = np.ones((64, 64), np.float32)
    weight[3, 3] = np.nan
    path = write_llama(tmp_path / "m.gguf", **SMALL, types="Q8_0", tensors={"blk.0.attn_k.weight": weight})
    with pytest.raises(NumericError):
        quantkit.load(path, device="cuda").logits([1, 2, 3])


def test_the_cuda_backend_needs_no_torch_or_triton_or_llvm(use_gpu, small):
    use_gpu(emulated=True)
    script = f"""
import sys
sys.modules["torch"] = sys.modules["triton"] = sys.modules["llvmlite"] = None
import quantkit
from tests.gpu.emulator import emulated_gpu
with emulated_gpu(70):
    print(quantkit.load({str(small)!r}).logits([1, 2, 3]).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_close(json.loads(done.stdout), reference_logits(small, [1, 2, 3]))


@pytest.mark.parametrize("flags", [(), ("--device", "CUDA:0"), ("--backend", "triton")])
def test_commands(use_gpu, small, tmp_path, flags):
    gpu = use_gpu("triton" if "triton" in flags else "cuda")
    run = ("run", small, "--raw", "-p", "the", "--temp", 0, "-n", 4)
    result = run_cli(*run, *flags)
    assert (result.exit_code, result.stdout) == (0, run_cli(*run, "--backend", "reference").stdout)
    assert (f"Using {gpu}" in result.stderr) == (not flags)
    assert json.loads(run_cli("bench", small, "-p", 9, "-n", 2, "-r", 1, "--json", *flags).stdout)[
        "decode_tokens_per_s"
    ]
    result = run_cli("dequant", small, "-o", tmp_path / "out.safetensors", "--verify", *flags)
    assert f"Verified: the {'triton' if 'triton' in flags else 'cuda'} backend" in result.stdout


def test_out_of_memory_names_what_was_needed_and_free(use_gpu, small, caplog):
    gpu = use_gpu(emulated=True, memory=50_000_000)
    with pytest.raises(
        DeviceMemoryError, match=r"\d+ MiB is needed for the model \(weights .* 46 MiB is free"
    ):
        quantkit.load(small, device="cuda")
    assert not emulation_of(gpu).calls["cuMemcpyHtoDAsync_v2"]
    assert_close(quantkit.load(small).logits([1]), reference_logits(small, [1]))
    assert "Using the CPU. cuda:0" in caplog.text


@pytest.mark.parametrize(
    ("capability", "options", "cause"),
    [
        (52, {"device": "cuda"}, "capability 5.2"),
        (75, {"backend": "triton"}, "--backend cuda"),
        (80, {"device": "cuda:1"}, "no GPU cuda:1"),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused(use_gpu, small, capability, options, cause):
    use_gpu("cuda", capability, emulated=True)
    with pytest.raises(DeviceError, match=cause):
        quantkit.load(small, **options)


def test_auto_says_why_it_passed_a_gpu_over(use_gpu, small):
    use_gpu("cuda", 52, emulated=True)
    result = run_cli("run", small, "-p", "hi", "-n", 1)
    assert result.exit_code == 0
    assert "Using the CPU. The GPU has capability 5.2" in result.stderr


@pytest.mark.skipif(ON_HARDWARE, reason="there is a GPU")
def test_without_a_gpu(small):
    assert "Using the CPU" in run_cli("run", small, "-p", "hi", "-n", 1).stderr
    for flags in (["--device", "cuda"], ["--backend", "cuda"], ["--device", "cpu", "--backend", "triton"]):
        result = run_cli("run", small, "-p", "hi", *flags)
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
