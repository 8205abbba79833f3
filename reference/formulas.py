"""Row-wise arithmetic, defined once: each backend evaluates a `Formula` with its own few primitives.

A new activation or gate is a function of formulas, like those at the end of this file, and nothing else.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Term: TypeAlias = "Formula | float"
_Value = TypeVar("_Value")
_OVER_HEADS = ("inverse_rms", "mean")
# A fit to the logarithm of the normal distribution's tail from 0 to 6, highest power first.
_LOG_TAIL = (
    *(1.73508029e-5, -4.84612954e-4, 5.44381411e-3, -3.67855117e-2),
    *(-0.318164314, -0.797901711, -0.693146867),
)


@dataclass(frozen=True)
class Formula:
    """One value of a result row. A row is cut into equal heads, which may be just one."""

    def __add__(self, other: Term) -> "Formula":
        return _call("add", self, other)

    def __sub__(self, other: Term) -> "Formula":
        return _call("subtract", self, other)

    def __mul__(self, other: Term) -> "Formula":
        return _call("multiply", self, other)

    def __truediv__(self, other: Term) -> "Formula":
        return _call("divide", self, other)

    def __radd__(self, other: float) -> "Formula":
        return self + other

    def __rsub__(self, other: float) -> "Formula":
        return _call("subtract", other, self)

    def __rmul__(self, other: float) -> "Formula":
        return self * other

    def __rtruediv__(self, other: float) -> "Formula":
        return _call("divide", other, self)

    def __neg__(self) -> "Formula":
        return _call("negative", self)

    def walk(self) -> Iterator["Formula"]:
        """Its parts from left to right, then itself."""
        yield self

    def replaced(self, new: Mapping["Read", "Formula"]) -> "Formula":
        return self

    @cached_property
    def reads(self) -> tuple["Read", ...]:
        return tuple(dict.fromkeys(part for part in self.walk() if isinstance(part, Read)))

    @cached_property
    def norm(self) -> "Call | None":
        """Its `inverse_rms` or `mean`, of which kernels take one."""
        norms = {part for part in self.walk() if isinstance(part, Call) and part.primitive in _OVER_HEADS}
        assert len(norms) <= 1
        return next(iter(norms), None)

    @cached_property
    def uses_heads(self) -> bool:
        return self.norm is not None or any(
            read.stride is not None and not read.is_uniform for read in self.reads
        )


@dataclass(frozen=True)
class Constant(Formula):
    value: float


@dataclass(frozen=True)
class Read(Formula):
    """An operand's value in the same row and column.

    With a stride, value i of head h reads column `first + h * stride + i * step` instead.
    """

    operand: int
    stride: int | None = None
    step: int = 1
    """1, or 0 for one value to a head."""
    first: int = 0

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same all along a row."""
        return self.stride == self.step == 0

    def replaced(self, new: Mapping["Read", Formula]) -> Formula:
        return new.get(self, self)


@dataclass(frozen=True)
class Number(Read):
    """An operand that is a plain number. Unlike a Constant, its value needs no kernel of its own."""

    stride: int | None = 0
    step: int = 0


@dataclass(frozen=True)
class Call(Formula):
    primitive: str
    arguments: tuple[Formula, ...]

    def walk(self) -> Iterator[Formula]:
        for argument in self.arguments:
            yield from argument.walk()
        yield self

    def replaced(self, new: Mapping[Read, Formula]) -> Formula:
        return Call(self.primitive, tuple(argument.replaced(new) for argument in self.arguments))


def _call(primitive: str, *terms: Term) -> Formula:
    return Call(primitive, tuple(t if isinstance(t, Formula) else Constant(float(t)) for t in terms))


def evaluate(
    formula: Formula, known: dict[Formula, _Value], primitives: Mapping[str, Callable[..., _Value]]
) -> _Value:
    """`known` starts with the reads, and gains each part as it is computed."""
    if formula not in known:
        if isinstance(formula, Constant):
            known[formula] = primitives["constant"](formula.value)
        else:
            assert isinstance(formula, Call)
            arguments = [evaluate(argument, known, primitives) for argument in formula.arguments]
            known[formula] = primitives[formula.primitive](*arguments)
    return known[formula]


