"""Kernels that turn rows into rows. Each can also quantize them, which saves the next matmul a launch."""

from quantkit.kernels.cuda.formulas import formula_kernel
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, strided
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula, Number, Read

_SCALED_SUM = formulas.multiply_add(Number(1), Read(0), Read(2))
_GATED_NORM = formulas.rms_norm(Read(0), Read(1, stride=0), Number(2)) * formulas.silu(Read(3))

PICK, JOIN, MERGE, COMBINE = (CudaKernel(name, 256) for name in ("pick", "join", "merge", "combine"))
ADD = formula_kernel(formulas.SUM)
KERNELS = (
    *(PICK, JOIN, MERGE, COMBINE, ADD),
    formula_kernel(formulas.rms_norm(Read(0), Read(1), Number(2))),
    formula_kernel(_GATED_NORM, 256),
)
"""With a formula for each way of computing one."""


def pick(out: Output, x: Rows, numbers: Buffer | None = None) -> Launch:
    return out.written_by(PICK, *strided(x), numbers)


def elementwise(out: Output, formula: Formula, *operands: Rows | float, heads: int = 1) -> Launch:
    kernel = formula_kernel(formula, out.width // heads if heads > 1 and formula.uses_heads else 0)
    arguments = [
        part for each in operands for part in (strided(each) if isinstance(each, Rows) else [float(each)])
    ]
    if kernel.name == "rms_norm":
        return Launch(kernel, out.rows, *out.arguments, *arguments)
    return out.written_by(kernel, *arguments)


def scale(out: Output, x: Rows, factor: float, addend: Rows | None) -> Launch:
    """`factor * x + addend`"""
    return (
        elementwise(out, _SCALED_SUM, x, factor, addend)
        if addend
        else elementwise(out, formulas.SCALED, x, factor)
    )


def join(out: Output, heads: int, front: Rows, front_width: int, back: Rows, back_width: int) -> Launch:
    """Each head is that of `front`, filled up with the last values of `back`'s."""
    sources = (*strided(front), front_width // heads, *strided(back), back_width // heads)
    return out.written_by(JOIN, *sources, out.width // heads)
