"""Three users' commands: planned with the real models' headers, and run with tiny models of their kind."""

import json
from functools import partial

import numpy as np
import pytest

import quantkit
from quantkit.errors import DeviceMemoryError
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.gpu.emulator import emulation_of
from tests.kernels.harness import nmse
from tests.placement.common import GIB, MIB, plan, refusal, total
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import CASES, YARN, write_llama

GREEDY = ("--raw", "-p", "the", "--temp", 0, "-n", 4)
LONG = ("-c", 133072, "--rope-scaling", "yarn", "--yarn-orig-ctx", 32768)


def run(path, *options):
    result = run_cli("run", path, *GREEDY, *options)
    assert result.exit_code == 0, result.stderr
    return result


def test_r1_fits_256_gib_and_one_card(r1):
    tensors = open_gguf(r1).tensors.values()
    assert (len(tensors), sum(tensor.size for tensor in tensors)) == (1025, 671_026_419_200)
    report = plan(r1, "-c", 32768, "--ram", "256GiB", "--vram", "24GiB")
    cpu, gpu = report["devices"]
    assert report["fits"]
    assert report["kv_cache_bytes"] == gpu["kv_cache_bytes"] == 61 * (512 + 64) * 2 * 32768
    assert (gpu["layers"], cpu["layers"]) == (list(range(61)), [])
    assert cpu["expert_layers"] + gpu["expert_layers"] == list(range(3, 61))
    assert 180 * GIB < total(cpu) < cpu["capacity_bytes"] == 256 * GIB
    assert 20 * GIB < total(gpu) < gpu["capacity_bytes"] == 24 * GIB
    assert not plan(r1, "--ram", "128GiB", "--vram", "24GiB")["fits"]


