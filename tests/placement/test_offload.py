"""Room for streaming and for a cache of experts, on described machines."""

import pytest

from quantkit.errors import ArgumentError
from quantkit.runtime.cache.step import CPU_ROWS
from quantkit.runtime.placement import recoding
from quantkit.runtime.placement.offload import cache_bytes, with_offload
from tests.commands import run_cli
from tests.placement.common import GIB, MIB, expert_devices, placer_for


def offloaded(path, *gpus, context=4096, **settings):
    """The layout before and after, and the bytes of its caches."""
    placer = placer_for(path, *gpus, **settings)
    layout = with_offload(placer, base := placer.place(context), context, {})
    assert layout.fits == base.fits
    return base, layout, sum(cache_bytes(placer, layout, device) for device in layout.used)


@pytest.mark.parametrize("gpus", [(5,), (3, 3)], ids=str)
def test_spare_memory_serves_every_layer(ling, gpus):
    base, layout, _ = offloaded(ling, *gpus)
    assert set(expert_devices(base).values()) > set(expert_devices(layout).values()) == {"cpu"}
    assert (len(layout.cached), layout.homes) == (19, base.homes)
    assert set(layout.streamed.values()) == set(layout.homes)
    assert layout.capacity.rows >= 2048
    assert all(-layout.shares[gpu].excess < 64 * MIB for gpu in set(layout.homes))


@pytest.mark.parametrize(("card", "ram"), [(9, 64), (5, 8)], ids=["most-fit", "little-ram"])
def test_whole_layers_stay_where_a_cache_would_not_do(ling, card, ram):
    _, layout, _ = offloaded(ling, card, ram=ram)
    assert "cuda:0" in expert_devices(layout).values()
    assert 0 < max(layout.cached.values()) <= 128


@pytest.mark.parametrize(
    "options", [{"cpu_moe": True}, {"override_tensor": "exps=CPU"}, {"gpu_layers": 5}], ids=str
)
def test_what_the_user_placed_stays_and_spare_memory_is_left(ling, options):
    base, layout, cached = offloaded(ling, 8, **options)
    assert (layout.homes, layout.elsewhere, cached) == (base.homes, base.elsewhere, 0)
    assert layout.streamed
    assert layout.shares["cuda:0"].excess - base.shares["cuda:0"].excess <= 2 * GIB


def test_each_can_be_turned_off_and_the_cache_sized(ling, caplog):
    base, layout, _ = offloaded(ling, 5, op_offload=False, moe_cache_mib=0)
    assert layout is base
    _, layout, cached = offloaded(ling, 5, op_offload=False, cpu_moe=True, moe_cache_mib=1000)
    assert (layout.streamed, layout.capacity.rows) == ({}, CPU_ROWS)
    assert 990 * MIB < cached <= 1000 * MIB
    assert not caplog.text
    offloaded(ling, 16, moe_cache_mib=1000)
    assert "The cache of experts has 0 MiB, not 1,000 MiB" in caplog.text


def test_a_full_card_streams_in_shorter_steps_or_not_at_all(ling):
    needed = offloaded(ling, 8, cpu_moe=True)[0].shares["cuda:0"].footprint.total / GIB
    tight, full = (offloaded(ling, needed + spare, cpu_moe=True)[1] for spare in (0.2, 0.01))
    assert (bool(tight.streamed), bool(full.streamed), "cpu" in full.homes) == (True, False, False)
    assert tight.capacity.rows < 4096


def test_fit_target_is_left_free(ling):
    _, layout, _ = offloaded(ling, 5, 5, fit_target="2048,0")
    assert [layout.shares[gpu].memory.capacity for gpu in ("cuda:0", "cuda:1")] == [3 * GIB, 5 * GIB]
    for options in ({"fit_target": "1GiB"}, {"fit_target": -1}, {"moe_cache_mib": -1}, {"op_offload": "no"}):
        with pytest.raises(ArgumentError, match=r"Give|0 or more"):
            offloaded(ling, 5, **options)


def test_recoding_for_decoding_comes_before_streaming(r1, monkeypatch):
    placer = placer_for(r1, 24, ram=256, moe_cache_mib=0)
    base = placer.place(512)
    monkeypatch.setattr(type(placer.settings), "is_described", False)
    monkeypatch.setattr(recoding, "wants_recoding", lambda is_described: True)
    layout = with_offload(placer, base, 512, {})
    before, after = (
        recoding.recoded_matrices(each, placer.weights, placer.settings) for each in (base, layout)
    )
    assert sum(after.values()) > 0.95 * sum(before.values())
    from_file = after.keys() & {name for node in layout.offloaded for name in node.matrices}
    assert 0 < sum(placer.weights.form(name).nbytes for name in from_file) <= -layout.shares["cpu"].excess / 2


def test_plan_says_so(ling):
    shown = run_cli("plan", ling, "-c", 4096, "--ram", "32GiB", "--vram", "5GiB").stdout
    assert "of the CPU's 4,864 experts" in shown
    assert all(line in shown for line in ("\nExpert cache:  ", "each step of up to 4,096 tokens streams"))
