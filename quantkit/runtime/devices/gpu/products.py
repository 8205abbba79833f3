"""The GPU launches of the nodes that multiply by matrices. Their workspace holds quantized activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.graph.offload import ChosenExperts
from quantkit.kernels.cuda import gemv, routing, rowwise
from quantkit.kernels.cuda.hadamard import hadamard
from quantkit.kernels.cuda.quantized import Output, quantized_bytes
from quantkit.kernels.gpu.launch import Buffer, Rows
from quantkit.kernels.gpu.matrix import Gate, Input, Matrix
from quantkit.reference.formulas import GELU_GATED, SILU_GATED
from quantkit.runtime.devices.gpu.layout import GpuLayout, Stack

if TYPE_CHECKING:
    from quantkit.runtime.devices.gpu.lowering import Lowering

GATES = (SILU_GATED, GELU_GATED)
"""The formulas that a GEMV can apply as it reads."""


def from_column(rows: Rows, column: int) -> Rows:
    return Rows(rows.buffer.part(4 * column), rows.stride)


def matmul(lowering: "Lowering", node: graph.Matmul) -> None:
    """The first of fused projections computes them all."""
    members, x, rows = lowering.layout.fused_projections[node], lowering.input(node.x), lowering.rows[node]
    lowering.tap(node.weight, x, rows, node.x.width)
    if node is not members[0]:
        return
    (matrix,), out = lowering.matrices(node), lowering.floats[node]
    if biases := lowering.layout.biases(members):
        addend: Rows | None = Rows(lowering.device.vectors[biases], 0)
    else:
        addend = None if node.addend is None else lowering.floats[node.addend]
    after = []
    if node.scale != 1 and lowering.fuses(node):
        x = replace(x, scale=node.scale)
    elif node.scale != 1:
        after, addend = [rowwise.scale(Output(rows, matrix.shape.rows, out), out, node.scale, addend)], None
    lowering.add(
        *lowering.kernels.matmul(lowering.gpu, matrix, x, rows, out, addend, lowering.workspace), *after
    )


def matmul_bytes(layout: GpuLayout, node: graph.Matmul | graph.Experts) -> int:
    return quantized_bytes("f32", layout.capacity.rows, node.x.width)


def multiply_pairs(
    lowering: "Lowering", matrix: Matrix, x: Input, ids: Buffer, pairs: int, pairs_per_input: int, out: Buffer
) -> Rows:
    rows, multiply = Rows(out, matrix.shape.rows), lowering.kernels.expert_matmul
    lowering.add(*multiply(lowering.gpu, matrix, x, ids, pairs, pairs_per_input, rows, lowering.workspace))
    return rows


def head_matmul(lowering: "Lowering", node: graph.HeadMatmul) -> None:
    """Each head is an expert, and each head of each row a pair."""
    floats, rows = lowering.floats[node.x], lowering.rows[node]
    assert floats.stride == node.x.width or rows == 1
    x = Input(Rows(floats.buffer, node.x.width // node.heads))
    (matrix,), numbers = lowering.matrices(node), lowering.device.head_numbers[node.heads]
    lowering.tap(node.weight, Input(floats), rows, node.x.width)
    multiply_pairs(lowering, matrix, x, numbers, rows * node.heads, 1, lowering.floats[node].buffer)


def head_matmul_bytes(layout: GpuLayout, node: graph.HeadMatmul) -> int:
    return quantized_bytes("f32", layout.capacity.rows * node.heads, node.columns)


def route(lowering: "Lowering", node: graph.Experts | ChosenExperts, ids: Buffer, weights: Buffer) -> None:
    """Rows of padding take the last real row's experts, and so load no others."""
    floats, rows, used = lowering.floats, lowering.rows[node], node.router.used
    bias = None if node.bias is None else floats[node.bias]
    lowering.add(routing.route(node.router, ids, weights, floats[node.logits], bias, rows))
    if lowering.step.sources and isinstance(node, graph.Experts) and node not in lowering.layout.kept:
        chosen = Rows(ids, used)
        lowering.add(rowwise.pick(Output(rows, used, chosen), chosen, lowering.step.sources))