def test_deepseek_runs_with_its_experts_left_in_ram(use_gpu, tmp_path):
    """The card has room for all but the experts, and no option says so."""
    path = (
        CASES["deepseek2-older"]
        .but({"expert_count": 32})
        .write(tmp_path / "m.gguf", types={"*_exps*": "IQ2_S"})
    )
    needed = total(plan(path, "--vram", "1GiB", "--cpu-moe", "--no-op-offload")["devices"][1]) - 512 * MIB
    use_gpu(emulated=True, memory=needed * 32 // 31 + MIB)  # a 32nd is left unplanned
    result = run(path)
    assert "Using the CPU: routed experts of layer 1" in result.stderr
    assert "layers 0-1 without routed experts, the head" in result.stderr
    assert result.stdout == run(path, "--backend", "reference").stdout


@pytest.mark.slow
def test_a_full_gpu_gives_every_rows_logits(use_gpu, tmp_path):
    path = write_llama(
        tmp_path / "m.gguf",
        layers=1,
        width=32,
        ffn=32,
        heads=1,
        kv_heads=1,
        vocab=20_000,
        context_length=1024,
        types="Q8_0",
    )
    needed = total(plan(path, "--vram", "1GiB")["devices"][1]) - 512 * MIB
    emulation = emulation_of(use_gpu(emulated=True, memory=needed * 32 // 31 + MIB))
    model, tokens = quantkit.load(path, device="cuda"), some_tokens(130)
    assert needed - emulation.devices[0].memory.used < 4 * 1024 * 20_000
    assert (
        nmse(model.logits(tokens), quantkit.load(path, backend="reference").logits(tokens)) < INT8_MODEL_NMSE
    )


def test_an_expert_of_an_unknown_type_is_named_before_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "new_device", lambda *_: pytest.fail("weights were loaded"))
    path = CASES["deepseek2"].write(tmp_path / "m.gguf", types={"*down_exps*": "Q8_0"})
    entry = b"blk.1.ffn_down_exps.weight\3\0\0\0" + np.array([256, 256, 9], "<u8").tobytes()
    path.write_bytes(path.read_bytes().replace(entry + b"\x08", entry + b"\x9c"))
    for command in (("plan", path), ("run", path, *GREEDY)):
        line = refusal(*command)
        assert "blk.1.ffn_down_exps.weight" in line
        assert "156" in line


@pytest.mark.slow
def test_two_v100s_take_the_layers_and_the_cpu_the_experts(use_gpu, tmp_path, r1):
    report = plan(r1, "--ram", "256GiB", "--vram", "16GiB,16GiB", "--cpu-moe")
    cpu, first, second = report["devices"]
    assert (report["fits"], cpu["expert_layers"]) == (True, list(range(3, 61)))
    assert first["layers"] + second["layers"] == list(range(61))
    assert abs(len(first["layers"]) - len(second["layers"])) < 4

    emulation = emulation_of(use_gpu("cuda", 70, emulated=True, devices=2))
    path, tokens = CASES["qwen3moe"].write(tmp_path / "m.gguf"), some_tokens(12)
    model = quantkit.load(path, tensor_split=[1, 2], cpu_moe=True)
    want = quantkit.load(path, backend="reference").logits(tokens)
    np.testing.assert_allclose(model.logits(tokens), want, rtol=0, atol=F16_CACHE_ERROR)
    report = plan(path, "-ts", "1,2", "--cpu-moe")
    assert [device["layers"] for device in report["devices"]] == [[], [0], [1]]
    for planned, card in zip(report["devices"][1:], emulation.devices, strict=True):
        assert planned["weight_bytes"] + planned["kv_cache_bytes"] < card.memory.used < total(planned)
    speeds = run_cli("bench", path, "-p", 0, "-n", 1, "-r", 1, "--json", "-ngl", 99, "-ot", "exps=CPU")
    assert json.loads(speeds.stdout)["decode_tokens_per_s"]
    assert "Using cuda:1" in speeds.stderr


def test_ling_at_133072_on_an_rtx_2080(ling):
    result = run_cli("plan", ling, *LONG, "--ram", "32GiB", "--vram", "8GiB")
    assert "RoPE scaling: yarn, 4.06104 x 32,768 tokens" in result.stderr
    assert "Warning" not in result.stderr
    assert "5,200 MiB, 133,120 cells of f16" in result.stdout
    report = plan(ling, *LONG, "--ram", "32GiB", "--vram", "8GiB")
    assert (report["fits"], report["devices"][1]["kv_cache_bytes"]) == (True, 5200 * MIB)
    halved = plan(ling, *LONG, "--ram", "32GiB", "--vram", "8GiB", "-ctk", "q8_0", "-ctv", "q8_0")
    assert halved["kv_cache_bytes"] == 5200 * MIB * 34 // 64
    assert halved["devices"][1]["expert_cache_bytes"] > report["devices"][1]["expert_cache_bytes"] + 2 * GIB
    assert "beyond the 32,768" in run_cli("plan", ling, "-c", 133072, "--ram", "32GiB").stderr


def test_the_yarn_flags_reach_the_gpu(use_gpu, tmp_path):
    use_gpu("cuda", 75, emulated=True)
    unscaled = {**dict.fromkeys(YARN), "rope.scaling.type": "none", "context_length": 64}
    path, tokens = CASES["bailingmoe2"].but(unscaled).write(tmp_path / "m.gguf"), some_tokens(12)
    want = quantkit.load(CASES["bailingmoe2"].write(tmp_path / "yarn.gguf"), backend="reference").logits(
        tokens
    )
    load = partial(quantkit.load, path, context=512, cpu_moe=True)
    got = load(rope_scaling="yarn", yarn_orig_ctx=64).logits(tokens)
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR)
    assert np.abs(load().logits(tokens) - want).max() > 0.5
    flags = ("-c", 512, "--rope-scaling", "yarn", "--yarn-orig-ctx", 64, "--rope-freq-base", 500)
    assert "yarn, 8 x 64 tokens. Frequency base: 500." in run(path, *flags, "--cpu-moe").stderr


def test_run_makes_the_check_first(use_gpu, ling):
    emulation = emulation_of(use_gpu("cuda", 75, emulated=True, memory=8 * GIB))
    line = refusal("run", ling, "--raw", "-p", "w1", *LONG, "-ngl", 99)
    assert all(
        words in line for words in ("cuda:0", "KV cache 5,200 MiB", "7,936 MiB is free", "quantkit plan")
    )
    with pytest.raises(DeviceMemoryError, match=r"a context \(-c\) of at most 1\d\d,\d\d\d"):
        quantkit.load(ling, context=400_000, gpu_layers="all", cpu_moe=True)
    assert not emulation.calls["cuMemAlloc_v2"]


def test_a_cache_beyond_the_machine_is_refused(ling):
    with pytest.raises(quantkit.Error, match=r"KV cache and work alone need 6\d\d\.\d GiB"):
        quantkit.load(ling, device="cpu", context=1 << 24)


def test_experts_beyond_ram_run_from_the_file(tmp_path, monkeypatch, caplog):
    path, tokens = CASES["granitemoe"].write(tmp_path / "m.gguf"), some_tokens(12)
    want = quantkit.load(path, device="cpu").logits(tokens)
    assert "read from the file" not in caplog.text
    monkeypatch.setattr("quantkit.runtime.placement.hardware.available_memory", lambda: 40 * MIB)
    np.testing.assert_array_equal(quantkit.load(path, device="cpu").logits(tokens), want)
    assert "read from the file as they are used" in caplog.text


def test_a_second_gpu_is_not_opened_without_need(use_gpu, tmp_path):
    emulation = emulation_of(use_gpu(emulated=True, devices=2))
    engine = Engine(open_gguf(CASES["qwen3moe"].write(tmp_path / "m.gguf")), Settings())
    assert engine.placer().place(engine.context).used == ["cuda:0"]
    assert emulation.calls["cuDevicePrimaryCtxRetain"] == 1
