"""Checks and times candidates on one layer's attention, over a cache of random keys and values.

At the case's size each must match the default, which has passed its trial. A winner takes that trial too.
"""

from dataclasses import replace

import numpy as np

from quantkit.kernels.cuda import attention
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.launch import Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import Norm
from quantkit.kernels.trials import error_limit, mismatch
from quantkit.kernels.tuning.cases import AttentionCase, choosing
from quantkit.kernels.tuning.timing import Rig

_FILLED_ROWS = 128  # at a time
_DECODING_LAYERS = 4  # each with its own cache: events could not resolve one
_SOFT_CAP = 30.0


class AttentionRig(Rig):
    def __init__(self, backend: GpuBackend, case: AttentionCase) -> None:
        super().__init__(backend)
        gpu, heads, self._rng, self._case = backend.gpu, case.heads, np.random.default_rng(0), case
        width, self._pages = heads.count * heads.value_size, blocks_for(case.context, heads.page)
        self._q = self._random(max(case.rows, _FILLED_ROWS), heads.count * heads.key_size)
        self._k = self._random(case.context, heads.kv_heads * heads.key_size)
        self._v = self._random(case.context, heads.kv_heads * heads.value_size)
        self._floats = Rows(gpu.allocate(4 * case.rows * width), width)
        self._layers = [self._filled_layer() for _ in range(_DECODING_LAYERS if case.rows == 1 else 1)]
        self._places = self._places_of(case)
        self._want = self._result(gpu.choices)

    def _random(self, rows: int, width: int) -> Rows:
        return Rows(self._gpu.upload(self._rng.standard_normal((rows, width), np.float32)), width)

    def _filled_layer(self) -> attention.Layer:
        gpu, case, heads = self._gpu, self._case, self._case.heads
        cache = [gpu.allocate(size) for size in heads.cache_bytes(self._pages)]
        for buffer in cache:
            gpu.zero(buffer)
        pairs = len(heads.rotated) // 2
        speeds = attention.rope_speeds(10_000.0 ** -np.linspace(0, 1, pairs), (0,) * pairs * heads.axes)
        norm = Norm(gpu.upload(np.ones(heads.key_size, np.float32)), 1e-6) if heads.normed else None
        softmax = heads.key_size**-0.5, norm, norm, None, _SOFT_CAP * heads.capped
        layer = attention.Layer(heads, cache, gpu.upload(speeds), 1.0, *softmax)
        writer = replace(layer, heads=replace(heads, shared=False))
        for stop in range(case.context, 0, -_FILLED_ROWS):
            part = replace(case, rows=min(stop, _FILLED_ROWS), context=stop)
            places = replace(self._places_of(part), block_rows=attention.BLOCK_ROWS)
            gpu.run(self._launches(gpu.choices, part, writer, places)[:1])  # which only stores
        return layer

    def _places_of(self, case: AttentionCase) -> attention.Places:
        positions = np.arange(case.context - case.rows, case.context)
        firsts = np.maximum(positions + 1 - (case.heads.window or case.context), 0)
        most = attention.BLOCK_ROWS
        blocks = [(first, min(case.rows - first, most), 0) for first in range(0, case.rows, most)]
        rows = positions.repeat(4), np.column_stack([firsts, positions + 1]), positions
        tables = *rows, blocks, range(self._pages), [0] * self._gpu.processors
        return case.places(*(self._gpu.upload(np.array(table, np.int32)) for table in tables))

    def _launches(
        self, choices: Choices, case: AttentionCase, layer: attention.Layer, places: attention.Places
    ) -> list[Launch]:
        first, out = case.context - case.rows, Output(case.rows, self._floats.stride, self._floats)
        inputs = self._q, self._k.from_row(first), self._v.from_row(first)
        return attention.attend(
            self._gpu.variant(choices=choices), out, inputs, layer, places, self._workspace
        )

    def _repeats(self, choices: Choices) -> list[list[Launch]]:
        return [self._launches(choices, self._case, layer, self._places) for layer in self._layers]

    def _result(self, choices: Choices) -> np.typing.NDArray[np.float32]:
        gpu, work_bytes = self._gpu, self._case.outline(choosing(self._backend, choices)).work_bytes
        for buffer in (self._floats.buffer, *self._workspace.take(work_bytes + 1)):
            gpu.zero(buffer)  # what an earlier candidate left there could pass for a result
        gpu.run(self._repeats(choices)[0])
        return gpu.download(self._floats.buffer, (self._case.rows, self._floats.stride), np.float32)

    def seems_right(self, choices: Choices) -> bool:
        return not mismatch(self._result(choices), self._want, error_limit([]))

    def is_wholly_right(self, choices: Choices) -> bool:
        return not self._case.trial.run(choosing(self._backend, choices), self._rng)
