"""IQ1 to IQ3 matrices in their roomier types: the same bits, in memory that is spare."""

import numpy as np
import pytest

import quantkit
from quantkit.graph.weights import Weights
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler.memory import float_rows
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.recoding import recoded_matrices
from tests.commands import run_cli
from tests.placement.common import plan, refusal, total
from tests.sampling import only
from tests.tiny_models import CASES


@pytest.mark.parametrize("name", only(["IQ2_S"], RECODED_TYPES))
def test_recoded_matrices_hold_the_same_weights(name, monkeypatch):
    """A stack of two, with ragged tiles, that is recoded in several pieces."""
    monkeypatch.setattr("quantkit.kernels.cpu.matrix._REPACK_BYTES", 1000)
    ggml_type, rng = type_named(name), np.random.default_rng(0)
    data = random_blocks(ggml_type, 2 * 70, 1024, rng, deviation=3)
    stack = Matrix.of(data, ggml_type, 2).repacked(threads=2, recode=True)
    assert stack.data.size > 1.1 * 2 * 96 * data.shape[1]
    second = Matrix(stack.data[1:], stack.ggml_type, 70, 1024, tiled=True)
    rows = float_rows(70, 1024)
    run_once(second.gather(rows, np.arange(70)), 70, 1)
    np.testing.assert_array_equal(rows[:, :1024], decode(data[70:], ggml_type))


@pytest.mark.parametrize("name", only(["IQ2_S"], ["IQ1_M", "IQ2_S", "IQ3_S"]))
def test_products_keep_their_bits(name):
    ggml_type, rng = type_named(name), np.random.default_rng(1)
    mapped = Matrix.of(random_blocks(ggml_type, 70, 1280, rng, deviation=3), ggml_type)
    recoded, x = mapped.repacked(threads=1, recode=True), rng.standard_normal((39, 1280), dtype=np.float32)
    want = multiply(x, mapped)
    for tokens in (1, 3, 39):
        np.testing.assert_array_equal(multiply(x[:tokens], recoded), want[:tokens])


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """With its embedding as the head."""
    wide = CASES["granitemoe"].but({"embedding_length": 256, "feed_forward_length": 256})
    types = dict.fromkeys(["*_exps*", "*attn_q.weight", "token_embd.weight"], "IQ2_S")
    path = tmp_path_factory.mktemp("recoding") / "m.gguf"
    return wide.write(path, types=types, tensors={"output.weight": None})


def test_a_model_gives_the_same_logits_in_the_memory_that_was_planned(mixture, monkeypatch):
    logits, taken, planned = [], [], []
    repacked = Matrix.repacked

    def counted(*arguments, **options):
        matrix = repacked(*arguments, **options)
        taken[-1] += matrix.data.size
        return matrix

    monkeypatch.setattr(Matrix, "repacked", counted)
    for setting in "01":
        monkeypatch.setenv("QUANTKIT_RECODE", setting)
        taken.append(0)
        logits.append(Engine(quantkit.open(mixture), Settings(device="cpu")).all_logits([3, 1, 4, 1, 5]))
        planned.append(plan(mixture, "--device", "cpu", "--ram-bandwidth", "1GB"))
    np.testing.assert_array_equal(*logits)
    plain, recoded = (report["devices"][0]["recoded_bytes"] for report in planned)
    assert taken[1] - taken[0] == recoded > plain == 0
    assert planned[1]["estimated_decode_tokens_per_s"] < planned[0]["estimated_decode_tokens_per_s"]


def test_only_spare_memory_is_used_and_experts_get_it_last(mixture):
    def chosen(ram):
        engine = Engine(quantkit.open(mixture), settings := Settings(ram=ram, context=64))
        return recoded_matrices(engine.placer().place(64), Weights(engine.file), settings)

    needed, every = total(plan(mixture, "-c", 64, "--ram", "1GiB")["devices"][0]), chosen(1 << 30)
    shared = {name: growth for name, growth in every.items() if "_exps" not in name}
    assert "token_embd.weight" in shared.keys() < every.keys()
    assert chosen(needed) == chosen(needed // 2) == {}
    assert chosen(needed + 2 * sum(shared.values())) == shared
    assert shared.keys() < chosen(needed + 2 * sum(every.values()) - 2).keys() < every.keys()
    assert "Spare RAM:" in run_cli("plan", mixture, "--ram", "1GiB").stdout


def test_a_setting_that_means_nothing_is_refused(mixture, monkeypatch):
    monkeypatch.setenv("QUANTKIT_RECODE", "some")
    assert "Set it to 0 or 1" in refusal("plan", mixture)
