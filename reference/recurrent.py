"""The recurrent operations, one token at a time. Each updates `state` in place and gives the token's output.

A sequence starts with a state of zeros.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def causal_conv(state: Floats, x: Floats, kernel: Floats) -> Floats:
    """state [taps - 1, channels], the oldest first; x [channels]; kernel [channels, taps]."""
    window = np.concatenate([state, x[None]])
    state[:] = window[1:]
    out: Floats = (window * kernel.T).sum(axis=0)
    return out


def delta_rule(
    state: Floats, q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, epsilon: float
) -> Floats:
    """state [heads, K, V]; q and k [heads, K]; v [heads, V]; the rest [heads], or log_decay [heads * K]."""
    q, k = (x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + np.float32(epsilon)) for x in (q, k))
    state *= np.exp(log_decay).reshape(len(state), -1, 1)
    change = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, state))
    state += k[:, :, None] * change[:, None, :]
    out: Floats = np.einsum("hk,hkv->hv", q, state) / np.float32(np.sqrt(k.shape[-1]))
    return out


def mamba2(state: Floats, x: Floats, b: Floats, c: Floats, dt: Floats, a: Floats, d: Floats) -> Floats:
    """state [heads, N, P]; x [heads, P]; b and c [heads, N]; the rest [heads]."""
    state *= np.exp(dt * a)[:, None, None]
    state += b[:, :, None] * (dt[:, None] * x)[:, None, :]
    out: Floats = np.einsum("hn,hnp->hp", c, state) + d[:, None] * x
    return out
