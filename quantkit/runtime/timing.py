"""Times a model as llama-bench does: random tokens, an empty cache, a warm-up and no sampling."""

import time
from collections.abc import Callable

import numpy as np

from quantkit.runtime.engine import Engine


def prompt_speeds(engine: Engine, count: int, repetitions: int) -> list[float]:
    return _speeds(engine, count, repetitions, engine.next_logits, warm_up=count)


def decode_speeds(engine: Engine, count: int, repetitions: int) -> list[float]:
    def decode(tokens: list[int]) -> None:
        so_far = []
        for token in tokens:
            so_far.append(token)
            engine.next_logits(so_far, growing=True)

    return _speeds(engine, count, repetitions, decode, warm_up=1)


def _speeds(
    engine: Engine, count: int, repetitions: int, compute: Callable[[list[int]], object], warm_up: int
) -> list[float]:
    """Tokens per second, for each repetition."""
    random, speeds = np.random.default_rng(0), []
    for length in [warm_up] + [count] * repetitions:
        tokens = random.integers(engine.architecture.vocabulary, size=length).tolist()
        engine.clear()
        start = time.perf_counter()
        compute(tokens)
        speeds.append(length / (time.perf_counter() - start))
    return speeds[1:]
