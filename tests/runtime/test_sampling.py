import numpy as np
import pytest

import quantkit
from quantkit.runtime.generate.sampler import Sampler, _best
from quantkit.runtime.generate.sampling import Sampling

CHANCES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32) + 7
NO_LIMITS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.8}, [0, 40, 0, 30, 15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0, 40, 10, 30, 15]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        # top-p counts the mass that top-k left, and both come before the temperature.
        ({"top_k": 3, "top_p": 0.8, "temperature": 2}, np.sqrt([0, 4, 0, 3, 0])),
        # What min-p drops still counts toward top-p's total.
        ({"min_p": 0.5, "top_p": 0.5}, [0, 4, 0, 3, 0]),
        ({"suppressed": (1, 99)}, [5, 0, 10, 30, 15]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [5, 0, 10, 0, 15]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35}, CHANCES),
        # Squared, the two likeliest have 0.88 of the mass; as they are, 0.7.
        ({"sequence": ("temperature", "top_p"), "temperature": 0.5, "top_p": 0.8}, [0, 16, 0, 9, 0]),
    ],
)
def test_frequencies(options, weights):
    sampler = Sampler(Sampling(**NO_LIMITS | options))
    got = np.bincount([sampler.choose(LOGITS, []) for _ in range(4000)], minlength=5) / 4000
    want = np.array(weights) / np.sum(weights)
    np.testing.assert_array_equal(got == 0, want == 0)
    np.testing.assert_allclose(got, want, atol=0.025)


@pytest.mark.parametrize("count", [1, 40, 3000])
@pytest.mark.parametrize("order", ["random", "rising", "tied"])
def test_top_k_of_a_large_vocabulary(count, order):
    logits = np.random.default_rng(0).standard_normal(50_001).astype(np.float32)
    logits = {"random": logits, "rising": np.sort(logits), "tied": logits.round(1)}[order]
    np.testing.assert_array_equal(_best(logits, count), np.flatnonzero(logits >= np.sort(logits)[-count]))


@pytest.mark.parametrize("logits", [[3.0, 2.0, 1.4], [-1.0, -1.5, -1.9]], ids=["positive", "negative"])
@pytest.mark.parametrize(("window", "chosen"), [(0, 0), (1, 1), (2, 1), (3, 2), (-1, 2)])
def test_repeat_penalty_lowers_recent_tokens_once(logits, window, chosen):
    sampler = Sampler(Sampling(temperature=0, repeat_penalty=2.2, repeat_last_n=window))
    given = np.array(logits, np.float32)
    assert sampler.choose(given, [1, 0, 0]) == chosen
    np.testing.assert_array_equal(given, np.float32(logits))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": "0.1"},
        {"repeat_penalty": 0},
        {"seed": -3},
    ],
)
def test_bad_values_are_refused(options):
    with pytest.raises(quantkit.Error, match="Give a"):
        Sampling(**options)


def test_a_step_that_the_user_asks_for_is_never_left_out():
    for stored in (Sampling(mirostat=2, temperature=5), Sampling(sequence=("temperature",), temperature=5)):
        assert {Sampler(stored).choose(LOGITS, []) for _ in range(200)} == set(range(5))
        assert {Sampler(stored.but({"top_k": 1})).choose(LOGITS, []) for _ in range(50)} == {1}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_holds_the_surprise_at_its_target(version, tau):
    logits = (-1.1 * np.log(np.arange(1, 1001))).astype(np.float32)  # Zipf's law, with 7 bits of entropy
    sampler = Sampler(Sampling(mirostat=version, mirostat_tau=tau, temperature=1, seed=0))
    chosen = np.array([sampler.choose(logits, []) for _ in range(1500)])
    shares = np.unique(chosen, return_counts=True)[1] / len(chosen)
    assert -(shares * np.log2(shares)).sum() == pytest.approx(tau, abs=0.3)
