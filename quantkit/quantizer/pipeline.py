"""Streams tensors through the encoders: threads read and encode pieces, and the writer takes them in order.

Only a few pieces for each thread exist at once. Rows are encoded independently, so neither the number of
threads nor the size of the pieces changes a byte.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from quantkit.errors import NumericError
from quantkit.format import TensorSource
from quantkit.graph.hadamard import is_rotated
from quantkit.quantizer.encoders import encode, floats_of
from quantkit.quantizer.error_sample import RelativeError, Sample, relative_error, sampled_rows
from quantkit.quantizer.estimation import Estimate, gains_from_estimate
from quantkit.quantizer.first_tokens import first_token_rounding
from quantkit.quantizer.selection import Choice
from quantkit.quantizer.source import PIECE_VALUES, Piece, Source, stacked_shape
from quantkit.reference.decode import decode
from quantkit.reference.types import GGMLType

Floats = NDArray[np.float32]
Weights = Callable[[str], Floats | None]
"""A tensor's importance, as [matrices, columns]."""

_PIECES_PER_THREAD = 3


@dataclass(frozen=True)
class _Encoded:
    piece: Piece
    data: NDArray[np.uint8]
    sample: Sample | None = None


class Pipeline:
    """A context manager. The `tensors` must be written in their order."""

    def __init__(
        self, source: Source, choices: Sequence[Choice], threads: int, importance: Weights | None = None
    ) -> None:
        self._source, self._importance = source, importance
        self._pool = ThreadPoolExecutor(threads, "quantkit-encode")
        self._blas = threadpool_limits(1, "blas")  # its threads would fight ours, and change its sums
        self._estimate = Estimate(source, self._pool)
        self._local = threading.local()
        self._tasks = (task for choice in choices for task in self._tasks_of(choice))
        self._pending: deque[Future[_Encoded]] = deque()
        self._window = _PIECES_PER_THREAD * threads
        self.tensors = [
            TensorSource(c.tensor.name, c.ggml_type, c.tensor.shape, partial(self._chunks, c))
            for c in choices
        ]
        self.errors: dict[str, RelativeError] = {}
        """Of each tensor that has been written."""

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._blas.restore_original_limits()
        self.tensors = []  # a cycle would keep the source open, and Windows would let nobody replace it

    def _chunks(self, choice: Choice) -> Iterator[NDArray[np.uint8]]:
        left, samples = choice.nbytes, []
        while left:
            self._pending.extend(
                map(self._pool.submit, islice(self._tasks, self._window - len(self._pending)))
            )
            done = self._pending.popleft().result()
            yield done.data
            done.piece.release()
            left -= done.data.nbytes
            if done.sample:
                samples.append(done.sample)
        self.errors[choice.tensor.name] = relative_error(samples, choice.ggml_type)

    def _tasks_of(self, choice: Choice) -> Iterator[Callable[[], _Encoded]]:
        tensor, ggml_type = choice.tensor, choice.ggml_type
        measured = self._importance(tensor.name) if self._importance and choice.uses_importance else None
        weights, rounding, shape = measured, None, stacked_shape(self._source.header, tensor.name)
        # The marks that the estimate reads are those of single channels, which a rotation mixes.
        if gains_from_estimate(choice) and not is_rotated(self._source.header):
            rounding = first_token_rounding(self._source, self._estimate, tensor.name, ggml_type, measured)
            weights = self._estimate.blended(tensor.name, measured)

        def own(rows: Floats | None, piece: Piece) -> Floats | None:
            return None if rows is None else rows[piece.rows.start // shape[-2] % len(rows)]

        for piece in self._source.stacked_pieces(tensor.name):
            if rounding:
                encoder = partial(rounding.encode, piece.rows.start)
            else:
                encoder = partial(encode, ggml_type=ggml_type, importance=own(weights, piece))
            yield partial(self._encode, piece, choice, encoder, own(measured, piece))

    def _encode(
        self,
        piece: Piece,
        choice: Choice,
        encoder: Callable[[Floats], NDArray[np.uint8]],
        importance: Floats | None,
    ) -> _Encoded:
        data, stored = piece.read()
        with piece.blamed():
            if stored == choice.ggml_type:
                _require_finite(data, stored)
                return _Encoded(piece, data)
            if not hasattr(self._local, "floats"):
                self._local.floats = np.empty(PIECE_VALUES, np.float32)
            values = floats_of(data, stored, self._local.floats)
            encoded = encoder(values)
        rows = sampled_rows(piece.rows, choice.tensor.size)
        sample = Sample(values[rows].copy(), encoded[rows].copy(), importance)
        return _Encoded(piece, encoded, sample if len(sample.values) else None)


def _require_finite(data: NDArray[np.uint8], stored: GGMLType) -> None:
    """For what is copied. The bits of its floats, or of its scales, tell far sooner than decoding."""
    items = data.reshape(-1).view(stored.layout)
    if stored.layout.kind == "i":
        return
    if not stored.is_quantized:
        floats = [items]
    else:
        floats = [items[name] for name in stored.layout.names or () if items.dtype[name].kind == "f"]
    if not all(map(_is_finite, floats or [decode(data, stored)])):
        raise NumericError("The values include NaN or infinity. Download or convert the model again.")


def _is_finite(floats: NDArray[np.generic]) -> bool:
    """uint8 stands for F8_E4M3 and uint16 for BF16. As integers, what is not finite is the largest."""
    size, is_bits = floats.itemsize, floats.dtype.kind == "u"
    infinity = {1: 0x7F, 2: 0x7F80}[size] if is_bits else int(np.array(np.inf, floats.dtype).view(f"i{size}"))
    sign = 1 << 8 * size - 1
    return bool(floats.view(f"i{size}").max() < infinity and floats.view(f"u{size}").max() < sign | infinity)
