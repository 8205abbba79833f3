"""Runs steps of one layer's attention, and holds them against float64."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from quantkit.kernels.cuda import attention
from quantkit.kernels.cuda.attention import Heads, Layer
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows
from quantkit.kernels.gpu.matrix import Norm
from quantkit.kernels.harness import Array
from quantkit.reference.decode import decode
from quantkit.reference.kv_cache import CacheFormat, nearest_q4_0
from quantkit.reference.operations import hadamard, nearest_q8_0
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PageTable, pages_for
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.step import StepBuffer
from quantkit.runtime.devices.views import View

MAGNITUDE, EPSILON = 1.1, 1e-3
# Halves have 11 bits. A q8_0 code that lies on a tie may round the other way, which moves a value by 1 / 127.
F16_ERROR, Q8_0_ERROR = 4e-3, 4e-2


class Bench:
    """One layer on the GPU, and the same in NumPy."""

    def __init__(
        self, gpu: Gpu, heads: Heads, context: int, query_size: float = 2.0, key_size: float = 1.0
    ) -> None:
        self.gpu, self.heads, self.rng = gpu, heads, np.random.default_rng(0)
        self.sizes, page_count = (query_size, key_size, 1.0), pages_for(context) + 3
        self.view = View(window=heads.window)
        self.steps, self.pages = (
            StepBuffer(gpu, Capacity(page_count, 1024), [self.view]),
            PageTable(page_count),
        )
        self.workspace = Workspace(gpu)
        self.kept: dict[str, tuple[Array, Array]] = {}
        self.kernel: CudaKernel | None = None
        """The one that attended last."""
        pairs = len(heads.rotated) // 2
        self.frequencies = 1000.0 ** (-np.arange(pairs) / pairs)
        self.gains = self.rng.uniform(0.5, 1.5, (2, heads.key_size)).astype(np.float32)
        norms = [Norm(gpu.upload(gain), EPSILON) if heads.normed else None for gain in self.gains]
        cache = [gpu.upload(np.full(size, 0xFF, np.uint8)) for size in heads.cache_bytes(page_count)]  # NaN
        speeds = gpu.upload(attention.rope_speeds(self.frequencies))
        self.layer = Layer(heads, cache, speeds, MAGNITUDE, heads.key_size**-0.5, norms[0], norms[1])

    def rotated(self, x: Array, gain: Array, positions: Array) -> Array:
        x, span = x.astype(np.float64), self.heads.rotated
        if self.heads.normed:
            x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * gain
        first, second = np.split(np.array(span), 2) if self.heads.neox else (span[::2], span[1::2])
        turns = MAGNITUDE * np.exp(1j * positions[:, None, None] * self.frequencies)
        pairs = (x[..., first] + 1j * x[..., second]) * turns
        x[..., first], x[..., second] = pairs.real, pairs.imag
        return x

    def check(self, **lengths: int) -> list[str]:
        """Gives the names of the kernels."""
        launches_on, check = self.prepare(**lengths)
        launches = launches_on(self.gpu)
        self.gpu.run(launches)
        check()
        self.kernel = attending(launches)
        return [cast("CudaKernel", launch.kernel).name for launch in launches]

    def prepare(self, **lengths: int) -> tuple[Callable[[Gpu], list[Launch]], Callable[[], None]]:
        """For a step by which sequences grow so: its launches on a variant of the GPU, and their check."""
        heads, gpu = self.heads, self.gpu
        step = self.pages.extend({name: [0] * length for name, length in lengths.items()}, [])
        rows, width = len(step.tokens), heads.count * heads.value_size
        shapes = (
            (rows, heads.count, heads.key_size),
            (rows, heads.kv_heads, heads.key_size),
            (rows, heads.kv_heads, heads.value_size),
        )
        q, k, v = (
            size * self.rng.standard_normal(shape, np.float32)
            for size, shape in zip(self.sizes, shapes, strict=True)
        )
        q_rows, k_rows, v_rows = (Rows(gpu.upload(x), x[0].size) for x in (q, k, v))
        results = gpu.allocate(4 * rows * width)
        out = Output(rows, width, Rows(results, width))
        places = self.steps.parts(self.steps.send(step)).places[self.view]

        q = self.rotated(q, self.gains[0], step.positions).reshape(rows, heads.kv_heads, heads.group, -1)
        k = cached(self.rotated(k, self.gains[1], step.positions), heads.formats[0])
        v = k[..., : heads.value_size] if heads.latent else cached(v, heads.formats[1])
        wanted = {}
        for number, name in enumerate(lengths):
            (own,) = np.nonzero(step.sequences == number)
            old = self.kept.get(name, (k[:0], v[:0]))
            keys, values = self.kept[name] = (
                np.concatenate([old[0], k[own]]),
                np.concatenate([old[1], v[own]]),
            )
            for row in own if len(own) <= 300 else own[np.linspace(0, len(own) - 1, 12).astype(int)]:
                stop = step.positions[row] + 1
                seen = slice(max(0, stop - (heads.window or stop)), stop)
                scores = self.layer.scale * q[row] @ keys[seen].transpose(1, 2, 0)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                wanted[int(row)] = weights @ values[seen].transpose(1, 0, 2) / weights.sum(-1, keepdims=True)

        def launches_on(variant: Gpu) -> list[Launch]:
            gpu.upload(np.full(rows * width, np.nan, np.float32), results)
            return attention.attend(
                variant, out, (q_rows, k_rows, v_rows), self.layer, places, self.workspace
            )

        return launches_on, partial(self._compare, results, rows, wanted)

    def _compare(self, out: Buffer, rows: int, wanted: dict[int, Array]) -> None:
        heads = self.heads
        got = self.gpu.download(out, (rows, heads.kv_heads, heads.group, heads.value_size), np.float32)
        error = Q8_0_ERROR if "q8_0" in (heads.key_type, heads.value_type) else F16_ERROR
        for row, want in wanted.items():
            np.testing.assert_allclose(got[row], want, rtol=0, atol=error, err_msg=f"row {row} of {rows}")
            assert np.sqrt(np.mean((got[row] - want) ** 2)) < F16_ERROR


def attending(launches: list[Launch]) -> CudaKernel:
    kernels = (cast("CudaKernel", launch.kernel) for launch in launches)
    return next(kernel for kernel in kernels if kernel.name.startswith("attend"))


def cached(x: Array, own: CacheFormat) -> Array:
    x = hadamard(x.astype(np.float32), own.block)
    if own.is_quantized:
        x = decode((nearest_q8_0 if own.bits == 8 else nearest_q4_0)(x), type_named(f"Q{own.bits}_0"))
    return hadamard(x if own.is_quantized else x.astype(np.float16).astype(np.float32), own.block).astype(
        np.float64
    )
