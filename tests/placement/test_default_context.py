"""Without -c, the context is the trained one as far as memory allows."""

import logging

import numpy as np
import pytest

import quantkit
from quantkit.runtime.placement import hardware
from tests.placement.common import GIB, MIB, plan, total
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES, write_llama


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long") / "m.gguf", context_length=1 << 20)


def test_ample_memory_gives_the_trained_context(ling):
    assert plan(ling, "--ram", "64GiB")["context"] == 32768
    assert plan(ling, "--ram", "64GiB", "--vram", "24GiB")["context"] == 32768


def test_a_quarter_of_the_spare_ram_is_left(long):
    least, grown = (plan(long, "--ram", "512MiB", *more) for more in (["-c", 4096], []))
    before, after = (512 * MIB - total(report["devices"][0]) for report in (least, grown))
    assert 0.1 < after / before < 0.26
    assert plan(long, "--ram", "20MiB")["context"] == 4096


@pytest.mark.parametrize("vram", ["1.5GiB", "8GiB", "11GiB", "6GiB,6GiB"])
def test_no_weights_leave_a_gpu(ling, vram):
    least, grown = (plan(ling, "--ram", "64GiB", "--vram", vram, *more) for more in (["-c", 4096], []))
    assert grown["fits"]
    assert grown["devices"][0]["weight_bytes"] <= least["devices"][0]["weight_bytes"]
    assert grown["context"] > 4096 or vram == "1.5GiB"


def test_hosts_take_the_least_of_their_contexts(long):
    small, large = (
        plan(long, "--host", "8GiB", "--host", ram, "--rank-split", "1,1") for ram in ("300MiB", "8GiB")
    )
    assert small["fits"]
    assert 4096 < small["context"] < large["context"] == 1 << 20


def test_load_says_what_it_chose_and_touches_none_of_it(long, monkeypatch, caplog):
    import psutil

    caplog.set_level(logging.INFO, "quantkit")
    quantkit.load(long, "cpu", context=512).logits([1, 2, 3])
    monkeypatch.setattr(hardware, "available_memory", lambda: GIB // 2)
    before = psutil.Process().memory_info().rss
    (model := quantkit.load(long, "cpu")).logits([1, 2, 3])
    assert psutil.Process().memory_info().rss - before < 64 * MIB
    assert 200_000 < model.context < 1 << 20
    assert f"The context is {model.context:,} of the model's 1,048,576 tokens" in caplog.text


def test_it_stops_where_the_model_would_be_wrong(tmp_path):
    keys = {"context_length": 32768, "attention.sliding_window": 8192}
    assert plan(CASES["llama"].but(keys).write(tmp_path / "a.gguf"), "--ram", "8GiB")["context"] == 8192
    keys = {"context_length": 32768, "rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    keys["rope.scaling.original_context_length"] = 16384
    path = CASES["llama"].but(keys).write(tmp_path / "b.gguf")
    assert plan(path, "--ram", "8GiB", "--rope-scaling", "none")["context"] == 16384


def test_longrope_follows_the_context_that_was_chosen(tmp_path):
    keys = {"context_length": 8192, "rope.scaling.original_context_length": 4096}
    path = DECODERS["phi3"].but(keys).write(tmp_path / "m.gguf")
    chosen, long, short = (
        quantkit.load(path, backend="reference", context=c).logits(range(9)) for c in (None, 8192, 4096)
    )
    np.testing.assert_array_equal(chosen, long)
    assert not np.allclose(chosen, short, atol=0.01)
