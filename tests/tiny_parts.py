"""The parts that a tiny model's blocks are made of. Each gives a block's tensors, if it has any.

A shape of several axes is a matrix, and one of a single axis a norm's gain or, if so named, a bias.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

SIGMOID = 2


@dataclass(frozen=True)
class Uniform:
    """A float32 tensor of these values. Its name is whole, so it gets no `.weight`."""

    shape: tuple[int, ...]
    low: float
    high: float


@dataclass(frozen=True)
class Block:
    keys: Mapping[str, Any]
    index: int

    def __getitem__(self, key: str) -> Any:
        """Of a key with an entry for each block, this block's."""
        value = self.keys[key]
        return value[self.index] if isinstance(value, list) else value

    def get(self, key: str, default: Any = 0) -> Any:
        return self[key] if key in self.keys else default

    @property
    def width(self) -> int:
        return int(self["embedding_length"])

    @property
    def drafts(self) -> bool:
        return bool(self.index >= self["block_count"] - self.get("nextn_predict_layers"))

    @property
    def attends(self) -> bool:
        is_between = (self.index + 1) % self.get("full_attention_interval", 1) > 0 and not self.drafts
        return bool(self["attention.head_count_kv"]) and not self.get(
            "attention.recurrent_layers", is_between
        )

    @property
    def has_experts(self) -> bool:
        is_late = self.index >= self.get("leading_dense_block_count")
        return bool(is_late and self.get("expert_count") and self.get("feed_forward_length", 1))


Shapes = dict[str, tuple[int, ...] | Uniform]
Part = Callable[[Block], Shapes]


def norms(*names: str) -> Part:
    return lambda block: dict.fromkeys(names, (block.width,))


def attention(
    *, qk_norm: bool = False, biased: bool = False, fused: bool = False, gated: bool = False
) -> Part:
    def shapes(block: Block) -> Shapes:
        if not block.attends:
            return {}
        size = block["attention.key_length"]
        q, kv = block["attention.head_count"] * size, block["attention.head_count_kv"] * size
        rows = {"q": 2 * q if gated else q, "k": kv, "v": kv}
        found: Shapes = {"attn_output": (block.width, q)}
        for role, count in ({"qkv": sum(rows.values())} if fused else rows).items():
            found[f"attn_{role}"] = (count, block.width)
            if biased:
                found[f"attn_{role}.bias"] = (count,)
        if qk_norm:
            found["attn_q_norm"] = found["attn_k_norm"] = (size,)
        return found

    return shapes


def latent_attention(block: Block) -> Shapes:
    width, heads, rotated = block.width, block["attention.head_count"], block["rope.dimension_count"]
    latent, rank = block["attention.kv_lora_rank"], block["attention.q_lora_rank"]
    suffix = "_mla" if "attention.key_length_mla" in block.keys else ""
    key_size, value_size = block[f"attention.key_length{suffix}"], block[f"attention.value_length{suffix}"]
    found: Shapes = {
        "kv_a_mqa": (latent + rotated, width),
        "kv_a_norm": (latent,),
        "output": (width, heads * value_size),
    }
    if rank:
        found |= {"q_a": (rank, width), "q_a_norm": (rank,), "q_b": (heads * key_size, rank)}
    else:
        found["q"] = (heads * key_size, width)
    if suffix:
        found |= {"k_b": (heads, latent, key_size - rotated), "v_b": (heads, value_size, latent)}
    else:
        found["kv_b"] = (heads * (key_size - rotated + value_size), latent)
    return {f"attn_{name}": shape for name, shape in found.items()}


def _convolved(block: Block) -> int:
    return int(block["ssm.inner_size"] + 2 * block["ssm.group_count"] * block["ssm.state_size"])


