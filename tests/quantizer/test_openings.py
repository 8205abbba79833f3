"""Calibration looks after first tokens, which models turn into sinks for attention."""

import numpy as np
import pytest

from quantkit.format import open_gguf
from quantkit.quantizer.algebra import ALONE
from quantkit.quantizer.calibrated.inputs import gather, inputs_of
from quantkit.quantizer.calibrated.layers import Layer, Trial
from quantkit.quantizer.calibrated.openings import openings_of
from quantkit.runtime.options.settings import Settings
from tests.tiny_models import CASES, SPECIAL_TOKENS, write_llama

CHUNKS = np.random.default_rng(0).integers(10, 200, (8, 64)).astype(np.int32)


def test_openings_are_a_chats_first_token_and_the_commonest_ones(tmp_path):
    chunks = CHUNKS.copy()
    chunks[:, 1:9], chunks[:, 9:13] = 300, 301
    with open_gguf(write_llama(tmp_path / "chat.gguf")) as file:
        start = file.metadata["tokenizer.ggml.tokens"].index(SPECIAL_TOKENS[1])
        assert openings_of(file, chunks)[0, :4].tolist() == [start, start, 300, 301]
        assert openings_of(file, chunks[:2]).shape == (0, 64)
    with open_gguf(write_llama(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None})) as file:
        assert openings_of(file, chunks)[0, :2].tolist() == [300, 301]
    with open_gguf(
        write_llama(tmp_path / "bos.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    ) as file:
        assert openings_of(file, chunks).shape == (0, 64)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_opening_runs_as_a_sequence_of_its_own(backend, tmp_path):
    def first_layer(chunks, openings):
        trial = Trial(file, Settings(backend=backend, context=192), chunks, openings)
        hidden = Layer(trial, -1, ALONE).embed(chunks)
        Layer(trial, 0, ALONE).advance(hidden)
        return hidden

    with open_gguf(CASES["granitemoe"].write(tmp_path / "m.gguf", types="F16")) as file:
        chunks = CHUNKS[:2, :8]
        openings, text = first_layer(chunks, 1)
        alone, plain = first_layer(chunks[:1].T, 0)[:, 0], first_layer(chunks, 0)
    assert np.abs(openings - alone).max() < 0.01 * np.abs(openings - plain[0]).max()
    assert np.array_equal(text, plain[1])


@pytest.mark.parametrize("case", ["granitemoe", "qwen2"])
def test_a_missed_sink_does_not_rule_the_correction(case, tmp_path):
    with open_gguf(CASES[case].write(tmp_path / "m.gguf", types="F16")) as file:
        trial = Trial(file, Settings(backend="reference", context=64), CHUNKS)
        hidden, layer = Layer(trial, -1, ALONE).embed(CHUNKS), Layer(trial, 0, ALONE)
        goal = hidden.copy()
        layer.advance(goal)
        goal += 0.1 * goal.std() * np.random.default_rng(1).standard_normal(goal.shape, np.float32)

        def correction():
            down = inputs_of(layer, layer.matrices, ALONE)[-1]
            gather(layer, hidden, [down], goal)
            return np.linalg.norm([down.sums(member).pull() for member in range(down.members)])

        usual = correction()
        goal[0, 0] *= 1000
        assert correction() < 1.5 * usual
