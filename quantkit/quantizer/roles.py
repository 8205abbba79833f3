"""What a tensor does in its model, and where it stands: all that a recipe's rules may ask."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from quantkit.format import GGUFFile, Tensor


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    """Makes the logits: `output.weight`, or the embedding if there is none."""
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    """Also the fused matrices that hold the values."""
    ATTENTION_OUTPUT = auto()
    UP = auto()
    GATE = auto()
    DOWN = auto()
    OTHER = auto()


_OUTPUT = "output.weight"
_ROLE_NAMES = {
    Role.HEAD: r"^output\.weight$",
    Role.EMBEDDING: r"^(per_layer_)?token_embd\.weight$",
    Role.VALUE: r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    Role.KEY: r"attn_k\.weight",
    Role.QUERY: r"attn_q\.weight",
    Role.ATTENTION_OUTPUT: r"attn_output\.weight",
    Role.UP: "ffn_up",
    Role.GATE: "ffn_gate",
    Role.DOWN: "ffn_down",
    Role.OTHER: "",
}

# Matrices that are tiny, steer a discrete choice or follow pooling, or that ggml reads only as floats.
_KEPT = re.compile(
    r"""(_norm | ffn_gate_inp | ffn_gate_tid2eid | engram_gate | attn_rel_b | indexer\.[kq]_proj)\.weight
    | ^(position_embd | token_types | cls | cls\.output | dense_[23])\.weight
    | altup | laurel | per_layer_model_proj
    | ssm_conv1d | shortconv\.conv\.weight | conv2d_spatial\.weight | conv_dw
    | time_mix_(first | [wva][012] | g[12] | decay_w[12] | lerp_fused)\.weight
    | \.(position_embd | rel_pos | patch_embd | patch_merger) | sam\.(pos_embd | neck\. | net_)
    | ^a\.(conv1d | gen\.wav\.quant)\. | a\.rvq\.codebook | mm\.a\.code_embd""",
    re.VERBOSE,
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_KEPT_BY_ARCHITECTURE = {
    "deepseek4": "hc_|_compressor_ape",
    "qwen4exp": "output_hc_|ple_conv1d",
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"),
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": "^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}


@dataclass(frozen=True)
class Traits:
    """Of the whole model. A count that the file does not state is 0."""

    architecture: str
    blocks: int
    experts: int
    heads_per_kv_head: int

    @classmethod
    def of(cls, file: GGUFFile) -> "Traits":
        heads, kv_heads = _heads(file, 0)
        sharing = heads // kv_heads if kv_heads else 0
        return cls(
            file.architecture or "", _count(file, "block_count"), _count(file, "expert_count"), sharing
        )


def _count(file: GGUFFile, key: str, block: int = 0, default: int = 0) -> int:
    value = file.metadata.get(f"{file.architecture}.{key}")
    value = value[block] if isinstance(value, list) and block < len(value) else value
    return value if isinstance(value, int) else default


def _heads(file: GGUFFile, block: int) -> tuple[int, int]:
    heads = _count(file, "attention.head_count", block)
    return heads, _count(file, "attention.head_count_kv", block, heads)


@dataclass(frozen=True)
class ValueRows:
    """The rows of a matrix that make a block's attention values."""

    name: str
    rows: range
    head_size: int
    group: int
    """Query heads for each KV head."""


def value_rows(file: GGUFFile, block: int) -> ValueRows | None:
    """None unless the block's attention is of the usual kind: V alone, or last in a fused matrix."""
    (heads, kv_heads), output = _heads(file, block), file.tensors.get(f"blk.{block}.attn_output.weight")
    if not output or len(output.shape) != 2 or min(heads, kv_heads) <= 0:
        return None
    if heads % kv_heads or output.shape[-1] % heads:
        return None
    size = output.shape[-1] // heads
    for role, count in (("attn_v", kv_heads), ("attn_qkv", heads + 2 * kv_heads)):
        tensor = file.tensors.get(f"blk.{block}.{role}.weight")
        if tensor and tensor.shape[:-1] == (count * size,):
            return ValueRows(
                tensor.name, range((count - kv_heads) * size, count * size), size, heads // kv_heads
            )
    return None


@dataclass(frozen=True)
class Place:
    model: Traits
    name: str
    role: Role
    rank: int
    """How many tensors of its role come before it. A layer with shared experts has two of some."""
    layer: int
    layers: int
    """Values count only the layers that have attention."""
    has_importance: bool


def block_of(name: str) -> int:
    """-1 outside the blocks."""
    return int(match[1]) if (match := re.match(r"blk\.([0-9]{1,9})\.", name)) else -1


def places(file: GGUFFile, has_importance: bool) -> dict[str, Place]:
    """Of the tensors that may be quantized."""
    model, is_tied = Traits.of(file), _OUTPUT not in file.tensors
    names = [name for name, tensor in file.tensors.items() if _is_weight_matrix(tensor, model.architecture)]
    roles = {name: _role(name, is_tied) for name in sorted(names, key=lambda name: (block_of(name), name))}
    values = list(roles.values()).count(Role.VALUE)
    seen: Counter[Role] = Counter()
    found = {}
    for name, role in roles.items():
        rank = seen[role]
        seen[role] += 1
        if role is Role.VALUE:
            layer, layers = rank, values
        else:
            layer, layers = block_of(name) if model.experts > 1 else rank, model.blocks
        found[name] = Place(model, name, role, rank, layer, layers, has_importance)
    return found


def _role(name: str, is_tied: bool) -> Role:
    role = next(role for role, pattern in _ROLE_NAMES.items() if re.search(pattern, name))
    return Role.HEAD if role is Role.EMBEDDING and is_tied else role


def _is_weight_matrix(tensor: Tensor, architecture: str) -> bool:
    also_kept = _KEPT_BY_ARCHITECTURE.get(architecture)
    return (
        tensor.name.endswith("weight")
        and tensor.size > 0
        and math.prod(tensor.shape[:-1]) > 1
        and tensor.ggml_type.layout.kind != "i"
        and not _KEPT.search(tensor.name)
        # Ollama's files hold their image encoder too.
        and not (architecture != "clip" and tensor.name.startswith(("v.", "mm.")))
        and not (also_kept and re.search(also_kept, tensor.name))
    )