def delta_net(*rates: str) -> Part:
    """`rates` name the one or two matrices that give beta and the decay."""

    def shapes(block: Block) -> Shapes:
        if block.attends:
            return {}
        inner, heads, channels = block["ssm.inner_size"], block["ssm.time_step_rank"], _convolved(block)
        return {
            "attn_qkv": (channels, block.width),
            "attn_gate": (inner, block.width),
            **dict.fromkeys(rates, (2 * heads // len(rates), block.width)),
            "ssm_conv1d.weight": Uniform((channels, block["ssm.conv_kernel"]), -1, 1),
            "ssm_dt.bias": Uniform((heads,), -2, 1),
            "ssm_a": Uniform((heads,), -0.5, -0.02),  # some heads remember dozens of tokens
            "ssm_norm": (inner // heads,),
            "ssm_out": (block.width, inner),
        }

    return shapes


def mamba2(*, alone: bool = False) -> Part:
    """If `alone`, only in blocks that have no feed-forward part either."""

    def shapes(block: Block) -> Shapes:
        if block.attends or (alone and block["feed_forward_length"]):
            return {}
        inner, heads, channels = block["ssm.inner_size"], block["ssm.time_step_rank"], _convolved(block)
        groups = block["ssm.group_count"]
        return {
            "ssm_in": (inner + channels + heads, block.width),
            "ssm_conv1d.weight": Uniform((channels, block["ssm.conv_kernel"]), -0.7, 0.7),
            "ssm_conv1d.bias": (channels,),
            "ssm_dt.bias": Uniform((heads,), -3, 0),
            "ssm_a": Uniform((heads, 1), -1, -0.05),
            "ssm_d": Uniform((heads, 1), 0.5, 1.5),
            "ssm_norm.weight": Uniform((groups, inner // groups), 0.5, 1.5),
            "ssm_out": (block.width, inner),
        }

    return shapes


def short_conv(block: Block) -> Shapes:
    if block.attends:
        return {}
    return {
        "shortconv.in_proj": (3 * block.width, block.width),
        "shortconv.conv.weight": Uniform((block.width, block["shortconv.l_cache"]), -0.7, 0.7),
        "shortconv.out_proj": (block.width, block.width),
    }


def fused_feed_forward(block: Block) -> Shapes:
    inner = block["feed_forward_length"]
    return {"ffn_up": (2 * inner, block.width), "ffn_down": (block.width, inner)}


def feed_forward(*, gated: bool = True, biased: bool = False, shared_gate: bool = False) -> Part:
    """Dense or with experts, as the keys say. Routing has a bias if `biased`, or if they name the sigmoid."""

    def mlp(suffix: str, width: int, inner: int, *stack: int) -> Shapes:
        roles = ("gate", "up") if gated else ("up",)
        found: Shapes = {f"ffn_{role}{suffix}": (*stack, inner, width) for role in roles}
        return found | {f"ffn_down{suffix}": (*stack, width, inner)}

    def shapes(block: Block) -> Shapes:
        width, dense = block.width, block.get("feed_forward_length")
        if not block.has_experts:
            return mlp("", width, dense) if dense else {}
        experts, inner = block["expert_count"], block.get("expert_feed_forward_length", dense)
        latent = block.get("moe_latent_size")
        found = mlp("_exps", latent or width, inner, experts) | {"ffn_gate_inp": (experts, width)}
        if latent:
            found |= {"ffn_latent_down": (latent, width), "ffn_latent_up": (width, latent)}
        if biased or block.get("expert_gating_func") == SIGMOID:
            found["exp_probs_b.bias"] = (experts,)
        if "expert_shared_feed_forward_length" in block.keys or block.get("expert_shared_count"):
            shared = block.get("expert_shared_feed_forward_length", inner)
            found |= mlp("_shexp", width, shared * block.get("expert_shared_count", 1))
        if shared_gate:
            found["ffn_gate_inp_shexp.weight"] = Uniform((width,), -2 / width**0.5, 2 / width**0.5)
        return found

    return shapes


def draft_head(*own_norms: str) -> Part:
    """What a block that drafts further tokens has beside the usual."""

    def shapes(block: Block) -> Shapes:
        found = norms("nextn.enorm", "nextn.hnorm", *own_norms)(block)
        return found | {"nextn.eh_proj": (block.width, 2 * block.width)} if block.drafts else {}

    return shapes
