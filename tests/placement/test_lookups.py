"""Tables that the host reads rows from, and caches that layers share."""

from quantkit.format import open_gguf
from tests.placement.common import plan, refusal
from tests.tiny_decoders import DECODERS
from tests.tiny_mixtures import MIXTURES

MACHINE = "--ram", "8GiB", "--vram", "2GiB"


def test_a_table_stays_in_the_file_and_takes_no_room(tmp_path):
    path = DECODERS["gemma4"].write(tmp_path / "m.gguf")
    tensors, report = open_gguf(path).tensors, plan(path, *MACHINE, "-ot", "per_layer_token_embd=CPU")
    assert report["lookup_bytes"] >= tensors["per_layer_token_embd.weight"].nbytes
    assert report["devices"][0]["weight_bytes"] == 0
    assert "no place of their own" in refusal("plan", path, *MACHINE, "-ot", "per_layer_token_embd=CUDA0")


def test_a_shared_cache_is_counted_once_on_the_device_that_writes_it(tmp_path):
    path = DECODERS["gemma4"].write(tmp_path / "m.gguf")
    whole, split = (plan(path, *MACHINE, "-ngl", layers) for layers in (0, 3))
    assert [device["kv_cache_bytes"] for device in split["devices"]] == [whole["kv_cache_bytes"], 0]


def test_windows_beside_state_are_planned_with_their_snapshots(tmp_path):
    path = MIXTURES["deepseek4"].but({"context_length": 32768}).write(tmp_path / "m.gguf")
    windowed, whole = (plan(path, "--ram", "8GiB", *more) for more in ([], ["--swa-full"]))
    assert (windowed["window_snapshots"], whole["window_cells"]) == (windowed["state_snapshots"], 0)
    assert 2 * windowed["kv_cache_bytes"] < whole["kv_cache_bytes"]
    assert windowed["state_bytes"] > whole["state_bytes"]
