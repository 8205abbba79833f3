"""Adapters in llama.cpp's format, applied and merged."""

import json

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from tests.commands import run_cli
from tests.kernels.harness import nmse
from tests.models.test_hadamard import write_pair
from tests.rewriting import largest_difference, logits, values_of
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import CASES

TOKENS = some_tokens(6)
CASE = CASES["llama"].but({"block_count": 1})
EVERY_MATRIX = [f"blk.0.attn_{role}" for role in ("q", "k", "v", "output")]
EVERY_MATRIX += [*(f"blk.0.ffn_{role}" for role in ("gate", "up", "down")), "token_embd", "output"]


def write_adapter(path, model, stems, rank=4, alpha=6.0, dtype="f4", keys=None, tensors=None):
    """Gives what it adds to each matrix."""
    rng, values, sums = np.random.default_rng(rank), values_of(model), {}
    writer = gguf.GGUFWriter(path, "llama")
    stated = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha} | (keys or {})
    writer.kv_data[0] |= {key: gguf.GGUFValue(v, gguf.GGUFValueType.get_type(v)) for key, v in stated.items()}
    factors = {}
    for name in (f"{stem}.weight" for stem in stems):
        weights = values.get(name, values["token_embd.weight"])
        *stack, rows, columns = weights.shape
        left = rng.normal(0, 0.2 * weights.std(), (*stack, rows, rank)).astype(dtype)
        right = rng.normal(0, rank**-0.5, (*stack, rank, columns)).astype(dtype)
        a, b = (left, right.T.copy()) if name == "token_embd.weight" else (right, left)
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        sums[name] = (alpha / rank or 1) * left.astype("f4") @ right.astype("f4")
    for name, array in (factors | (tensors or {})).items():
        if array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sums


def summed(model, *sums, case=CASE):
    """A model with the same weights as floats, and those added."""
    values = values_of(model)
    values.setdefault("output.weight", values["token_embd.weight"])
    for name, change in (item for each in sums for item in each.items()):
        values[name] = values[name] + change
    return case.write(model.with_name("summed.gguf"), tensors=values)


