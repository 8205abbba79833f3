"""The memory that a CPU device takes, from the headers alone."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit import graph
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Form, Weights
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler.memory import tiled_bytes
from quantkit.runtime.devices.cpu.states import slot_values
from quantkit.runtime.devices.cpu.workspace import Workspace, cache_arrays
from quantkit.runtime.devices.device import Capacity, Footprint


def stack_bytes(form: Form, count: int) -> int:
    """Of `count` matrices, as tiles."""
    return count * tiled_bytes(form.ggml_type, form.rows // count, form.columns)


def stored_form(form: Form, recode: bool) -> Form:
    """Only some types can be recoded."""
    return replace(form, ggml_type=RECODED_TYPES.get(form.ggml_type.name, form.ggml_type)) if recode else form


def footprint(weights: Weights, segments: Sequence[Segment], capacity: Capacity) -> Footprint:
    nodes = [node for segment in segments for node in segment.nodes]
    stacks = {name: count for node in nodes for name, count in node.matrices.items()}
    tiled = sum(stack_bytes(weights.form(name), count) for name, count in stacks.items())
    vectors = sum(4 * node.width for node in set(nodes) if isinstance(node, graph.Vector))
    embeddings = {node.weight for node in nodes if isinstance(node, graph.Embedding)} - stacks.keys()
    mapped = sum(weights.form(name).nbytes for name in embeddings)
    caches = {node.cache for node in nodes if node.cache}
    cache = sum(rows * size for shape in caches for rows, size in cache_arrays(shape, capacity))
    state = capacity.state_slots * sum(4 * slot_values(node) for node in nodes)
    work = Workspace(weights, segments, capacity).nbytes
    return Footprint(tiled + vectors + mapped, cache, work, mapped, state)
