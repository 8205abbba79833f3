"""Runs the models of `tiny_mixtures.py` so that rounding changes no choice of blocks or experts."""

from unittest import mock

import numpy as np

import quantkit
from quantkit.kernels.backends import Choice
from quantkit.reference import sparse
from quantkit.runtime.cache.step import NO_SLOT, OneSequence, Span, pages_for, step_of
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.reference import experts
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan


def plan_of(path, capacity, *choices):
    """With a device for each of the equal parts of the layers."""
    engine = Engine(quantkit.open(path), Settings())
    layers = np.array_split(range(engine.architecture.layer_count), len(choices))
    devices = [engine.new_device(choice, capacity) for choice in choices]
    ranges = [range(own[0], own[-1] + 1) for own in layers]
    return Plan(engine.architecture, engine.ops, list(zip(devices, ranges, strict=True)))


def exact_logits(path, tokens):
    """Of the reference with a float32 cache, in which rounding turns no choice the other way."""
    pages = pages_for(len(tokens))
    plan = plan_of(path, Capacity(pages, key_type="f32", value_type="f32"), Choice("reference"))
    return plan.run(OneSequence(pages).step(tokens, 0, slice(None)))


def decisive_tokens(path, count, margin=0.03):
    """Seeded ids whose blocks and experts are chosen with room for rounding."""
    rng, gaps, tokens = np.random.default_rng(0), [], []
    best_blocks, route = sparse.best_blocks, experts.route

    def watched_blocks(q, factors, keys, top):
        if len(keys) > top:
            scores = np.sort(np.maximum(keys @ q.T, 0) @ factors)
            gaps.append((scores[-top] - scores[-top - 1]) / (scores.std() or 1))
        return best_blocks(q, factors, keys, top)

    def watched_route(router, logits, bias):
        nudges = rng.choice(np.float32([-margin, margin]), (32, router.experts)) * (logits != 0)
        chosen = np.sort(route(router, logits + nudges, bias)[0])
        gaps.append(0 if (chosen != chosen[0]).any() else 1)
        return route(router, logits, bias)

    plan = plan_of(path, Capacity(pages_for(count), state_slots=2), Choice("reference"))
    with (
        mock.patch.object(sparse, "best_blocks", watched_blocks),
        mock.patch.object(experts, "route", watched_route),
    ):
        for token in rng.integers(512, size=50 * count).tolist():
            gaps.clear()
            run = 1, (len(tokens) - 1) % 2 if tokens else NO_SLOT, len(tokens) % 2
            plan.run(step_of([Span([token], len(tokens), np.arange(pages_for(count)), [run], tokens)], []))
            tokens += [token] if min(gaps, default=1) > margin else []
            if len(tokens) == count:
                return tokens
    raise AssertionError(f"Too few tokens choose with a margin of {margin}")
