"""The backward pass, against finite differences in float64. QUANTKIT_TEST_ALL=1 takes every architecture."""

import os
import shutil
from collections import defaultdict

import numpy as np
import pytest

import quantkit
from quantkit.errors import StorageError
from quantkit.graph.weights import Weight, Weights
from quantkit.quantizer.algebra import ALONE, started_workers
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.gradients import lacking_rules, sample_gradients
from quantkit.quantizer.gradients.matrices import Matrices
from quantkit.quantizer.gradients.network import Network
from quantkit.quantizer.gradients.passes import Observer, Pass
from quantkit.quantizer.gradients.rules import Tape
from quantkit.quantizer.gradients.scratch import mapped_zeros
from quantkit.reference.operations import softmax
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import OneSequence
from quantkit.runtime.options.settings import Settings
from tests.kernels.harness import nmse
from tests.models.test_hadamard import write_pair
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES

MODELS = CASES | DECODERS
SAMPLE = ["gemma2", "gemma4", "gpt-oss", "deepseek2", "qwen35", "granitehybrid"]
TOKENS = np.random.default_rng(0).integers(3, 512, (2, 70), np.int32)  # more than a strip, and two spans


def trial_of(path):
    return Trial(quantkit.open(path), Settings(threads=1), TOKENS)


class InDoubles(Matrices):
    def rows(self, name, numbers):
        return super().rows(name, numbers).astype(np.float64)

    def forward(self, name, x, *rest):
        return super().forward(name, x.astype(np.float64), *rest)


def check_by_differences(path):
    trial, random = trial_of(path), np.random.default_rng(1)
    assert not lacking_rules(trial)
    weights, found = Weights(trial.file), defaultdict(lambda: defaultdict(float))

    def see(product):
        inputs = product.gradient, product.x
        left, right = inputs if product.x is not None else (np.eye(512)[TOKENS[0]], product.gradient)
        found[product.weight][product.member] += left.T @ right

    def see_vector(name, gradient):
        found[name][0] += gradient

    step = OneSequence(2).step(TOKENS[0].tolist(), 0, slice(None))
    run = Pass(InDoubles(weights, ALONE, 1), Observer(see, see_vector), 0, step)
    recordings = [trial.recording(layer) for layer in range(-1, trial.layer_count + 1)]
    tapes = []
    for recording in recordings:
        tapes.append(Tape(run, recording, tapes[-1].output if tapes else None))
    want = quantkit.load(path, backend="reference").logits(TOKENS[0].tolist())
    assert np.median(np.square(tapes[-1].output - want).mean(axis=1)) < 1e-4  # a near tie may route otherwise

    # A layer's loss is its output times the gradient that reaches it.
    gradient = random.standard_normal(want.shape)
    for recording, tape, before in reversed(list(zip(recordings, tapes, [None, *tapes], strict=False))):
        hidden, reaching = before and before.output, gradient
        found.clear()
        gradient = tape.back(reaching)
        if before:
            move = 1e-7 * random.standard_normal(hidden.shape)
            change = np.vdot(Tape(run, recording, hidden + move).output - tape.output, reaching)
            assert change == pytest.approx(np.vdot(gradient, move), abs=1e-11 * np.linalg.norm(gradient))
        used = {name for node in recording.nodes for name in node.weights if name in trial.file.tensors}
        assert all("exp_probs_b" in name for name in used - found.keys())  # which only chooses experts
        for name in sorted(used & found.keys()):
            old, members = weights.read(name), found[name]
            values = old.decoded()
            moved = values * (1 + 2.0**-21 * random.integers(-1, 2, values.shape[1])).astype(np.float32)
            weights.replace(name, Weight(moved.view(np.uint8), type_named("F32")))
            change = np.vdot(Tape(run, recording, hidden).output - tape.output, reaching)
            weights.replace(name, old)
            moves = (moved - values).reshape(-1, next(iter(members.values())).size)
            terms = np.concatenate([own.ravel() * moves[member] for member, own in members.items()])
            assert change == pytest.approx(terms.sum(), abs=1e-3 * np.linalg.norm(terms) + 1e-11), name


@pytest.mark.parametrize("name", MODELS if os.environ.get("QUANTKIT_TEST_ALL") else SAMPLE)
def test_every_gradient_matches_finite_differences(tmp_path, name):
    check_by_differences(MODELS[name].write(tmp_path / "model.gguf"))


def test_a_rotated_model_has_the_gradients_of_the_plain_one(tmp_path):
    paths = write_pair(tmp_path, CASES["qwen35moe"].but({"expert_used_count": 4}), block=128)
    want, got = (gradients_of(trial_of(path), tmp_path) for path in paths)
    assert nmse(got, want) < 1e-8


def gradients_of(trial, folder, in_q8_0=(), threads=1, tape_bytes=0):
    found = {}

    def see(product):
        if product.x is not None:
            found[product.weight, product.member, product.chunk] = product.gradient.copy()

    with started_workers(threads) as workers:
        network = Network(trial, Matrices(Weights(trial.file), workers, threads, in_q8_0), folder, tape_bytes)
        network.differentiate(TOKENS, lambda chunk, rows, logits: softmax(logits), Observer(see))
    return np.concatenate([found[key].ravel() for key in sorted(found)])


def test_int8_gradients_are_near_the_exact_ones_whatever_the_threads_and_tapes(tmp_path):
    trial = trial_of(
        CASES["llama-experts"].but({"expert_used_count": 4}).write(tmp_path / "m.gguf", vocab=515)
    )
    got = gradients_of(trial, tmp_path, trial.matrices)
    assert 0 < nmse(got, gradients_of(trial, tmp_path)) < 1e-2
    np.testing.assert_array_equal(gradients_of(trial, tmp_path, trial.matrices, 2, 1 << 30), got)


def test_a_full_disk_is_found_also_for_a_new_folder(tmp_path, monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=100))
    with pytest.raises(StorageError, match="No space left"):
        mapped_zeros(tmp_path / "new", [1000], np.uint8)


def test_sampled_gradients_predict_the_divergence_that_an_error_causes(tmp_path):
    trial, name = trial_of(CASES["llama"].write(tmp_path / "model.gguf")), "blk.1.ffn_up.weight"
    values = Weights(trial.file).read(name).decoded()
    error = 0.2 * values.std() * np.random.default_rng(2).standard_normal(values.shape, np.float32)
    other, predicted = CASES["llama"].write(tmp_path / "other.gguf", tensors={name: values + error}), []

    def see(product):
        if product.weight == name:
            predicted.extend(np.square((product.gradient * (product.x @ error.T)).sum(axis=1)) / 2)

    sample_gradients(trial, np.tile(TOKENS[:1], (12, 1)), ALONE, see, tmp_path)
    p, q = (
        softmax(quantkit.load(path, backend="reference").logits(TOKENS[0].tolist()))
        for path in (trial.file.path, other)
    )
    assert np.mean(predicted) == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=0.2)
