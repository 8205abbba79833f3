"""Where each family's checkpoints have the tensors of their image encoder."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from quantkit.convert.projectors.layout import Layout
from quantkit.vision.gemma4 import CAUSAL_WIDTHS

_HALVES = [0.5] * 3
_CLIP_MEAN, _CLIP_DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_USUAL_NAMES = {"width": "hidden_size", "blocks": "num_hidden_layers", "heads": "num_attention_heads"}


def _siglip(layout: Layout, kind: str, tower: str) -> int:
    """Gives the patches on a side of a tile."""
    vision = layout.vision
    inner, size = vision.get("intermediate_size", int), vision.get("image_size", int)
    layout.add_sizes(kind, **_USUAL_NAMES, inner=inner, size=size)
    layout.add_arithmetic("hidden_act", vision.get("layer_norm_eps", float, 1e-6))
    width, patch, side = layout.width, layout.patch, size // layout.patch
    layout.module("v.patch_embd", f"{tower}embeddings.patch_embedding", width, 3, patch, patch)
    layout.module("v.position_embd", f"{tower}embeddings.position_embedding", side**2, width, bias=False)
    for index in range(layout.blocks):
        name, source = f"v.blk.{index}.", f"{tower}encoder.layers.{index}."
        for role in ("q", "k", "v", "out"):
            layout.module(f"{name}attn_{role}", f"{source}self_attn.{role}_proj", width, width)
        for number in (1, 2):
            layout.module(f"{name}ln{number}", f"{source}layer_norm{number}", width)
        layout.module(f"{name}ffn_up", f"{source}mlp.fc1", inner, width)
        layout.module(f"{name}ffn_down", f"{source}mlp.fc2", width, inner)
    layout.module("v.post_ln", f"{tower}post_layernorm", width)
    return side


def _idefics3(layout: Layout) -> None:
    _siglip(layout, "idefics3", "vision_model.")
    processor, size = layout.processor, layout.vision.get("image_size", int)
    merge = layout.config.get("scale_factor", int, 2)
    processor.require_neutral({"max_image_size": ({"longest_edge": size},)})
    layout.add_colours(_HALVES, _HALVES, "lanczos")
    layout.add(preproc_image_size=processor.section("size").get("longest_edge", int, 4 * 364))
    layout.add(**{"projector.scale_factor": merge})
    if not processor.get("do_image_splitting", bool, True):
        layout.add(preproc_max_tiles=1)
    shape = layout.text_width, layout.width * merge**2
    layout.module("mm.model.fc", "connector.modality_projection.proj", *shape, bias=False)


def _gemma3(layout: Layout) -> None:
    side, size = _siglip(layout, "gemma3", "vision_tower."), layout.vision.get("image_size", int)
    layout.processor.require_neutral(
        {"do_pan_and_scan": (False,), "size": ({"height": size, "width": size},)}
    )
    layout.add_colours(_HALVES, _HALVES, "bilinear")
    tokens = layout.config.get("mm_tokens_per_image", int, 256)
    layout.add(**{"projector.scale_factor": side // math.isqrt(tokens)})
    source, width = "multi_modal_projector.mm_", layout.width
    layout.take("mm.input_projection.weight", f"{source}input_projection_weight", width, layout.text_width)
    layout.take("mm.soft_emb_norm.weight", f"{source}soft_emb_norm.weight", width, adjust=lambda x: x + 1)


def _gemma4(layout: Layout) -> None:
    vision, inner = layout.vision, layout.vision.get("intermediate_size", int)
    vision.require_neutral({"hidden_activation": ("gelu_pytorch_tanh",), "attention_bias": (False,)})
    layout.add_sizes("gemma4v", **_USUAL_NAMES, inner=inner, size=224)  # the size is required, and unused
    layout.add_arithmetic("hidden_activation", vision.get("rms_norm_eps", float, 1e-6))
    layout.add_colours([0.0] * 3, [1.0] * 3, "bicubic")
    layout.require_rope(100)
    width, patch, merge = layout.width, layout.patch, vision.get("pooling_kernel_size", int, 3)
    head_size, kv_heads = vision.get("head_dim", int, 64), vision.get("num_key_value_heads", int, 12)
    layout.processor.require_neutral({"patch_size": (patch,), "pooling_kernel_size": (merge,)})
    layout.add(**{"attention.head_dim": head_size, "attention.head_count_kv": kv_heads})
    layout.add(**{"projector.scale_factor": merge})
    layout.add(image_max_pixels=layout.processor.get("max_soft_tokens", int, 280) * (patch * merge) ** 2)
    is_causal = layout.config.section("text_config").values.get("use_bidirectional_attention") != "vision"
    if is_causal != (layout.text_width in CAUSAL_WIDTHS):
        layout.writer.add_bool("clip.vision.causal_tokens", is_causal)

    source, table = (
        "vision_tower.patch_embedder.",
        (2, vision.get("position_embedding_size", int, 10240), width),
    )
    layout.take("v.position_embd.weight", f"{source}position_embedding_table", *table)
    layout.take(
        "v.patch_embd.weight",
        f"{source}input_proj.weight",
        *(width, 3 * patch**2),
        adjust=lambda x: x.reshape(width, patch, patch, 3).transpose(0, 3, 1, 2),
    )
    queries, keys = vision.get("num_attention_heads", int) * head_size, kv_heads * head_size
    for index in range(layout.blocks):
        _gemma4_block(layout, index, queries, keys, head_size)
    for role in ("std_bias", "std_scale") if vision.get("standardize", bool, False) else ():
        layout.take(f"v.{role}", f"vision_tower.{role}", width)
    shape = layout.text_width, width
    layout.module("mm.input_projection", "embed_vision.embedding_projection", *shape, bias=False)


def _gemma4_block(layout: Layout, index: int, queries: int, keys: int, head_size: int) -> None:
    name, source = f"v.blk.{index}.", f"vision_tower.encoder.layers.{index}."
    width, inner = layout.width, layout.vision.get("intermediate_size", int)
    is_clipped = layout.vision.get("use_clipped_linears", bool, False)
    for role, (module, *shape) in {
        "attn_q": ("self_attn.q", queries, width),
        "attn_k": ("self_attn.k", keys, width),
        "attn_v": ("self_attn.v", keys, width),
        "attn_out": ("self_attn.o", width, queries),
        "ffn_gate": ("mlp.gate", inner, width),
        "ffn_up": ("mlp.up", inner, width),
        "ffn_down": ("mlp.down", width, inner),
    }.items():
        layout.module(name + role, f"{source}{module}_proj.linear", *shape, bias=False)
        for limit in ("input_min", "input_max", "output_min", "output_max") if is_clipped else ():
            layout.take(f"{name}{role}.{limit}", f"{source}{module}_proj.{limit}", adjust=np.atleast_1d)
    for role, (module, size) in {
        "ln1": ("input_layernorm", width),
        "ln2": ("pre_feedforward_layernorm", width),
        "attn_post_norm": ("post_attention_layernorm", width),
        "ffn_post_norm": ("post_feedforward_layernorm", width),
        "attn_q_norm": ("self_attn.q_norm", head_size),
        "attn_k_norm": ("self_attn.k_norm", head_size),
    }.items():
        layout.module(name + role, source + module, size, bias=False)


def _qwen(layout: Layout, kind: str, width_key: str, inner: int, size: int, mlp: Mapping[str, str]) -> int:
    """Gives the merger's width. `mlp` has the modules for each role. The gated one comes with RMS norms."""
    vision, processor = layout.vision, layout.processor
    layout.add_sizes(kind, width=width_key, blocks="depth", heads="num_heads", inner=inner, size=size)
    layout.add_arithmetic("hidden_act", 1e-6)
    layout.add_colours(_CLIP_MEAN, _CLIP_DEVIATION, "bicubic")
    layout.require_rope(10000)
    width, patch, merge = layout.width, layout.patch, vision.get("spatial_merge_size", int, 2)
    vision.require_neutral({"temporal_patch_size": (2,)})
    processor.require_neutral({"patch_size": (patch,), "merge_size": (merge,), "temporal_patch_size": (2,)})
    limits = processor.section("size")
    for end, edge, usual in (("min", "shortest_edge", 56 * 56), ("max", "longest_edge", 28 * 28 * 1280)):
        pixels = processor.get(f"{end}_pixels", int, limits.get(edge, int, usual))
        layout.add(**{f"image_{end}_pixels": pixels})
    layout.add(spatial_merge_size=merge)

    for frame, name in enumerate(["v.patch_embd.weight", "v.patch_embd.weight.1"]):
        shape, pick = (width, 3, 2, patch, patch), itemgetter(np.s_[:, :, frame])
        layout.take(name, "visual.patch_embed.proj.weight", *shape, adjust=pick)
    for index in range(layout.blocks):
        name, source = f"v.blk.{index}.", f"visual.blocks.{index}."
        for number in (1, 2):
            layout.module(f"{name}ln{number}", f"{source}norm{number}", width, bias="gate" not in mlp)
        _qwen_qkv(layout, f"{name}attn_", f"{source}attn.qkv", is_fused=kind == "qwen3vl_merger")
        layout.module(f"{name}attn_out", f"{source}attn.proj", width, width)
        for role, module in mlp.items():
            sizes = (width, inner) if role == "down" else (inner, width)
            layout.module(f"{name}ffn_{role}", f"{source}mlp.{module}", *sizes)
    return width * merge**2


