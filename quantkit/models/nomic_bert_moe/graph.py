"""nomic-embed-text-v2-moe: BERT with RoPE, and ungated experts in some blocks."""

from quantkit.graph import Node, Ops, Router
from quantkit.models.bert.graph import Bert
from quantkit.models.config import Config
from quantkit.reference import formulas

EXPERTS_BIAS = "ffn_exps_sum"
"""It is added to their weighted sum. llama.cpp's converter drops it."""
_ACTIVATION = formulas.exact_gelu(formulas.Read(0))


class NomicBertMoe(Bert):
    has_rope = True

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config, ops)
        self._period = config.count("moe_every_n_layers")
        experts = config.count("expert_count")
        self._router = Router(experts, config.count("expert_used_count", high=experts))

    def feed_forward(self, ops: Ops, x: Node, index: int) -> Node:
        if index % self._period != 1:
            return super().feed_forward(ops, x, index)
        logits = ops.linear(x, f"blk.{index}.ffn_gate_inp", self._router.experts)
        names = f"blk.{index}.ffn_{{}}_exps"
        routed = ops.experts(x, logits, None, self._router, names, self.ffn_width, _ACTIVATION)
        bias = f"blk.{index}.{EXPERTS_BIAS}.bias"
        return routed + ops.vector(bias, self.width) if ops.has(bias) else routed


GRAPH = NomicBertMoe
