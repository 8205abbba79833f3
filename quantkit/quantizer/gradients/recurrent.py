"""The nodes that carry state. The delta rule and Mamba-2 are one scan, with and without its correction."""

import numpy as np

from quantkit import graph
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.formulas import Expression
from quantkit.quantizer.gradients.passes import Derived, Gradients, Pass, Values, summed_to
from quantkit.reference import formulas

_SPAN = 32  # rows between the states that are kept
_STATE_VALUES = 1 << 16  # in a job, so that its states stay in cache


def causal_conv(run: Pass, node: graph.CausalConv, values: Values) -> Derived:
    x, kernel = values[node.x], values[node.kernel].reshape(node.width, -1).T
    padded = np.pad(x, ((node.taps - 1, 0), (0, 0)))
    windows = [slice(first, first + len(x)) for first in range(0, node.taps, node.dilation)]
    sums = np.zeros_like(x) + (values[node.bias] if node.bias else 0)
    for tap, window in zip(kernel, windows, strict=True):
        sums += tap * padded[window]
    activation = Expression(formulas.silu(formulas.COPY) if node.silu else formulas.COPY, [sums], node.width)

    def back(gradient: Floats) -> Gradients:
        gradient, dx = activation.gradients(gradient)[0], np.zeros_like(padded)
        for tap, window in zip(kernel, windows, strict=True):
            dx[window] += tap * gradient
        taps = [np.einsum("tc,tc->c", gradient, padded[window]) for window in windows]
        yield node.x, dx[node.taps - 1 :]
        yield node.kernel, np.stack(taps, axis=1).reshape(1, -1)
        yield node.bias, gradient.sum(axis=0, keepdims=True)

    return activation.value(), back


def delta_rule(run: Pass, node: graph.DeltaRule, values: Values) -> Derived:
    repeats, heads = node.heads // node.key_heads, np.arange(node.heads)
    shared = heads % node.key_heads if node.tiled else heads // repeats
    raw = [run.heads(values[each], node.key_heads) for each in (node.q, node.k)]
    lengths = [np.sqrt(np.square(each).sum(axis=-1, keepdims=True) + node.epsilon) for each in raw]
    q, k = (each / length for each, length in zip(raw, lengths, strict=True))
    v, log_decay, beta = (run.heads(values[each], node.heads) for each in (node.v, node.log_decay, node.beta))
    scale = node.key_size**-0.5
    scan = _Scan(run, q[:, shared] * scale, k[:, shared], v, log_decay, beta, corrects=True)

    def back(gradient: Floats) -> Gradients:
        dq, dk, *rest = scan.backward(gradient.reshape(v.shape))
        for source, unit, length, found in zip(
            (node.q, node.k), (q, k), lengths, (dq * scale, dk), strict=True
        ):
            found = found[:, np.argsort(shared)].reshape(len(v), node.key_heads, repeats, -1).sum(axis=2)
            found = (found - unit * (found * unit).sum(axis=-1, keepdims=True)) / length
            yield source, found.reshape(len(v), -1)
        for source, found in zip((node.v, node.log_decay, node.beta), rest, strict=True):
            yield source, found.reshape(len(v), -1)

    return scan.out.reshape(len(v), -1), back


def mamba2(run: Pass, node: graph.Mamba2, values: Values) -> Derived:
    repeats = node.heads // node.groups
    b, c = (np.repeat(run.heads(values[each], node.groups), repeats, axis=1) for each in (node.b, node.c))
    x, dt, a, d = (run.heads(values[each], node.heads) for each in (node.x, node.dt, node.a, node.d))
    scan = _Scan(run, c, b, x, dt * a, dt, corrects=False)

    def back(gradient: Floats) -> Gradients:
        gradient = gradient.reshape(x.shape)
        dc, db, dx, d_decay, d_dt = scan.backward(gradient)
        for source, found in ((node.b, db), (node.c, dc)):
            yield source, found.reshape(len(x), node.groups, repeats, -1).sum(axis=2).reshape(len(x), -1)
        yield node.x, (dx + d * gradient).reshape(len(x), -1)
        yield node.dt, (d_dt + a * d_decay)[..., 0]
        yield node.a, (dt * d_decay)[..., 0]
        yield node.d, (x * gradient).sum(axis=-1)

    return (scan.out + d * x).reshape(len(x), -1), back


