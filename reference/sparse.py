"""The arithmetic of stream mixing, pooling and sparse attention."""

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.operations import softmax

Floats = NDArray[np.float32]


def sinkhorn(logits: Floats, iterations: int, floor: float) -> Floats:
    """Makes each [n, n] matrix positive, with columns and rows that sum to nearly 1."""
    matrix = softmax(logits) + np.float32(floor)
    for axis in [-2, *[-1, -2] * (iterations - 1)]:
        matrix /= matrix.sum(axis=axis, keepdims=True) + np.float32(floor)
    return matrix


def pool(state: Floats, x: Floats, scores: Floats, starts_block: bool) -> Floats:
    """state [halves, 3, width] holds the largest score, the sum of weights and the weighted sum.

    x and scores are [halves, width]. The last half is this block's, and one before it the next block's.
    """
    if starts_block:
        state[1:], state[0] = state[:-1], 0
    largest, total, sums = state.swapaxes(0, 1)
    before = np.where(total > 0, largest, scores)
    largest[:] = np.maximum(before, scores)
    fade, weight = np.exp(before - largest), np.exp(scores - largest)
    total[:], sums[:] = total * fade + weight, sums * fade + weight * x
    mean: Floats = sums[-1] / total[-1]
    return mean


def best_blocks(q: Floats, weights: Floats, keys: Floats, count: int) -> NDArray[np.intp]:
    """q [heads, size]; weights [heads]; keys [blocks, size]."""
    scores = np.maximum(keys @ q.T, 0) @ weights
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def attend(q: Floats, keys: Floats, values: Floats, sinks: Floats) -> Floats:
    """q [heads, size], already scaled; keys and values [cells, size]; sinks [heads]."""
    out: Floats = softmax(np.hstack([q @ keys.T, sinks[:, None]]))[:, :-1] @ values
    return out