_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "negative", "exp")},
    "constant": np.float64,
    "sqrt": np.sqrt,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "multiply_add": lambda a, b, c: a * b + c,
    "inverse_rms": lambda x, epsilon: 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon),
    "mean": lambda x: np.mean(x, axis=-1, keepdims=True),
}


def compute(
    formula: Formula, operands: Sequence[NDArray[np.float32] | float], width: int, heads: int = 1
) -> NDArray[np.float32]:
    """In float64. An operand is a number, [rows, columns], or one row for all."""
    size, known = width // heads, dict[Formula, Any]()
    for read in formula.reads:
        if isinstance(values := operands[read.operand], np.ndarray):
            starts = np.arange(heads)[:, None] * (size if read.stride is None else read.stride)
            values = values.take(read.first + starts + np.arange(size) * read.step, axis=1)
        known[read] = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        result: NDArray[np.float32] = evaluate(formula, known, _NUMPY).astype(np.float32)
    return result.reshape(-1, width)


def exp(x: Formula) -> Formula:
    return _call("exp", x)


def sqrt(x: Formula) -> Formula:
    return _call("sqrt", x)


def minimum(x: Formula, limit: Term) -> Formula:
    """NaN in `x` stays NaN, here and in `maximum`."""
    return _call("minimum", x, limit)


def maximum(x: Formula, limit: Term) -> Formula:
    return _call("maximum", x, limit)


def multiply_add(left: Term, right: Term, addend: Term) -> Formula:
    return _call("multiply_add", left, right, addend)


def inverse_rms(x: Formula, epsilon: Term) -> Formula:
    """`1 / sqrt(mean(x^2) + epsilon)`, over each head."""
    return _call("inverse_rms", x, epsilon)


def rms_norm(x: Formula, gain: Formula, epsilon: Term) -> Formula:
    return x * inverse_rms(x, epsilon) * gain


def mean(x: Formula) -> Formula:
    """Over each head."""
    return _call("mean", x)


def centred(x: Formula) -> Formula:
    """LayerNorm is the RMS norm of this. One pass for both sums would lose a variance beside a large mean."""
    return x - mean(x)


def sigmoid(x: Formula) -> Formula:
    return 1 / (exp(-x) + 1)


def silu(x: Formula) -> Formula:
    return x / (exp(-x) + 1)


def gelu(x: Formula) -> Formula:
    """The tanh form: (1 + tanh(y)) / 2 is the sigmoid of 2y."""
    return x / (exp(-(x * multiply_add(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))) + 1)


def exact_gelu(x: Formula) -> Formula:
    """The erf form, to within 2e-7: a ReLU, less |x| times the normal distribution's tail beyond |x|."""
    size = minimum(maximum(x, -x), 6)
    logarithm = multiply_add(_LOG_TAIL[0], size, _LOG_TAIL[1])
    for coefficient in _LOG_TAIL[2:]:
        logarithm = multiply_add(logarithm, size, coefficient)
    return multiply_add(-size, exp(logarithm), maximum(x, 0))


def quick_gelu(x: Formula) -> Formula:
    return x / (exp(x * -1.702) + 1)


def tanh(x: Formula) -> Formula:
    return 1 - 2 / (exp(x * 2) + 1)


def relu_squared(x: Formula) -> Formula:
    return maximum(x, 0) * maximum(x, 0)


def softplus(x: Formula) -> Formula:
    """`max(x, 0) + log(1 + u)` with `u = exp(-|x|)`.

    That logarithm is `2 atanh(u / (2 + u))`, whose series keeps the precision of small results.
    """
    u = exp(minimum(x, -x))
    ratio = u / (u + 2)
    series: Term = 2 / 15
    for power in range(13, 0, -2):
        series = multiply_add(series, ratio * ratio, 2 / power)
    return multiply_add(ratio, series, maximum(x, 0))


def soft_cap(x: Formula, cap: Formula) -> Formula:
    """`cap * tanh(x / cap)`. `x - x` keeps an overflow in sight, as NaN."""
    return cap * (1 - 2 / (exp(x * (2 / cap)) + 1)) + (x - x)


# Those that fusion or a kernel looks for.
COPY: Formula = Read(0)
SUM = Read(0) + Read(1)
SCALED = Read(0) * Number(1)
SILU_GATED = silu(Read(0)) * Read(1)
GELU_GATED = gelu(Read(0)) * Read(1)