def _qwen_qkv(layout: Layout, name: str, source: str, *, is_fused: bool) -> None:
    width = layout.width
    if is_fused:
        layout.module(f"{name}qkv", source, 3 * width, width)
        return
    for number, role in enumerate("qkv"):
        pick = itemgetter(slice(number * width, (number + 1) * width))
        layout.take(f"{name}{role}.weight", f"{source}.weight", 3 * width, width, adjust=pick)
        layout.take(f"{name}{role}.bias", f"{source}.bias", 3 * width, adjust=pick)


def _qwen2_merger(layout: Layout, merged: int, *, has_bias: bool) -> None:
    layout.module("v.post_ln", "visual.merger.ln_q", layout.width, bias=has_bias)
    layout.module("mm.0", "visual.merger.mlp.0", merged, merged)
    layout.module("mm.2", "visual.merger.mlp.2", layout.text_width, merged)


def _qwen2(layout: Layout) -> None:
    inner = int(layout.vision.get("embed_dim", int) * layout.vision.get("mlp_ratio", float, 4.0))
    merged = _qwen(layout, "qwen2vl_merger", "embed_dim", inner, 560, {"up": "fc1", "down": "fc2"})
    _qwen2_merger(layout, merged, has_bias=True)


def _qwen25(layout: Layout) -> None:
    vision, mlp = layout.vision, {role: f"{role}_proj" for role in ("gate", "up", "down")}
    merged = _qwen(layout, "qwen2.5vl_merger", "hidden_size", vision.get("intermediate_size", int), 560, mlp)
    _qwen2_merger(layout, merged, has_bias=False)
    full = _block_numbers(layout, "fullatt_block_indexes", [7, 15, 23, 31])
    period = full[0] + 1 if full else layout.blocks + 1
    if full != list(range(period - 1, layout.blocks, period)):
        raise vision.unsupported("fullatt_block_indexes that do not come at even steps")
    layout.add(n_wa_pattern=period, window_size=vision.get("window_size", int, 112))


