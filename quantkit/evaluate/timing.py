"""Times a model as llama-bench does: random tokens, a warm-up and no sampling."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from quantkit.runtime.engine import Engine


def prompt_speeds(engine: Engine, count: int, repetitions: int, depth: int = 0) -> list[float]:
    def read(before: list[int], tokens: Sequence[int]) -> None:
        engine.next_logits([*before, *tokens])

    return _speeds(engine, [count] * (1 + repetitions), depth, read)[1:]


def decode_speeds(engine: Engine, count: int, repetitions: int, depth: int = 0) -> list[float]:
    def decode(so_far: list[int], tokens: Sequence[int]) -> None:
        for token in tokens:
            so_far.append(token)
            engine.next_logits(so_far, growing=True)

    return _speeds(engine, [1] + [count] * repetitions, depth, decode)[1:]


def _speeds(
    engine: Engine, lengths: list[int], depth: int, compute: Callable[[list[int], Sequence[int]], None]
) -> list[float]:
    """Tokens per second for each length, after `depth` tokens that stay in the cache."""
    random, speeds = np.random.default_rng(0), []
    before = random.integers(engine.architecture.vocabulary, size=depth).tolist()
    for length in lengths:
        tokens = random.integers(engine.architecture.vocabulary, size=length).tolist()
        if before:
            engine.next_logits(before)  # forgets whatever came after
        else:
            engine.clear()
        start = time.perf_counter()
        compute(list(before), tokens)
        speeds.append(length / (time.perf_counter() - start))
    return speeds