def succeeded(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.fixture
def model(tmp_path):
    return CASE.write(tmp_path / "model.gguf")


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "a, b é.gguf"


def test_two_adapters_give_llama_cpps_logits(model, adapter, llama_cpp):
    write_adapter(adapter, model, EVERY_MATRIX)
    write_adapter(other := model.with_name("other.gguf"), model, EVERY_MATRIX[:2], 3, alpha=0.0, dtype="f2")
    lora = {adapter: 1.0, other: -0.5}
    want = llama_cpp.logits(model, TOKENS, lora=lora)
    for backend in ("reference", "cpu"):
        assert largest_difference(logits(model, TOKENS, backend, lora=lora), want) < F16_CACHE_ERROR
    assert largest_difference(logits(model, TOKENS, lora=adapter), want) > 10 * F16_CACHE_ERROR


def test_packed_weights_are_not_rounded_again(tmp_path, adapter):
    model = CASE.write(tmp_path / "model.gguf", types="Q4_0", tensors={"output.weight": None})
    want = logits(summed(model, write_adapter(adapter, model, EVERY_MATRIX)), TOKENS)
    assert largest_difference(logits(model, TOKENS, lora=adapter), want) < F16_CACHE_ERROR
    assert nmse(logits(model, TOKENS, "cpu", lora=adapter), want) < INT8_MODEL_NMSE


def test_it_reads_a_rotated_models_plain_input(tmp_path, adapter):
    plain, rotated = write_pair(tmp_path, CASE, 64)
    want = logits(summed(plain, write_adapter(adapter, plain, EVERY_MATRIX)), TOKENS)
    assert largest_difference(logits(rotated, TOKENS, lora=adapter), want) < F16_CACHE_ERROR
    assert "rotated weights" in run_cli("quantize", rotated, "--dry-run", "--lora", adapter).stderr


def test_model_and_adapter_may_differ_in_what_they_fuse(model, adapter):
    values = values_of(model)
    parts = {name: values[name] for name in (f"blk.0.attn_{role}.weight" for role in "qkv")}
    joined = dict.fromkeys(parts) | {"blk.0.attn_qkv.weight": np.concatenate(list(parts.values()))}
    fused = CASE.write(model.with_name("fused.gguf"), tensors=joined)
    for source, stems in ((model, EVERY_MATRIX[:3]), (fused, ["blk.0.attn_qkv"])):
        write_adapter(adapter, source, stems)
        got, want = (logits(path, TOKENS, lora=adapter) for path in (fused, model))
        assert largest_difference(got, want) < F16_CACHE_ERROR


def test_the_commands_take_it(model, adapter):
    sums = write_adapter(adapter, model, EVERY_MATRIX)
    doubled = summed(model, sums, sums)
    options = ("-p", "Hello", "-n", 6, "--temp", 0, "--backend", "reference")
    replies = [
        succeeded("run", path, *options, *flags).stdout
        for path, *flags in [
            (doubled,),
            (model, "--lora-scaled", f"{adapter}:2"),
            (model, "--lora", adapter, "--lora-scaled", f"{adapter}:1"),
            (model, "--lora-scaled", f"{adapter}:0"),
        ]
    ]
    assert replies[0] == replies[1] == replies[2] != replies[3]
    plans = [
        json.loads(succeeded("plan", model, "--ram", "8G", "--json", *flags).stdout)
        for flags in ((), ("--lora", adapter))
    ]
    added = sum(4 * 4 * sum(change.shape) for change in sums.values())
    assert plans[1]["devices"][0]["weight_bytes"] >= plans[0]["devices"][0]["weight_bytes"] + added


def test_measuring_commands_take_it(model, adapter):
    merged = summed(model, write_adapter(adapter, model, EVERY_MATRIX))
    (text := model.with_name("text.txt")).write_text("The river rose, and nobody could say why. " * 9)
    options = ("-f", text, "-c", 32, "--chunks", 1, "--backend", "reference")
    scores, sums = [], []
    for path, *flags in [(merged,), (model, "--lora", adapter)]:
        scores.append(
            json.loads(succeeded("perplexity", path, "--json", *options, *flags).stdout)["perplexity"]
        )
        succeeded("imatrix", path, "-o", out := path.with_suffix(".imatrix"), *options, *flags)
        sums.append(values_of(out))
    assert scores[1] == pytest.approx(scores[0], rel=1e-2)
    assert sums[0].keys() == sums[1].keys()
    assert max(nmse(sums[1][name], want) for name, want in sums[0].items()) < 1e-5


def test_quantize_merges_experts_norms_scales_and_one_side_of_a_tie(tmp_path, adapter):
    case, up, norm = CASES["llama-experts"].but({"block_count": 1}), "blk.0.ffn_up_exps", "output_norm.weight"
    scales, gains = np.arange(case.keys["expert_count"], dtype="f4") + 1, np.full(256, 0.5, "f4")
    model = case.write(tmp_path / "m.gguf", tensors={"output.weight": None, f"{up}.scale": scales})
    sums, before = write_adapter(adapter, model, [up, "token_embd"], tensors={norm: gains}), values_of(model)
    succeeded("quantize", model, "-o", tmp_path / "out.gguf", "--type", "F32", "--lora", adapter)
    want = before | {norm: gains, "output.weight": before["token_embd.weight"]}
    sums[f"{up}.weight"] /= scales[:, None, None]
    want |= {name: before[name] + change for name, change in sums.items()}
    got = values_of(tmp_path / "out.gguf")
    assert got.keys() == want.keys()
    assert max(largest_difference(got[name], want[name]) for name in want) < 1e-6
    with pytest.raises(quantkit.Error, match=r"stack of experts.*quantize --lora"):
        quantkit.load(model, lora=adapter)


def test_calibration_runs_the_merged_model(model, adapter):
    merged = summed(model, write_adapter(adapter, model, EVERY_MATRIX))
    (text := model.with_name("text.txt")).write_text("The river rose, and nobody could say why. " * 9)
    options = ("--type", "Q8_0", "--calibration", text, "-c", 32, "--chunks", 2, "--device", "cpu")
    before = set(model.parent.iterdir())
    succeeded("quantize", model, "-o", out := model.with_name("out.gguf"), "--lora", adapter, *options)
    assert nmse(logits(out, TOKENS), logits(merged, TOKENS)) < INT8_MODEL_NMSE
    assert set(model.parent.iterdir()) == {*before, out}


def test_merging_warns_of_rounding_again_and_spares_the_adapter(tmp_path, adapter):
    model = CASE.write(tmp_path / "model.gguf", types="Q8_0")
    write_adapter(adapter, model, EVERY_MATRIX[:1])
    options = ("--type", "COPY", "--lora", adapter)
    assert "rounds them again" in succeeded("quantize", model, "-o", tmp_path / "out.gguf", *options).stderr
    assert run_cli("quantize", model, "-o", adapter, *options).exit_code == 1
    with open_gguf(adapter) as file:
        assert file.metadata["general.type"] == "adapter"


_A = "blk.0.attn_q.weight.lora_a"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"keys": {"general.architecture": "qwen2"}}, "its architecture is qwen2"),
        ({"keys": {"general.type": "model"}}, "is not an adapter"),
        ({"keys": {"adapter.type": "control_vector"}}, "adapter.type = control_vector"),
        ({"keys": {"adapter.alora.invocation_tokens": [1]}}, "alora"),
        ({"stems": ["blk.9.attn_q"]}, "blk.9.attn_q.weight, which the model lacks"),
        ({"tensors": {_A: np.ones((4, 64), "f4")}}, "is not an adapter for"),
        ({"tensors": {_A: np.ones((5, 256), "f4")}}, "do not fit"),
        ({"tensors": {_A: None}}, "not one of a pair"),
        ({"tensors": {_A: np.full((4, 256), np.nan, "f4")}}, "NaN"),
    ],
)
def test_a_wrong_adapter_is_refused(model, adapter, changes, words):
    write_adapter(adapter, model, **{"stems": EVERY_MATRIX[:1]} | changes)
    with pytest.raises(quantkit.Error, match=words):
        logits(model, TOKENS, lora=adapter)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--lora", "missing.gguf"), "missing.gguf does not exist"),
        (("--lora", "."), "is not an adapter"),
        (("--lora-scaled", "a.gguf"), "is not PATH:SCALE"),
        (("--lora-scaled", ".:nan"), "scale is nan"),
    ],
)
def test_bad_options_are_explained(model, flags, words, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("empty"))
    assert words in run_cli("run", model, "-p", "x", *flags).stderr
