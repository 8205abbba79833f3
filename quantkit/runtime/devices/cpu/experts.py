"""The CPU stages of routed experts. `kernels/cpu/experts.py` explains pairs and batches."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from quantkit import graph
from quantkit.graph.offload import ChosenExperts
from quantkit.kernels.cpu import experts, rowwise
from quantkit.kernels.cpu.compiler.memory import zero_rows
from quantkit.kernels.cpu.hadamard import hadamard
from quantkit.kernels.cpu.pieces import piece_count
from quantkit.kernels.cpu.shapes import Batches
from quantkit.runtime.devices.cpu.workspace import Integers
from quantkit.runtime.devices.device import Floats

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering


def add_experts(lowering: "Lowering", node: graph.Experts) -> None:
    arrays, count, router = lowering.scratch[node], lowering.counts[node], node.router
    floats, stages, width = lowering.floats, lowering.stages, node.inner_width
    owners = np.zeros(len(arrays.gate), np.int64)
    from_tokens, pairs = _add_routing(lowering, node, owners)
    from_pairs = replace(from_tokens, sources=np.arange(len(arrays.gate), dtype=np.int64))
    stacks = [lowering.device.matrix(name) for name in node.matrices]
    if not all(stack.tiled for stack in stacks) and (madvise := experts.advice_address()):
        call = experts.read_ahead(arrays.batches, madvise, *(stack.data for stack in stacks))
        stages.add(call, experts.READERS, from_tokens.count)
    operands = []
    for (name, rows), out in zip(node.projections.items(), (arrays.gate, arrays.up), strict=False):
        lowering.tap(name, lambda: lowering.rows_of(node.x))
        _tap_experts(lowering, name, router.experts, floats[node.x][:, : node.x.width], from_tokens)
        lowering.add_product(name, out, lowering.forms(node.x), from_tokens)
        operands += [out[:, first:] for first in range(0, rows, width)]

    def by_expert(table: graph.Vector) -> Floats:
        return floats[table][0, : table.width].reshape(router.experts, -1)

    inner, constants = (
        (arrays.gate, arrays.quantized),
        {"formula": node.inner_formula, "products": len(operands)},
    )
    call = rowwise.call(
        experts.activate, inner, width, owners, *operands, *map(by_expert, node.tables), **constants
    )
    stages.add(call, *pairs)
    if node.down_block:
        signs = [floats[node.down_signs]] if node.down_signs else []
        call = rowwise.call(hadamard, inner, width, arrays.gate, *signs, block=node.down_block)
        stages.add(call, *pairs)
    lowering.tap(node.down, lambda: arrays.gate[arrays.choices[: count.rows[0]].ravel(), :width])
    _tap_experts(lowering, node.down, router.experts, arrays.gate[:, :width], from_pairs)
    lowering.add_product(node.down, arrays.down, inner, from_pairs)
    addend = floats[node.addend] if node.addend else zero_rows(floats[node])
    biases = [by_expert(node.down_bias)] if node.down_bias else []
    chosen = arrays.choices, arrays.weights, router.used, owners
    lowering.add_rowwise(
        node, experts.combine, addend, arrays.down, *chosen, *biases, jobs=piece_count(node.width)
    )


def _add_routing(
    lowering: "Lowering", node: graph.Experts, owners: Integers
) -> tuple[Batches, tuple[int, Integers]]:
    """With the count of pairs, as a stage takes it."""
    arrays, count, router = lowering.scratch[node], lowering.counts[node], node.router
    routing = replace(router, scale=1.0)  # which is an argument, and needs no kernel of its own
    batch_count, pair_count = np.zeros((2, 1), np.int64)  # a replay may write a count only once
    batches, logits = Batches(arrays.batches, batch_count, arrays.sources[0]), lowering.floats[node.logits]
    pairs = batches.sources, owners
    grouping = arrays.choices, batches.table, batches.count, *pairs, arrays.starts[0], count.rows
    if isinstance(node.logits, ChosenExperts):
        lowering.stages.add(experts.take(arrays.weights, logits, pair_count, *grouping, routing=routing))
        return batches, (1, pair_count)
    bias = lowering.floats[node.bias] if node.bias else zero_rows(arrays.work)
    choosing = arrays.weights, arrays.work, logits, bias, float(router.scale)
    lowering.stages.add(experts.route(*choosing, *grouping, routing=routing), times=count.rows)
    lowering.stages.add(experts.group(*grouping, routing=routing), times=count.not_one)
    return batches, (router.used, count.rows)


def _tap_experts(lowering: "Lowering", name: str, count: int, x: Floats, batches: Batches) -> None:
    if lowering.taps:
        for expert in range(count):
            lowering.tap((name, expert), partial(_rows_for, expert, x, batches))


def _rows_for(matrix: int, x: Floats, batches: Batches) -> Floats:
    table = batches.table[: batches.count[0]]
    own = table[table[:, 0] == matrix].tolist()
    return x[np.concatenate([batches.sources[first : first + n] for _, first, n in own])] if own else x[:0]
