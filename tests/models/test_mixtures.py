"""Models with residual streams or sparse attention: against libllama, on the CPU, served and quantized."""

import json
from functools import cache

import numpy as np
import pytest

import quantkit
from quantkit.errors import FormatError
from quantkit.graph.weights import Weights
from quantkit.runtime.devices.cpu.memory import footprint
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.mixture_runs import decisive_tokens, exact_logits
from tests.models.test_decoders import require
from tests.quantizer.texts import write_text
from tests.runtime.common import F16_CACHE_ERROR, Recital, finish, some_tokens
from tests.tiny_mixtures import END, MIXTURES, SHORT

VARIANTS = {
    **{name: (name, {}) for name in MIXTURES},
    "dense-qwen": ("qwen4exp", {"attention.compress_ratios": [0, 0]}),
    "unbounded-decay": ("glm5-next", {"kda.gate_lower_bound": None, "attention.indexer.types": [True] * 3}),
}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return cache(lambda name: SHORT[name].write(tmp_path_factory.mktemp("mixtures") / "m.gguf"))


@pytest.mark.parametrize(("name", "keys"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_libllamas(llama_cpp, tmp_path, name, keys):
    require(llama_cpp, name)
    if name == "glm-dsa":  # builds knew it before they had its indexer
        require(llama_cpp, "%s.attention.indexer.types")
    path, tokens = (
        MIXTURES[name].but(keys).write(tmp_path / "m.gguf"),
        some_tokens(256 if name == "deepseek4" else 60),
    )
    tokens[20] = tokens[30] = tokens[31] = END
    want = llama_cpp.logits(path, tokens)
    assert want.std() > 1.5
    np.testing.assert_allclose(exact_logits(path, tokens), want, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", SHORT)
def test_the_cpu_matches_the_reference(short, name):
    tokens = decisive_tokens(short(name), 24, margin=0.01)
    got = quantkit.load(short(name), backend="cpu").logits(tokens)
    np.testing.assert_allclose(got, exact_logits(short(name), tokens), rtol=0, atol=F16_CACHE_ERROR)


@pytest.mark.parametrize("name", SHORT)
def test_batched_resumed_and_preempted_jobs_get_the_logits_that_they_get_alone(short, name):
    batch, system = (
        Batch(Engine(quantkit.open(short(name)), Settings(context=256, parallel=3)), 3),
        some_tokens(70),
    )
    jobs = [Recital(system + some_tokens(64, seed), 100 + 9 * seed) for seed in range(1, 4)]
    finish(batch, *jobs)
    finish(batch, later := Recital([*jobs[-1].text, 5, 6, 7], len(jobs[-1].text) + 1))
    assert batch.counts.preempted
    assert later.reused > 128
    model = quantkit.load(short(name))
    for job in (*jobs, later):
        np.testing.assert_array_equal(job.logits, model.logits(job.text)[job.first :])


@pytest.mark.parametrize("name", SHORT)
def test_a_rejected_draft_leaves_no_trace(short, name):
    engine, tokens = Engine(quantkit.open(short(name)), Settings()), some_tokens(75)
    want, growing = engine.all_logits(tokens), tokens[:61]
    engine.clear()
    engine.logits_through(growing, some_tokens(9, 1), growing=True)
    growing += tokens[61:]
    np.testing.assert_array_equal(engine.next_logits(growing, growing=True), want[-1])


def planned(path, capacity):
    engine = Engine(quantkit.open(path), Settings())
    ((_, segment),) = engine.recording.cut(dict.fromkeys(range(engine.architecture.layer_count + 1), 0), {})
    return footprint(Weights(engine.file), [segment], capacity)


def test_deepseeks_cache_has_only_its_windows_and_pooled_cells(tmp_path):
    path = MIXTURES["deepseek4"].write(tmp_path / "m.gguf")
    windows, pooled = 3 * 2 * 64 * 128, 100 * (16 * (128 + 64) + 128)
    assert planned(path, Capacity(100, window_page_count=2)).kv_cache_bytes == 2 * (windows + pooled)
    assert json.loads(run_cli("plan", path, "--ram", "1GiB", "--json").stdout)["fits"]


def test_qwens_table_is_not_loaded_and_may_be_a_file_of_its_own(short, tmp_path):
    rows = quantkit.open(short("qwen4exp")).tensors["per_layer_token_embd.weight"].data.view(np.float32)
    table = {
        "per_layer_token_embd.weight": np.vstack([rows * 4] * 64),
        "per_layer_token_embd.scale": np.float32([0.25]),
    }
    path = SHORT["qwen4exp"].write(tmp_path / "m.gguf", tensors=table)
    assert planned(path, Capacity(1)).weight_bytes == planned(short("qwen4exp"), Capacity(1)).weight_bytes + 4
    run_cli("quantize", path, "-o", tmp_path / "s.gguf", "--type", "F32", "--shard-size", "5M")
    shards = sorted(tmp_path.glob("s-*.gguf"))
    assert len(shards) > 2
    got, want = (quantkit.load(each).logits([5, 6, 7]) for each in (shards[0], short("qwen4exp")))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("name", "key", "value", "words"),
    [
        ("deepseek4", "hyper_connection.count", 9, "from 2 to 8"),
        ("deepseek4", "attention.compress_ratios", [0, 4], "for each of 3 layers"),
        ("qwen4exp", "attention.indexer.top_k", 9, "a multiple of the 4 positions"),
        ("qwen4exp", "ple.layers", [7], "one of the layers"),
        ("qwen4exp", "ple.head_vocab_sizes", [5, 0, 5, 5], "whole numbers of 1 or more"),
        ("qwen4exp", "ple.head_offsets", [0, 0, 0, 400], "per_layer_token_embd.weight has shape"),
        ("glm5-next", "attention.indexer.types", [True, False, True], "first layer with attention"),
    ],
)
def test_a_bad_key_is_named(tmp_path, name, key, value, words):
    path = SHORT[name].write(tmp_path / "m.gguf", types="Q4_0", metadata={f"{name}.{key}": value})
    with pytest.raises(FormatError, match=words):
        quantkit.load(path)


def test_a_routing_table_that_names_no_expert_is_reported(tmp_path):
    table = {"blk.0.ffn_gate_tid2eid.weight": np.full((512, 2), 4, np.int32)}
    with pytest.raises(FormatError, match="names experts that the model lacks"):
        quantkit.load(
            SHORT["deepseek4"].write(tmp_path / "m.gguf", tensors=table), backend="reference"
        ).logits([1])


def test_calibration_beats_plain_rounding_and_keeps_the_routing_table(short, tmp_path):
    name = "deepseek4"  # whose grouped output is a stack of matrices too
    text = write_text(tmp_path / "text.txt")
    calibration = "--calibration", text, "-c", 64, "--chunks", 2, "--backend", "reference"
    tokens = quantkit.load(short(name)).tokenizer.encode(text.read_text("utf-8"))[:64]

    def error(*options):
        (path := tmp_path / "out.gguf").unlink(missing_ok=True)
        done = run_cli("quantize", short(name), "-o", path, "--type", "Q4_0", *options)
        assert done.exit_code == 0, done.stderr
        kept = [tensor.type for key, tensor in quantkit.open(path).tensors.items() if "tid2eid" in key]
        assert kept == ["I32"]
        return np.median(
            np.square(exact_logits(path, tokens) - exact_logits(short(name), tokens)).mean(axis=1)
        )

    assert error(*calibration) < error()
