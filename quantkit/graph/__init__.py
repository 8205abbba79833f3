"""What a model computes, apart from any device: its operations, their weights, and the passes over them."""

from quantkit.graph.attention import Attention, Sight
from quantkit.graph.experts import Experts
from quantkit.graph.hadamard import Hadamard
from quantkit.graph.inputs import Input
from quantkit.graph.nodes import (
    CacheShape,
    Columns,
    Elementwise,
    Embedding,
    HeadMatmul,
    Hidden,
    Join,
    LogitRows,
    Matmul,
    Node,
    RmsNorm,
    Rowwise,
    StateShape,
    Vector,
    elementwise,
    in_order,
    logit_nodes,
)
from quantkit.graph.ops import Ops
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.reference.router import Router

__all__ = [
    "Attention",
    "CacheShape",
    "CausalConv",
    "Columns",
    "DeltaRule",
    "Elementwise",
    "Embedding",
    "Experts",
    "Hadamard",
    "HeadMatmul",
    "Hidden",
    "Input",
    "Join",
    "LogitRows",
    "Mamba2",
    "Matmul",
    "Node",
    "Ops",
    "RmsNorm",
    "Router",
    "Rowwise",
    "Sight",
    "StateShape",
    "Vector",
    "elementwise",
    "in_order",
    "logit_nodes",
]