class _Scan:
    """For each row, `state = decay * state + outer(k, beta * miss)` and `out = q @ state`.

    The miss is v, less what the decayed state gives for k if it `corrects`. Arrays are [rows, heads, size].
    """

    def __init__(
        self, run: Pass, q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, *, corrects: bool
    ) -> None:
        self._q, self._k, self._v, self._decay, self._beta = q, k, v, np.exp(log_decay), beta
        self._corrects, self._workers = corrects, run.matrices.workers
        step = max(_STATE_VALUES // (k.shape[2] * v.shape[2]), 1)
        self._jobs = [slice(first, first + step) for first in range(0, v.shape[1], step)]
        self._misses, self.out = np.empty(v.shape, v.dtype), np.empty(v.shape, v.dtype)
        self._kept = np.empty((-(-len(v) // _SPAN), *k.shape[1:], v.shape[2]), v.dtype)
        self._workers.map(self._forward, self._jobs)

    def _added(self, place: tuple[int, slice]) -> Floats:
        return self._k[place][:, :, None] * (self._beta[place] * self._misses[place])[:, None]

    def _forward(self, heads: slice) -> None:
        state = np.zeros_like(self._kept[0, heads])
        for row in range(len(self.out)):
            if row % _SPAN == 0:
                self._kept[row // _SPAN, heads] = state
            place = row, heads
            state *= self._decay[place][:, :, None]
            self._misses[place] = self._v[place] - (_left(self._k[place], state) if self._corrects else 0)
            state += self._added(place)
            self.out[place] = _left(self._q[place], state)

    def backward(self, gradient: Floats) -> list[Floats]:
        """Of q, k, v, log_decay and beta."""
        found = [
            np.empty(x.shape, gradient.dtype) for x in (self._q, self._k, self._v, self._decay, self._beta)
        ]
        self._workers.map(lambda heads: self._backward(heads, gradient, *found), self._jobs)
        return found

    def _backward(self, heads: slice, gradient: Floats, *found: Floats) -> None:
        dq, dk, dv, d_decay, d_beta = found
        d_state = np.zeros_like(self._kept[0, heads])
        for first in reversed(range(0, len(gradient), _SPAN)):
            rows, state, decayed = range(first, len(gradient))[:_SPAN], self._kept[first // _SPAN, heads], []
            for row in rows:
                decayed.append(state * self._decay[row, heads][:, :, None])
                state = decayed[-1] + self._added((row, heads))
                dq[row, heads] = _right(state, gradient[row, heads])
            for row in reversed(rows):
                place, state = (row, heads), decayed.pop()
                k, beta, miss = self._k[place], self._beta[place], self._misses[place]
                d_state += self._q[place][:, :, None] * gradient[place][:, None]
                d_change = _left(k, d_state)
                dv[place], d_beta[place] = beta * d_change, (miss * d_change).sum(axis=-1, keepdims=True)
                dk[place] = _right(d_state, beta * miss)
                if self._corrects:
                    dk[place] -= _right(state, dv[place])
                    d_state -= k[:, :, None] * dv[place][:, None]
                d_decay[place] = summed_to(np.einsum("hkv,hkv->hk", d_state, state), d_decay[place].shape)
                d_state *= self._decay[place][:, :, None]


def _left(vectors: Floats, states: Floats) -> Floats:
    return (vectors[:, None] @ states)[:, 0]


def _right(states: Floats, vectors: Floats) -> Floats:
    return (states @ vectors[:, :, None])[..., 0]
