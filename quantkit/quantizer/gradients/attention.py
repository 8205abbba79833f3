"""Attention, a KV head and a strip of rows at a time. The way back computes the probabilities again."""

from collections.abc import Iterator

import numpy as np

from quantkit import graph
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.passes import Derived, Gradients, Pass, Values

_STRIP = 64
_LEAST_SCORE = -45.0  # below the best; less would lead to subnormal numbers, which are slow


def attention(run: Pass, node: graph.Attention, values: Values) -> Derived:
    assert node.k
    turns = node.rope.cos_sin(run.step.positions)[:, None]
    cos, sin = turns.real.astype(np.float32), turns.imag.astype(np.float32)

    def turned(heads: Floats, sign: int) -> Floats:
        out, (first, second) = heads.copy(), node.rope.pairs(heads.shape[-1])
        out[..., first] = heads[..., first] * cos - heads[..., second] * (sign * sin)
        out[..., second] = heads[..., first] * (sign * sin) + heads[..., second] * cos
        return out

    q = turned(run.heads(values[node.q], node.kv_heads * node.group), 1) * node.scale
    k = turned(run.heads(values[node.k], node.kv_heads), 1)
    v = run.heads(values[node.v], node.kv_heads) if node.v else k[..., : node.value_size]
    sinks = values[node.sinks][0] if node.sinks else np.full(q.shape[1], -np.inf, q.dtype)
    heads = _Heads(run, node, q, k, v, sinks)
    run.matrices.workers.map(heads.forward, range(node.kv_heads))

    def back(gradient: Floats) -> Gradients:
        gradient = gradient.reshape(heads.out.shape)
        means = np.einsum("thv,thv->th", gradient, heads.out)
        dq, dk, dv = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
        run.matrices.workers.map(
            lambda head: heads.backward(head, gradient, means, dq, dk, dv), range(node.kv_heads)
        )
        if not node.v:
            dk[..., : node.value_size] += dv
        yield node.q, turned(np.multiply(dq, node.scale, out=dq), -1).reshape(len(q), -1)
        yield node.k, turned(dk, -1).reshape(len(q), -1)
        yield node.v, dv.reshape(len(q), -1)
        yield node.sinks, -(np.exp(sinks - heads.log_sums) * means).sum(axis=0, keepdims=True)

    return heads.out.reshape(len(q), -1), back


class _Heads:
    """Its arrays are [rows, heads, size]. A strip's scores are [rows * group, positions]."""

    def __init__(
        self, run: Pass, node: graph.Attention, q: Floats, k: Floats, v: Floats, sinks: Floats
    ) -> None:
        self._node, self._q, self._k, self._v, self._sinks = node, q, k, v, sinks
        self._firsts, self._stops = run.step.visible(node.sight, node.window)
        self.out = np.empty((*q.shape[:2], node.value_size), q.dtype)
        self.log_sums = np.empty(q.shape[:2], q.dtype)

    def _strips(
        self, head: int
    ) -> Iterator[tuple[tuple[slice, slice], slice, Floats, Floats, Floats | None]]:
        """The place of the queries, the positions seen, the queries, the scores and a cap's slopes."""
        group, cap = self._node.group, self._node.soft_cap
        for first in range(0, len(self._q), _STRIP):
            place = slice(first, first + _STRIP), slice(head * group, (head + 1) * group)
            firsts, stops = self._firsts[place[0], None, None], self._stops[place[0], None, None]
            seen = slice(firsts.min(), stops.max())
            q = _flat(self._q[place])
            scores, slopes = q @ self._k[seen, head].T, None
            if cap:
                scores = np.tanh(scores / cap)
                scores, slopes = scores * cap, 1 - scores * scores
            by_row, past = scores.reshape(len(firsts), group, -1), np.arange(seen.start, seen.stop)
            early, late = firsts.max() - seen.start, stops.min() - seen.start
            np.copyto(by_row[..., :early], -np.inf, where=past[:early] < firsts)
            np.copyto(by_row[..., late:], -np.inf, where=past[late:] >= stops)
            yield place, seen, q, scores, slopes

    def forward(self, head: int) -> None:
        group = self._node.group
        for place, seen, q, scores, _ in self._strips(head):
            sinks = np.tile(self._sinks[place[1]], len(q) // group)
            best = np.maximum(scores.max(axis=1), sinks)
            sums = _powers(scores, best).sum(axis=1) + np.exp(sinks - best)
            out = scores @ self._v[seen, head] / sums[:, None]
            self.out[place] = out.reshape(-1, group, out.shape[1])
            self.log_sums[place] = (best + np.log(sums)).reshape(-1, group)

    def backward(
        self, head: int, gradient: Floats, means: Floats, dq: Floats, dk: Floats, dv: Floats
    ) -> None:
        """`means` is what the probabilities' gradients average to."""
        for place, seen, q, scores, slopes in self._strips(head):
            probabilities, own = _powers(scores, self.log_sums[place].ravel()), _flat(gradient[place])
            dv[seen, head] += probabilities.T @ own
            changes = own @ self._v[seen, head].T
            changes -= means[place].reshape(-1, 1)
            changes *= probabilities
            if slopes is not None:
                changes *= slopes
            dq[place] = (changes @ self._k[seen, head]).reshape(dq[place].shape)
            dk[seen, head] += changes.T @ q


def _flat(heads: Floats) -> Floats:
    return heads.reshape(-1, heads.shape[-1])


def _powers(scores: Floats, tops: Floats) -> Floats:
    """In place."""
    scores -= tops[:, None]
    np.exp(np.maximum(scores, _LEAST_SCORE, out=scores), out=scores)
    return scores