def _qwen3(layout: Layout) -> None:
    vision, mlp = layout.vision, {"up": "linear_fc1", "down": "linear_fc2"}
    side, inner = math.isqrt(vision.get("num_position_embeddings", int)), vision.get("intermediate_size", int)
    merged = _qwen(layout, "qwen3vl_merger", "hidden_size", inner, side * vision.get("patch_size", int), mlp)
    layout.take("v.patch_embd.bias", "visual.patch_embed.proj.bias", layout.width)
    layout.module("v.position_embd", "visual.pos_embed", side**2, layout.width, bias=False)
    deepstack = _block_numbers(layout, "deepstack_visual_indexes", [])
    layout.writer.add_array("clip.vision.is_deepstack_layers", [n in deepstack for n in range(layout.blocks)])

    def merger(source: str, norm_width: int, norm: str, up: str, down: str) -> None:
        layout.module(norm, f"visual.{source}.norm", norm_width)
        layout.module(up, f"visual.{source}.linear_fc1", merged, merged)
        layout.module(down, f"visual.{source}.linear_fc2", layout.text_width, merged)

    merger("merger", layout.width, "v.post_ln", "mm.0", "mm.2")
    for number, index in enumerate(deepstack):
        names = (f"v.deepstack.{index}.{role}" for role in ("norm", "fc1", "fc2"))
        merger(f"deepstack_merger_list.{number}", merged, *names)


def _block_numbers(layout: Layout, key: str, default: list[int]) -> list[int]:
    numbers = layout.vision.get(key, list, default)
    if numbers != [index for index in range(layout.blocks) if index in numbers]:
        raise layout.vision.damaged(f"{key!r} should list some of the encoder's layers, in order")
    return list(map(int, numbers))


class Family(NamedTuple):
    describe: Callable[[Layout], None]
    modules: tuple[str, ...]
    """How the names of its tensors start."""
    defaults: Mapping[str, object]


_SIGLIP = {
    "num_hidden_layers": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
}
_IDEFICS3 = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_GEMMA3 = _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_GEMMA4 = _GEMMA3 | {"num_hidden_layers": 16, "hidden_activation": "gelu_pytorch_tanh"}
_QWEN2 = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "patch_size": 14, "hidden_act": "quick_gelu"}
_QWEN25 = _QWEN2 | {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"}
_QWEN35 = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16},
    **{"num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"},
}
_QWEN3 = _QWEN35 | {"deepstack_visual_indexes": [8, 16, 24]}
FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), Family(_idefics3, ("vision_model.", "connector."), _IDEFICS3)),
    "gemma3": Family(_gemma3, ("vision_tower.", "multi_modal_projector."), _GEMMA3),
    "gemma4": Family(_gemma4, ("vision_tower.", "embed_vision."), _GEMMA4),
    "qwen2_vl": Family(_qwen2, ("visual.",), _QWEN2),
    "qwen2_5_vl": Family(_qwen25, ("visual.",), _QWEN25),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Family(_qwen3, ("visual.",), _QWEN3)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Family(_qwen3, ("visual.",), _QWEN35)),
}
"""By `model_type`."""
