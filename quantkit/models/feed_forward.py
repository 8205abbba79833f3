"""A block's second half: one MLP, or routed experts beside a shared one."""

from dataclasses import dataclass

from quantkit.errors import UnsupportedError
from quantkit.graph import Node, Ops, Router
from quantkit.models.config import Config
from quantkit.reference import formulas

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func


def gated_mlp(
    ops: Ops, h: Node, index: int, width: int, *, suffix: str = "", gelu: bool = False, fused: bool = False
) -> Node:
    """If `fused`, ffn_up has the gate's rows and then its own."""
    gate, up, down = (f"blk.{index}.ffn_{role}{suffix}" for role in ("gate", "up", "down"))
    if fused:
        products = ops.split(ops.linear(h, up, 2 * width), [width, width])
    else:
        products = [ops.linear(h, name, width) for name in (gate, up)]
    return ops.linear(ops.gated(*products, gelu=gelu), down, h.width)


def squared_relu_mlp(ops: Ops, h: Node, index: int, width: int, *, suffix: str = "") -> Node:
    inner = ops.relu_squared(ops.linear(h, f"blk.{index}.ffn_up{suffix}", width))
    return ops.linear(inner, f"blk.{index}.ffn_down{suffix}", h.width)


@dataclass(frozen=True)
class Mixture:
    router: Router
    width: int
    shared_width: int = 0
    first_layer: int = 0
    """Those before it are dense."""
    biased: bool = False
    shared_gate: bool = False
    """The shared expert has a weight of its own, which is a sigmoid."""
    gated: bool = True
    """Otherwise experts have two matrices, with a squared ReLU between them."""
    latent_width: int = 0
    """If set, the routed experts take and give rows of that width."""

    @classmethod
    def plain(cls, config: Config, width: int, shared_width: int = 0) -> "Mixture":
        """Mixtral's kind: a softmax, normalised over the chosen experts, in every layer."""
        normalise = config.flag("norm_top_k_prob", True)  # Ollama's key
        config.allow("expert_weights_norm")  # llama.cpp saves these models with false, and still normalises
        config.expect("expert_gating_func", 0, SOFTMAX)
        return cls(read_router(config, sigmoid=False, normalise=normalise), width, shared_width)

    @classmethod
    def described(cls, config: Config, *, gating: int | None = None, shared_width: int = 0) -> "Mixture":
        """DeepSeek's kind, where keys say how to route. `shared_width` is that of one shared expert."""
        sigmoid = config.count("expert_gating_func", gating, high=SIGMOID) == SIGMOID
        width = config.count("expert_feed_forward_length")
        return cls(
            read_router(config, sigmoid=sigmoid, normalise=config.flag("expert_weights_norm")),
            width,
            (shared_width or width) * config.count("expert_shared_count", low=0),
            config.count("leading_dense_block_count", 0, low=0),
            config.any_layer_has("exp_probs_b.bias"),
        )

    def branches(self, ops: Ops, h: Node, index: int) -> list[Node]:
        name = f"blk.{index}."
        logits = ops.linear(h, name + "ffn_gate_inp", self.router.experts)
        shared_logit = ops.linear(h, name + "ffn_gate_inp_shexp", 1) if self.shared_gate else None
        bias = ops.vector(name + "exp_probs_b.bias", self.router.experts) if self.biased else None
        x = ops.linear(h, name + "ffn_latent_down", self.latent_width) if self.latent_width else h
        activation = formulas.SILU_GATED if self.gated else formulas.relu_squared(formulas.Read(0))
        routed = ops.experts(x, logits, bias, self.router, name + "ffn_{}_exps", self.width, activation)
        if self.latent_width:
            routed = ops.linear(routed, name + "ffn_latent_up", h.width)
        if not self.shared_width:
            return [routed]
        mlp = gated_mlp if self.gated else squared_relu_mlp
        shared = mlp(ops, h, index, self.shared_width, suffix="_shexp")
        return [shared * ops.sigmoid(shared_logit) if shared_logit else shared, routed]


def read_router(config: Config, *, sigmoid: bool, normalise: bool, used: int | None = None) -> Router:
    """`used` is for a model whose layers differ in it."""
    if config.any_layer_has("ffn_up.0.weight"):
        raise UnsupportedError(
            f"{config.file.path} has a tensor for each expert (ffn_up.0), which quantkit cannot run. Convert "
            "the checkpoint again with `quantkit convert`."
        )
    experts = config.count("expert_count")
    groups = config.count("expert_group_count", 1, low=0) or 1
    if groups > 1 and (experts % groups or experts < 2 * groups):
        raise config.invalid(
            "expert_group_count", f"a count of equal groups of 2 or more of {experts} experts"
        )
    groups_used = config.count("expert_group_used_count", high=groups) if groups > 1 else 1
    if groups == 1:
        config.allow("expert_group_used_count")
    most = experts // groups * groups_used
    if used is not None and not 0 < used <= most:
        raise config.invalid("expert_used_count", f"from 1 to {most} in each layer with experts")
    used = used or config.count("expert_used_count", high=most)
    scale = config.number("expert_weights_scale", 0.0) or 1.0
    return Router(experts, used, sigmoid, groups, groups_used, normalise, scale)
