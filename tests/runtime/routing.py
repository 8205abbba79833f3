"""Tokens for comparing models with experts, where rounding alone can turn a near tie the other way."""

from unittest import mock

import numpy as np

import quantkit
from quantkit.graph.weights import Weight, Weights
from quantkit.reference.types import type_named
from quantkit.runtime.devices.reference import experts as reference_device
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings

_NUDGES = 128


def decisive_tokens(path, count, margin=0.1, seed=0, **options):
    """Seeded ids whose experts stay the same when each of the routers' logits is `margin` off."""
    rng, route, ties = np.random.default_rng(seed), reference_device.route, []
    engine = Engine(quantkit.open(path), Settings(backend="reference", **options))
    read = Weights.read

    def expanded(weights, name):
        """Decoded once, not for each token."""
        return Weight(read(weights, name).decoded().view(np.uint8), type_named("F32"))

    def watched(router, logits, bias):
        nudges = rng.choice(np.float32([-margin, margin]), (_NUDGES, router.experts))
        chosen = np.sort(route(router, logits[-1] + nudges, None if bias is None else bias[-1])[0])
        ties.append((chosen != chosen[0]).any())
        return route(router, logits, bias)

    tokens = []
    with mock.patch.object(reference_device, "route", watched), mock.patch.object(Weights, "read", expanded):
        candidates = rng.integers(engine.architecture.vocabulary, size=50 * count).tolist()
        for candidate in candidates:
            ties.clear()
            engine.next_logits([*tokens, candidate])
            if not ties:  # the model has no router
                return candidates[:count]
            tokens += [] if any(ties) else [candidate]
            if len(tokens) == count:
                return tokens
    raise AssertionError(f"Too few tokens route with a margin of {margin}")
