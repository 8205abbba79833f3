"""Writes a formula as the macros that `src/formula.cuh` describes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.reference.formulas import Formula, Number, Read, evaluate

_PRIMITIVES = {
    "constant": "{0:.9e}f",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "__fdividef({0}, {1})",
    "negative": "-{0}",
    "exp": "__expf({0})",
    "sqrt": "sqrtf({0})",
    "minimum": "{0} > {1} ? {1} : {0}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "multiply_add": "fmaf({0}, {1}, {2})",
}
_HELD_FOURS = 8  # as many as a thread of rms_norm.cu has registers for


@dataclass(frozen=True)
class FormulaKernel(CudaKernel):
    macros: str = ""

    def text(self) -> str:
        return self.macros + super().text()


@cache
def formula_kernel(formula: Formula, head_size: int = 0) -> FormulaKernel:
    """With no head size it takes whole rows, of any width."""
    reads, norm = formula.reads, formula.norm
    known: dict[Formula, str] = {read: f"at[{index}][i]" for index, read in enumerate(reads)}
    parameters = {
        read.operand: "float p{0}" if isinstance(read, Number) else "const float* p{0}, i64 stride{0}"
        for read in reads
    }
    reading = (_reading(read, head_size, f"to.at[{index}]") for index, read in enumerate(reads))
    macros = {
        "PARAMETERS": ", ".join(parameters[index].format(index) for index in range(len(parameters))),
        "READ(row, column, end, to)": f"({', '.join(reading)})",
        "RESULT": _statements(formula, {**known, norm: "scale"} if norm else dict(known)),
        "NORM_INPUT": _statements(norm.arguments[0], known) if norm else "return 0;",
    }
    constants = {"reads": len(reads), "head_size": head_size, "normed": int(norm is not None)}
    if norm and norm.primitive == "inverse_rms":
        numbers: dict[Formula, str] = {read: f"p{read.operand}" for read in reads if isinstance(read, Number)}
        macros["EPSILON"] = f"[&] {{ {_statements(norm.arguments[1], numbers)} }}()"
    if is_whole_norm := norm and not head_size:
        constants["held"] = max(1, _HELD_FOURS // max(2, sum(not read.is_uniform for read in reads)))
    text = "".join(f"#define {name} {body}\n" for name, body in macros.items())
    constants["formula"] = zlib.crc32(text.encode())  # tells the kernels' names apart
    return FormulaKernel(
        "rms_norm" if is_whole_norm else "elementwise", 256, None, tuple(constants.items()), text
    )


def _reading(read: Read, head_size: int, values: str) -> str:
    if isinstance(read, Number):
        return f"fill(p{read.operand}, {values})"
    start = f"p{read.operand} + (row) * stride{read.operand} + {read.first}"
    if read.is_uniform or not (read.step or head_size):
        return f"fill(*({start}), {values})"
    if read.stride is None or not head_size:
        return f"read_floats({start}, column, end, {values})"
    return f"read_heads<{head_size}, {read.stride}, {read.step}>({start}, column, end, {values})"


def _statements(formula: Formula, known: dict[Formula, str]) -> str:
    lines: list[str] = []

    def define(template: str, *arguments: object) -> str:
        lines.append(f"const float t{len(lines)} = {template.format(*arguments)};")
        return f"t{len(lines) - 1}"

    primitives: dict[str, Callable[..., str]] = {
        name: partial(define, text) for name, text in _PRIMITIVES.items()
    }
    result = evaluate(formula, known, primitives)
    return " ".join([*lines, f"return {result};"])
