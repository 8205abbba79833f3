"""Differentiates any row-wise `Formula`, from the derivatives of its few primitives."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.passes import summed_to
from quantkit.reference.formulas import _NUMPY, Call, Formula, Number, Read, evaluate

_LARGEST_EXPONENT = 40.0  # a sigmoid is flat by then, and infinity would give NaN on the way back
_PRIMITIVES = _NUMPY | {
    "constant": np.float32,
    "exp": lambda x: np.exp(np.minimum(x, _LARGEST_EXPONENT)),
}


def _same(gradient: Floats, *_: Floats) -> Floats:
    return gradient


# For each argument, its gradient from that of the result, the result and the arguments.
_DERIVATIVES: dict[str, Sequence[Callable[..., Any]]] = {
    "add": [_same, _same],
    "subtract": [_same, lambda g, *_: -g],
    "multiply": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "divide": [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b],
    "negative": [lambda g, *_: -g],
    "exp": [lambda g, y, x: g * y],
    "sqrt": [lambda g, y, x: g / (2 * np.maximum(y, 1e-18))],
    "minimum": [lambda g, y, a, b: g * (a <= b), lambda g, y, a, b: g * (a > b)],
    "maximum": [lambda g, y, a, b: g * (a >= b), lambda g, y, a, b: g * (a < b)],
    "multiply_add": [lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, _same],
    "inverse_rms": [lambda g, y, x, epsilon: x * (g * y * y * (y / -x.shape[-1]))],
    "mean": [lambda g, y, x: np.broadcast_to(g / x.shape[-1], x.shape)],
}


class Expression:
    """A formula of operands that are numbers, [rows, columns], or one row for all."""

    def __init__(
        self, formula: Formula, operands: Sequence[Floats | float], width: int, heads: int = 1
    ) -> None:
        self._formula, self._operands, self._heads, self._size = formula, operands, heads, width // heads

    def _view(self, values: Floats, read: Read) -> Floats:
        """[rows, heads, size], with 1 for an axis along which the read stays in place."""
        stride = self._size if read.stride is None else read.stride
        shape = len(values), self._heads if stride else 1, self._size if read.step else 1
        row, column = values.strides
        return as_strided(values[:, read.first :], shape, (row, column * stride, column))

    def _parts(self) -> dict[Formula, Any]:
        known: dict[Formula, Any] = {}
        for read in self._formula.reads:
            operand = self._operands[read.operand]
            known[read] = self._view(operand, read) if isinstance(operand, np.ndarray) else operand
        evaluate(self._formula, known, _PRIMITIVES)
        return known

    def value(self) -> Floats:
        result = self._parts()[self._formula]
        return np.broadcast_to(result, (len(result), self._heads, self._size)).reshape(len(result), -1)

    def gradients(self, gradient: Floats) -> dict[int, Floats]:
        """By operand. The parts are computed again, which is cheaper than keeping them."""
        known, found = self._parts(), dict[int, Floats]()
        whole = gradient.reshape(len(gradient), self._heads, self._size)
        pending = {self._formula: summed_to(whole, known[self._formula].shape)}
        for part in _varying(self._formula):
            own = pending.pop(part)
            if isinstance(part, Read):
                self._add(found, part, own)
                continue
            assert isinstance(part, Call)
            values = [known[argument] for argument in part.arguments]
            for argument, derivative in zip(part.arguments, _DERIVATIVES[part.primitive], strict=False):
                if isinstance(known[argument], np.ndarray):
                    term = summed_to(derivative(own, known[part], *values), known[argument].shape)
                    pending[argument] = pending[argument] + term if argument in pending else term
        return found

    def _add(self, found: dict[int, Floats], read: Read, gradient: Floats) -> None:
        operand = self._operands[read.operand]
        assert isinstance(operand, np.ndarray)
        if gradient.size == operand.size:
            term = gradient.reshape(operand.shape)
        else:
            term = np.zeros(operand.shape, gradient.dtype)
            self._view(term, read)[:] = gradient
        found[read.operand] = found[read.operand] + term if read.operand in found else term


@cache
def _varying(formula: Formula) -> list[Formula]:
    """The parts that depend on rows, each after all that use it."""
    parts = reversed(dict.fromkeys(formula.walk()))
    return [part for part in parts if not all(isinstance(read, Number) for read in part.reads)]
