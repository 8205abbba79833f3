"""The CPU stages of attention."""

from typing import TYPE_CHECKING

from quantkit import graph
from quantkit.kernels.cpu import attention, kv_cache, rowwise
from quantkit.runtime.devices.cpu.workspace import heads_of

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering

_NO_WINDOW = 1 << 40


def add_attention(lowering: "Lowering", node: graph.Attention) -> None:
    step, kv_heads, heads = lowering.step, node.kv_heads, heads_of(node, lowering.device.capacity)
    queries, partial_sums = lowering.scratch[node]
    stored, rows, counts = (queries, *lowering.device.cache(node)), step.all_rows.rows, step.attention_counts
    inputs = [lowering.floats[each] for each in (node.q, node.k, node.v or node.k)]
    places = step.rope_table(node.rope, node.key_size), step.cells, rows, kv_heads, float(node.scale)
    store = kv_cache.store(*stored, *inputs, *places, heads=heads, distance=node.rope.distance)
    lowering.stages.add(store, kv_heads * heads.parts, rows)
    layout = step.positions, step.blocks, step.pages, counts, kv_heads
    window = min(node.window or _NO_WINDOW, _NO_WINDOW)
    attend = attention.attend(partial_sums, *stored, *layout, window, heads=heads)
    lowering.stages.add(attend, kv_heads * heads.parts, counts)
    merging = partial_sums, counts, kv_heads, heads.pieces(kv_heads)
    merge = rowwise.call(attention.merge, lowering.forms(node), node.width, *merging, heads=heads)
    lowering.stages.add(merge, heads.pieces(kv_heads), rows)
