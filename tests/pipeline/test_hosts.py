"""Dealing layers to hosts, and `quantkit plan --host`."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantkit.runtime.distributed.hosts import Host, _balanced
from quantkit.runtime.placement.hardware import Memory
from tests.commands import run_cli
from tests.large_models import write_deepseek_r1
from tests.placement.common import plan, refusal, total
from tests.tiny_decoders import DECODERS
from tests.tiny_models import write_llama


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_deepseek_r1(tmp_path_factory.mktemp("r1"))


@given(
    st.lists(st.integers(1, 1000), min_size=4, max_size=8),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
)
def test_no_other_cuts_leave_the_fullest_host_emptier(sizes, shares):
    def fullest(cuts):
        return max(sum(sizes[a:b]) / share for (a, b), share in zip(pairwise(cuts), shares, strict=True))

    runs = _balanced(sizes, shares)
    assert all(runs)
    assert [layer for run in runs for layer in run] == list(range(len(sizes)))
    best = min(
        fullest([0, *cuts, len(sizes)]) for cuts in combinations(range(1, len(sizes)), len(shares) - 1)
    )
    assert fullest([0, *(run.stop for run in runs)]) == pytest.approx(best, rel=1e-5)


def test_layers_that_share_a_cache_stay_on_one_host(tmp_path):
    keys = {
        "block_count": 6,
        "feed_forward_length": 256,
        "attention.sliding_window_pattern": [True, False] * 3,
    }
    path = DECODERS["gemma4"].but(keys).write(tmp_path / "m.gguf")
    report = plan(path, "--host", "8GiB", "--host", "8GiB", "--rank-split", "5,1")
    assert [device["layers"] for device in report["devices"]] == [[0, 1], [2, 3, 4, 5]]
    assert "has 3 runs of layers" in refusal("plan", path, *["--host", "8GiB"] * 4)


def test_two_machines_hold_what_neither_does(deepseek):
    options = "-c", 32768, "--no-op-offload", "--moe-cache-mib", 0  # so that each weight counts once
    alone = plan(deepseek, "--ram", "160GiB", "--vram", "24GiB", *options)
    both = plan(deepseek, "--host", "160GiB,24GiB", "--host", "64GiB", *options)
    assert (alone["fits"], both["fits"]) == (False, True)
    devices = both["devices"]
    assert [(each["host"], each["name"]) for each in devices] == [(0, "cpu"), (0, "cuda:0"), (1, "cpu")]
    assert [layer for each in devices for layer in each["layers"]] == list(range(61))
    assert ["the head" in each["holds"] for each in devices] == [False, False, True]
    assert both["kv_cache_bytes"] == alone["kv_cache_bytes"]
    weights = [sum(each["weight_bytes"] for each in report["devices"]) for report in (both, alone)]
    assert weights[0] == pytest.approx(weights[1], rel=0.001)
    assert total(devices[2]) / sum(map(total, devices)) == pytest.approx(64 / (160 + 24 + 64), abs=0.02)


def test_layers_follow_the_gpus_if_those_hold_them_all(tmp_path):
    report = plan(
        write_llama(tmp_path / "m.gguf", layers=8), "--host", "8GiB,24GiB", "--host", "256GiB,24GiB"
    )
    assert [each["layers"] for each in report["devices"]] == [[], [0, 1, 2, 3], [], [4, 5, 6, 7]]


def test_the_text_names_the_host_that_is_short(deepseek):
    text = run_cli("plan", deepseek, "--host", "200GiB", "--host", "64GiB", "--rank-split", "1,1").stdout
    assert "no: host 1 cpu lacks" in text


def test_refusals(tmp_path):
    path, host = write_llama(tmp_path / "m.gguf", layers=2), ("--host", "8GiB")
    assert "2 layers, too few for 3 ranks" in refusal("plan", path, *host * 3)
    assert "3 shares, for 2 ranks" in refusal("plan", path, *host * 2, "--rank-split", "1,1,1")
    assert "above 0" in refusal("plan", path, *host * 2, "--rank-split", "1,0", status=2)
    assert "Give --host" in refusal("plan", path, "--rank-split", "1,1")
    assert "Leave --ram" in refusal("plan", path, *host, "--ram", "8GiB", status=2)


@pytest.mark.parametrize(
    ("gpus", "parts"),
    [
        (0, [[], [], []]),
        (2, [[(0, 30)], [(1, 60)], [(0, 30)]]),
        (4, [[(0, 60), (3, 60)], [(1, 60)], [(2, 60)]]),
    ],
)
def test_ranks_on_one_machine_share_its_memory(gpus, parts):
    machine = Host(Memory("cpu", 90), [Memory(f"cuda:{ordinal}", 60) for ordinal in range(gpus)])
    for index, own in enumerate(parts):
        part = machine.part(index, 3)
        assert (part.ram.capacity, part.gpus) == (30, [Memory(f"cuda:{n}", size) for n, size in own])
