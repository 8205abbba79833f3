"""The parts of compensation, each against what it is meant to achieve."""

import numpy as np
import pytest

from quantkit.errors import StorageError
from quantkit.format import open_gguf
from quantkit.quantizer.algebra import ALONE
from quantkit.quantizer.calibrated.hessian import output_error, thinned
from quantkit.quantizer.calibrated.inputs import inputs_of
from quantkit.quantizer.calibrated.layers import Layer, Trial
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.calibrated.scores import ScoreGradients
from quantkit.quantizer.rounding import Rounder, nesting_of
from quantkit.quantizer.row_feedback import encode_rows_in_turn
from quantkit.reference.decode import decode
from quantkit.reference.types import type_named
from quantkit.runtime.options.settings import Settings
from tests.tiny_models import CASES

CHUNKS = np.random.default_rng(0).integers(10, 200, (2, 8)).astype(np.int32)
Q4_0 = type_named("Q4_0")


def trial_of(case, tmp_path):
    file = open_gguf(CASES[case].write(tmp_path / "m.gguf", types="F16"))
    return Trial(file, Settings(backend="reference", context=64), CHUNKS)


def test_thinning_keeps_the_heavy_samples_and_the_total():
    factors = np.random.default_rng(1).lognormal(0, 0.7, 5000).astype(np.float32)
    kept, heaviest = thinned(factors, 1000), np.argsort(factors)[-50:]
    assert 500 < np.count_nonzero(kept) <= 1000
    np.testing.assert_array_equal(kept[heaviest], factors[heaviest])
    assert np.square(kept).sum() == pytest.approx(np.square(factors).sum(), rel=0.002)
    assert thinned(factors, 5000) is factors


def test_rows_make_up_for_each_other_where_the_gradients_point():
    rng = np.random.default_rng(2)
    values = rng.standard_normal((100, 64), np.float32) * rng.lognormal(0, 0.3, (100, 1)).astype(np.float32)
    values[7] = 0
    seen, unseen = (rng.standard_normal((2, 500, 4)) @ rng.standard_normal((4, 100))).astype(np.float32)
    rounder = Rounder(np.eye(64, dtype=np.float32), nesting_of(Q4_0))
    plain, fed = rounder.encode(values, Q4_0), encode_rows_in_turn(rounder, values, Q4_0, seen)
    before, after = (
        output_error((decode(data, Q4_0) - values).T, unseen.T @ unseen) for data in (plain, fed)
    )
    assert after < 0.2 * before
    assert np.abs(decode(fed, Q4_0)[7]).max() < 1e-5
    np.testing.assert_array_equal(encode_rows_in_turn(rounder, values, Q4_0, 0 * seen), plain)


def test_gradients_are_kept_for_queries_and_keys_and_sampled_again_if_damaged(tmp_path):
    trial, records = trial_of("qwen3", tmp_path), Records(tmp_path / "kept", "0" * 24)
    (gradients := ScoreGradients(trial, trial.matrices, records)).sample(ALONE)
    found = {name: own for name in trial.matrices if (own := gradients.of(name)) is not None}
    assert found.keys() == {f"blk.{layer}.attn_{role}.weight" for layer in range(2) for role in "qk"}
    next(records.folder.iterdir()).write_bytes(b"")
    with pytest.raises(StorageError, match="changed during the run"):
        list(map(gradients.of, found))
    gradients.sample(ALONE)
    for name, own in found.items():
        assert own.shape == (16, trial.file.tensors[name].shape[0])
        np.testing.assert_array_equal(gradients.of(name), own)


def test_what_is_remembered_is_not_computed_again(tmp_path):
    trial = trial_of("qwen2", tmp_path)
    layer, hidden = Layer(trial, 0, ALONE), Layer(trial, -1, ALONE).embed(trial.chunks)
    layer.advance(want := hidden.copy())
    layer.remember(inputs_of(layer, layer.matrices, ALONE)[1].writer, hidden)
    layer.advance(got := np.zeros_like(hidden))
    np.testing.assert_array_equal(got, want)
