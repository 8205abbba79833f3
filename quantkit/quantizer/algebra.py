"""Dense linear algebra on our own threads.

BLAS is held to one thread, and work is cut by its shape alone, so results do not depend on the thread count.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from quantkit.quantizer.encoders import Floats

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_STRIP = 256
_SMALL = 64  # LAPACK takes over at this size


class Workers:
    """Without a pool, it works on the caller's thread. That is the only kind that a job may use."""

    def __init__(self, pool: ThreadPoolExecutor | None = None) -> None:
        self._pool = pool

    def map(self, job: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        return list((self._pool.map if self._pool else map)(job, items))

    def _strips(self, job: Callable[[slice], None], size: int) -> None:
        self.map(job, [slice(first, first + _STRIP) for first in range(0, size, _STRIP)])

    def product(self, left: Floats, right: Floats) -> Floats:
        out = np.empty((len(left), right.shape[1]), np.float32)

        def multiply(rows: slice) -> None:
            np.matmul(left[rows], right, out=out[rows])

        self._strips(multiply, len(left))
        return out

    def gram(self, x: Floats) -> Floats:
        """x.T @ x, for about half the arithmetic."""
        if self._pool is None:
            return x.T @ x
        out = np.empty((x.shape[1], x.shape[1]), np.float32)

        def multiply(own: slice) -> None:
            out[own, own] = x[:, own].T @ x[:, own]
            out[own, own.stop :] = x[:, own].T @ x[:, own.stop :]
            out[own.stop :, own] = out[own, own.stop :].T

        self._strips(multiply, len(out))
        return out

    def invert_root(self, matrix: Floats) -> None:
        """Replace a positive definite matrix R @ R.T, where R is upper triangular, with the inverse of R."""
        if len(matrix) <= _SMALL:
            root = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
            matrix[:] = np.linalg.inv(root)
            return
        half = len(matrix) // 2
        first, second = matrix[:half, :half], matrix[half:, half:]
        self.invert_root(second)
        corner = self.product(matrix[:half, half:], second.T)
        first -= self.gram(corner.T)
        self.invert_root(first)
        matrix[:half, half:] = -self.product(self.product(first, corner), second)
        matrix[half:, :half] = 0


ALONE = Workers()


@contextmanager
def started_workers(threads: int) -> Iterator[Workers]:
    pool = ThreadPoolExecutor(threads, "quantkit-algebra")
    try:
        with threadpool_limits(1, "blas"):
            yield Workers(pool)
    finally:
        pool.shutdown(cancel_futures=True)
