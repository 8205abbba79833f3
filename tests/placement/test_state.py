"""Recurrent state and its snapshots, in plans and placements."""

import pytest

import quantkit
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.placement.common import MIB, layout_of, plan, total
from tests.tiny_models import CASES, HYBRIDS

MACHINE = ("--ram", "8GiB")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return CASES["qwen35"].but({"block_count": 4}).write(tmp_path_factory.mktemp("state") / "m.gguf")


@pytest.mark.parametrize("name", HYBRIDS)
def test_state_does_not_grow_with_the_context(name, tmp_path):
    path = CASES[name].write(tmp_path / "m.gguf")
    short, long = (plan(path, *MACHINE, "--vram", "8GiB", "-c", context) for context in ("256", "65536"))
    assert short["state_bytes"] == long["state_bytes"] > 0
    assert long["kv_cache_bytes"] == 256 * short["kv_cache_bytes"]


def test_the_plan_counts_every_slot(path):
    one = plan(path, *MACHINE, "--ctx-checkpoints", "1")["state_bytes"] // 2
    for options, sequences, snapshots in [
        ((), 1, 8),
        (("-np", "4"), 4, 32),
        (("-np", "4", "-ctxcp", "3"), 4, 12),
        (("-np", "4", "--cache-ram", "0"), 4, 0),
    ]:
        report = plan(path, *MACHINE, *options)
        assert (report["state_sequences"], report["state_snapshots"]) == (sequences, snapshots)
        assert report["state_bytes"] == report["devices"][0]["state_bytes"] == (sequences + snapshots) * one
    assert "for 1 sequence(s) and 8 snapshot(s)" in run_cli("plan", path, *MACHINE).stdout


@pytest.mark.parametrize(
    ("mebibytes", "settings", "snapshots"),
    [
        (50, {}, 8),
        (50, {"parallel": 4}, 20),
        (150, {}, 6),
        (400, {"parallel": 4}, 12),
        (50, {"cache_ram": 120}, 2),
        (50, {"cache_ram": 8192}, 32),
        (150, {"cache_ram": -1}, 8),
        (150, {"ctx_checkpoints": 20}, 20),
        (150, {"ctx_checkpoints": 20, "cache_ram": 500}, 3),
    ],
)
def test_the_budget(mebibytes, settings, snapshots):
    assert Settings(**settings).snapshots(mebibytes * MIB) == snapshots


@pytest.mark.parametrize("bad", [{"ctx_checkpoints": -1}, {"ctx_checkpoints": 1.5}, {"cache_ram": "1GiB"}])
def test_a_bad_budget_is_refused(path, bad):
    with pytest.raises(quantkit.Error, match="snapshots"):
        quantkit.load(path, **bad)


def test_snapshots_take_room_on_a_gpu(path):
    many = ("-ctxcp", "1024", "-np", "8")
    (_, gpu) = plan(path, *MACHINE, "--vram", "8GiB")["devices"]
    card = ("--vram", str(total(gpu) + MIB))
    assert plan(path, *MACHINE, *card)["devices"][0]["layers"] == []
    crowded = plan(path, *MACHINE, *card, *many)
    assert crowded["fits"]
    assert crowded["devices"][0]["state_bytes"] > 0
    assert not plan(path, *MACHINE, *card, *many, "-ngl", "all")["fits"]


def test_state_goes_with_its_layer_to_a_device_without_attention(path):
    shares = layout_of(path, 8, 8, gpu_layers=4, tensor_split="2,2").shares
    kept = [(bool(s.footprint.state_bytes), bool(s.footprint.kv_cache_bytes)) for s in shares.values()]
    assert kept == [(True, False), (True, True), (False, True)]


def test_each_host_counts_the_state_of_its_layers(path):
    report = plan(path, "--host", "8GiB", "--host", "8GiB")
    assert [device["state_bytes"] for device in report["devices"]] == [
        plan(path, *MACHINE)["state_bytes"] // 2
    ] * 2
