import subprocess
import sys

import pytest

from quantkit.cli.options import parse_size
from quantkit.format import open_gguf
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.gpu import ON_HARDWARE
from tests.placement.common import GIB, MIB, plan, refusal, total
from tests.tiny_models import write_llama


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * GIB),
        ("24GB", 24e9),
        ("800M", 8e8),
        ("1.5 gib", 1.5 * GIB),
        ("1Ti", 1 << 40),
        ("77", 77),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "options",
    [
        ("--ram", "lots"),
        ("--ram", "0"),
        ("--ram", "-1GiB"),
        ("--vram", "24"),
        ("--vram", "8GiB,"),
        ("-ngl", "some"),
        ("-ts", "1;2"),
        ("-ot", "exps"),
        ("-ctk", "q5_0"),
        ("--rope-freq-base", "1"),
    ],
    ids=" ".join,
)
def test_bad_values_are_usage_errors(options):
    assert refusal("plan", "absent.gguf", *options, status=2).startswith("Error: ")


def test_kv_heads_by_layer(tmp_path):
    path = write_llama(tmp_path / "m.gguf", layers=6, kv_heads=[0, 0, 8, 0, 8, 2], key_length=64)
    assert plan(path, "-c", 4096, "--ram", "1GiB")["kv_cache_bytes"] == 18 * MIB
    report = plan(path, "-c", 4096, "--ram", "1GiB", "--vram", "1GiB", "-ngl", 2, "-ctv", "Q8_0")
    cells = 4096 * (128 + 68)
    assert [device["kv_cache_bytes"] for device in report["devices"]] == [16 * cells, 2 * cells]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("vram", ["0", "1GiB"])
def test_each_tensor_is_counted_once(tmp_path, tied, vram):
    path = write_llama(tmp_path / "m.gguf", tied_output=tied, types="Q8_0")
    report = plan(path, "--ram", "1GiB", "--vram", vram)
    assert sum(device["weight_bytes"] for device in report["devices"]) == report["tensor_bytes"]


def test_this_machine_is_measured(tmp_path):
    report = plan(write_llama(tmp_path / "m.gguf"), "--device", "cpu")
    (cpu,) = report["devices"]
    assert (report["fits"], cpu["name"], cpu["bandwidth_source"]) == (True, "cpu", "measured")
    assert total(cpu) < cpu["capacity_bytes"]


def test_the_estimate_counts_only_the_chosen_experts(ling):
    tensors = open_gguf(ling).tensors
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if "_exps" in name)
    shared = sum(tensor.nbytes for tensor in tensors.values()) - experts - tensors["token_embd.weight"].nbytes
    rates = ("--ram-bandwidth", "40GB/s", "--vram-bandwidth", "900GB")
    report = plan(ling, "--ram", "32GiB", "--vram", "8GiB", "--cpu-moe", "-c", 32768, *rates)
    seconds = experts * 8 / 256 / 40e9 + shared / 900e9
    assert report["estimated_decode_tokens_per_s"] == pytest.approx(1 / seconds, rel=1e-4)
    seconds += report["kv_cache_bytes"] / 900e9
    assert report["estimated_decode_tokens_per_s_when_full"] == pytest.approx(1 / seconds, rel=1e-4)


def test_what_does_not_fit_says_by_how_much(ling):
    result = run_cli("plan", ling, "--ram", "4GiB")
    assert result.exit_code == 0
    assert "no: cpu lacks 5," in result.stdout
    assert "still run from the file" in result.stdout
    assert "estimate" not in result.stdout
    result = run_cli("plan", ling, "--ram", "4GiB", "--vram", "8GiB", "-ngl", 99)
    assert "no: cuda:0 lacks" in result.stdout
    assert "still run" not in result.stdout


def test_a_described_machine_needs_no_compiler_or_driver(r1):
    """The suite hides any GPU, so opening one would fail."""
    arguments = ["plan", r1, "--ram", "256GiB", "--vram", "24GiB", "--device", "cuda"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "quantkit", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "Decode estimate" in done.stdout, "numpy" in imported) == (0, True, True)
    assert not imported & {"llvmlite", "huggingface_hub", "torch", "triton"}


@pytest.mark.parametrize("quant", ["", ":Q4_0"])
def test_a_checkpoint_is_planned_as_it_will_be_converted(tmp_path, cache, quant):
    write_checkpoint(tmp_path / "checkpoint")
    model = f"{tmp_path / 'checkpoint'}{quant}"
    before = plan(model, "--ram", "1GiB")
    assert not cache.exists()
    assert before == plan(resolve_model(model), "--ram", "1GiB") | {"model": model}


@pytest.mark.skipif(ON_HARDWARE, reason="there is a GPU")
def test_options_for_a_gpu_are_refused_without_one_before_the_model_is_sought():
    assert "needs a GPU" in refusal("run", "absent.gguf", "-p", "hi", "-ot", "attn=CUDA0")
    assert "no GPU to apply to" in refusal("plan", "absent.gguf", "--vram-bandwidth", "1TB")


def test_a_missing_tensor_is_named(tmp_path):
    path = write_llama(tmp_path / "m.gguf", tensors={"blk.1.ffn_up.weight": None})
    assert "lacks the tensor blk.1.ffn_up.weight" in refusal("plan", path)
