"""Which matrices multiply the same input, and so have the same importance."""

import re
from collections.abc import Hashable
from contextlib import suppress

from quantkit import graph
from quantkit.errors import Error
from quantkit.format import GGUFFile
from quantkit.graph.derived import source_of
from quantkit.notices import no_notices
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings

# Within a block, llama.cpp gives these names to matrices of one input, fused or apart.
_FAMILIES = (
    "attn_(q|k|v|qkv|qkv_gate|gate|q_a|kv_a_mqa)|ssm_(in|alpha|beta|ba|f_a|g_a)",
    "cross_attn_[kv]",
    "ffn_(gate|up)",
    "ffn_(gate|up|gate_up)_(exps|shexp)",
    "ffn_(gate|up)_chexps",
)
_NAME = re.compile(r"(.*blk\.\d+\.)(.+)\.weight")


def family_of(name: str) -> tuple[str, str] | None:
    """What the name alone tells."""
    if not (parts := _NAME.fullmatch(name)):
        return None
    return next(((parts[1], family) for family in _FAMILIES if re.fullmatch(family, parts[2])), None)


def inputs_of(header: GGUFFile) -> dict[str, Hashable]:
    """Equal for matrices of one input: from the model's graph, or where none runs, from their names."""
    return {**named_inputs(header), **recorded_inputs(header)}


def named_inputs(header: GGUFFile) -> dict[str, Hashable]:
    inputs: dict[str, Hashable] = {}
    for name, tensor in header.tensors.items():
        if len(tensor.shape) > 1 and (family := family_of(name)):
            is_latent = "_exps" in name and f"{family[0]}ffn_latent_down.weight" in header.tensors
            inputs[name] = family, tensor.shape[-1], is_latent
    return inputs


def recorded_inputs(header: GGUFFile) -> dict[str, graph.Node]:
    """Empty for a model that quantkit cannot run."""
    inputs: dict[str, graph.Node] = {}
    with suppress(Error), no_notices():
        for node in Engine(header, Settings()).recording.nodes:
            if isinstance(node, graph.Matmul | graph.Experts):
                names = node.projections if isinstance(node, graph.Experts) else [node.weight]
                inputs |= {source_of(name): node.x for name in names}
    return inputs