def experts(lowering: "Lowering", node: graph.Experts) -> None:
    floats, rows, used = lowering.floats, lowering.rows[node], node.router.used
    ids, weights, activated, results, *others = lowering.borrowed
    pairs, matrices, x = rows * used, lowering.matrices(node), lowering.input(node.x)
    route(lowering, node, ids, weights)
    for name in node.projections:
        lowering.tap(name, x, rows, node.x.width, ids, used)
    x = replace(x, prepared={form: each for form, each in x.prepared.items() if form == gemv.FORMAT})
    inner = expert_activation(lowering, node, matrices, x, ids, ids, pairs, used, [activated, *others])
    lowering.tap(node.down, inner, pairs, node.inner_width, ids)
    each = multiply_pairs(lowering, matrices[-1], inner, ids, pairs, 1, results)
    addend = None if node.addend is None else floats[node.addend]
    biases = floats[node.down_bias].buffer if node.down_bias else None
    lowering.add(routing.combine(lowering.results[node], each, weights, used, addend, biases, ids))


def expert_activation(
    lowering: "Lowering",
    node: graph.Experts,
    matrices: Sequence[Matrix],
    x: Input,
    ids: Buffer,
    slots: Buffer,
    pairs: int,
    pairs_per_input: int,
    buffers: Sequence[Buffer],
) -> Input:
    """What `down` multiplies. `slots` says where in the matrices each pair's expert is."""
    floats, width, operands = lowering.floats, node.inner_width, []
    (*projections, down), (activated, *others) = matrices, buffers
    for matrix, buffer in zip(projections, others, strict=False):
        out = multiply_pairs(lowering, matrix, x, slots, pairs, pairs_per_input, buffer)
        operands += [from_column(out, first) for first in range(0, matrix.shape.rows, width)]
    for table, buffer in zip(node.tables, others[len(projections) :], strict=True):
        size = table.width // node.router.experts
        operands.append(Rows(buffer, size))
        lowering.add(rowwise.pick(Output(pairs, size, operands[-1]), Rows(floats[table].buffer, size), ids))
    formula = node.inner_formula
    if not (node.down_block or node.down in lowering.tapped):
        if formula in GATES and lowering.kernels.fuses(lowering.gpu, down.shape, pairs):
            return Input(operands[1], gate=Gate(operands[0], formula == GELU_GATED))
        form = lowering.kernels.input_format(lowering.gpu, down.shape, pairs)
        if form == gemv.FORMAT and quantized_bytes(form, pairs, width) <= activated.size:
            lowering.add(rowwise.elementwise(Output(pairs, width, None, form, activated), formula, *operands))
            return Input(None, {form: activated})
    inner = Input(Rows(activated, width))
    lowering.add(rowwise.elementwise(Output(pairs, width, inner.floats), formula, *operands))
    if node.down_block:  # into the first projection's buffer, which is done with
        inner, signs = Input(Rows(others[0], width)), floats[node.down_signs] if node.down_signs else None
        out_rows = Output(pairs, width, inner.floats)
        lowering.add(hadamard(out_rows, Rows(activated, width), signs, node.down_block))
    return inner


def pair_widths(stacks: Sequence[Stack], node: graph.Experts) -> list[int]:
    """Of the activation, its product with `down`, each projection, and a row of each table."""
    projected = [sum(node.projections[name] for name in stack.names) for stack in stacks[:-1]]
    tables = [table.width // node.router.experts for table in node.tables]
    return [node.inner_width, node.width, *projected, *tables]


def expert_sizes(layout: GpuLayout, node: graph.Experts, rows: int) -> list[int]:
    """Ids and weights come first."""
    return [4 * rows * node.router.used * width for width in (1, 1, *pair_widths(layout.stacks[node], node))]


def experts_bytes(layout: GpuLayout, node: graph.Experts) -> int:
    pairs = layout.capacity.rows * node.router.used
    return max(matmul_bytes(layout, node), quantized_bytes("f32", pairs, node.inner_width))
