"""The custom operators `torch.ops.quantkit.linear` and `.dequantize`. A compiler sees only their shapes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import ArgumentError
from quantkit.kernels import dispatch
from quantkit.reference.types import type_named
from quantkit.torch import cpu

_VALUES_PER_PIECE = 1 << 22  # of a matrix, that the backward pass holds as floats


@torch.library.custom_op("quantkit::dequantize", mutates_args=())
def dequantize(data: Tensor, type_name: str, backend: str = "auto") -> Tensor:
    """uint8 [..., row_bytes] to float32 [..., columns]."""
    if not data.numel():
        return _dequantized(data, type_name)
    return dispatch.dequantize(data, type_name, backend, "auto").to(torch.float32)


@dequantize.register_fake
def _dequantized(data: Tensor, type_name: str, backend: str = "auto") -> Tensor:
    return data.new_empty((*data.shape[:-1], _columns(data, type_name)), dtype=torch.float32)


@torch.library.custom_op("quantkit::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    type_name: str,
    backend: str = "auto",
    experts: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`x @ weight.T`, or if `transposed`, `x @ weight`, in the dtype of x.

    With `experts`, the weight is a stack, and that names the matrix for each row of x.
    """
    out = _result(x, weight, type_name, backend, experts, transposed)
    if not (x.numel() and out.numel()):
        return out.zero_()
    rows, results = x.detach().reshape(-1, x.shape[-1]).float(), out.view(-1, out.shape[-1])
    is_native = weight.is_cpu and backend in ("auto", "cpu") and not transposed
    if experts is None:
        if is_native:
            results.copy_(cpu.multiply(rows, weight, type_named(type_name)))
        else:
            results.copy_(_multiply(rows, weight, type_name, backend, transposed))
        return out
    members, order = experts.reshape(-1).sort()
    if len(members) != len(rows) or members[0] < 0 or members[-1] >= len(weight):
        raise ArgumentError(f"Give each row of x one expert, from 0 to {len(weight) - 1}.")
    if is_native:
        results[order] = cpu.multiply(rows[order], weight, type_named(type_name), members).to(x.dtype)
        return out
    for member, own in _groups(members, order):
        results[own] = _multiply(rows[own], weight[member], type_name, backend, transposed).to(x.dtype)
    return out


@linear.register_fake
def _result(
    x: Tensor,
    weight: Tensor,
    type_name: str,
    backend: str = "auto",
    experts: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Empty. The checks are here so that they also hold while compiling."""
    if weight.dtype != torch.uint8 or weight.ndim != (2 if experts is None else 3):
        raise ArgumentError(
            f"The weight is {weight.dtype} {list(weight.shape)}. Pass uint8 [rows, row_bytes]."
        )
    outputs, inputs = weight.shape[-2], _columns(weight, type_name)
    inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
    if not x.is_floating_point() or not x.ndim or x.shape[-1] != inputs:
        raise ArgumentError(f"x is {x.dtype} {list(x.shape)}. Pass floats [..., {inputs}].")
    if x.device != weight.device:
        raise ArgumentError(f"x is on {x.device} and the weight on {weight.device}. Move one with .to().")
    return x.new_empty((*x.shape[:-1], outputs))


def _columns(data: Tensor, type_name: str) -> Any:
    ggml_type = type_named(type_name)
    if isinstance(data.shape[-1], int):  # and not the compiler's symbol
        return ggml_type.columns(data.shape[-1])
    return data.shape[-1] // ggml_type.block_bytes * ggml_type.block_size


def _groups(members: Tensor, order: Tensor) -> Iterator[tuple[int, Tensor]]:
    used, counts = members.unique_consecutive(return_counts=True)
    return zip(used.tolist(), order.split(counts.tolist()), strict=True)


def _multiply(x: Tensor, weight: Tensor, type_name: str, backend: str, transposed: bool) -> Tensor:
    if not transposed:
        return dispatch.matmul(x, weight, type_name, backend, "auto")
    columns = _columns(weight, type_name)
    total, step = x.new_zeros((len(x), columns)), max(_VALUES_PER_PIECE // columns, 1)
    for first in range(0, len(weight), step):
        total.addmm_(x[:, first : first + step], dequantize(weight[first : first + step], type_name, backend))
    return total


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, ctx.type_name, ctx.backend, experts, ctx.transposed = inputs
    ctx.save_for_backward(weight, experts)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight, experts = ctx.saved_tensors
    return linear(gradient, weight, ctx.type_name, ctx.backend, experts, not ctx.transposed), *[None] * 5


linear.register_autograd(_backward, setup_context=_remember)
