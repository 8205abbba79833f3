"""The CPU stages of attention."""

from typing import TYPE_CHECKING

import numpy as np

from quantkit import graph
from quantkit.kernels.cpu import attention, kv_cache, rowwise
from quantkit.runtime.devices.cpu.workspace import heads_of
from quantkit.runtime.devices.views import View

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering

_NO_SINKS = np.zeros(1, np.float32)


def add_attention(lowering: "Lowering", node: graph.Attention) -> None:
    step, kv_heads, heads = lowering.step, node.kv_heads, heads_of(node, lowering.device.capacity)
    view = View.of(node, lowering.device.capacity, lowering.counts[node] is step.kept_rows)
    blocks, paging, rows = step.blocks(view.kept), step.paging(view.windowed), lowering.counts[node].rows
    queries, partial_sums = lowering.scratch[node]
    stored = queries, *lowering.device.cache(node.reads)
    inputs = [lowering.floats[each or node.q] for each in (node.q, node.k, node.v)]
    places = blocks.rope_table(node.rope, node.key_size), paging.cells, rows, kv_heads, float(node.scale)
    store = kv_cache.store(
        *stored, *inputs, *places, heads=heads, distance=node.rope.distance, writes=node.k is not None
    )
    lowering.stages.add(store, kv_heads * heads.parts, rows)
    threads = lowering.device.threads
    parts = max(heads.parts, min(heads.group, -(-threads // kv_heads)))
    layout = *step.bounds(view), blocks.table, paging.pages, blocks.counts, kv_heads, parts, threads
    sinks = lowering.floats[node.sinks][0] if node.sinks else _NO_SINKS
    options = {"has_sinks": node.sinks is not None, "soft_cap": float(node.soft_cap)}
    attend = attention.attend(partial_sums, *stored, *layout, sinks, heads=heads, **options)
    lowering.stages.add(attend, kv_heads * parts, blocks.counts)
    merging = partial_sums, blocks.counts, kv_heads, heads.pieces(kv_heads)
    merge = rowwise.call(attention.merge, lowering.forms(node), node.width, *merging, heads=heads)
    lowering.stages.add(merge, heads.pieces(kv_heads), rows)
