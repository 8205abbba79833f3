"""The configurations of tiny models that see, and a picture to show them."""

import math

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

from quantkit.convert.checkpoint import Checkpoint
from quantkit.convert.projectors.conversion import ProjectorConversion
from quantkit.models.mapping.slots import Presence
from quantkit.runtime.images.parts import with_images
from tests.convert.checkpoints import added_token, byte_level_tokenizer, write_json

MARKERS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|image>", "<|image|>", "<image|>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
]
_FIRST = len(byte_level_tokenizer()["model"]["vocab"]) + 1
IDS = {marker: _FIRST + index for index, marker in enumerate(MARKERS)}

_TEXT = {
    **{"vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024},
    **{
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 0,
    },
}
_VISION = {"hidden_size": 32, "intermediate_size": 44, "patch_size": 4}
_SIGLIP = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_QWEN = _VISION | {"depth": 4, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_QWEN_IDS = {"image_token_id": IDS["<|image_pad|>"], "vision_start_token_id": IDS["<|vision_start|>"]}
_QWEN_SIZES = {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 2560}}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_GEMMA4 = _SIGLIP | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 64}
_GEMMA4_TEXT = _WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 288}


def _rope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections), **more}
    return {"rope_parameters": rope}


def _family(model_type, written, text, vision, processor, **outer):
    config = {"model_type": model_type, "text_config": _TEXT | text, "vision_config": vision, **outer}
    return config | {"tie_word_embeddings": True}, processor, written


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    **_rope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5),
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_PAD = "<|vision_start|><|image_pad|><|vision_end|>"
FAMILIES = {
    "smolvlm": _family(
        "idefics3",
        "<image>",
        {"model_type": "llama"},
        _SIGLIP,
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        scale_factor=4,
        image_token_id=IDS["<image>"],
    ),
    "gemma3": _family(
        "gemma3",
        "<start_of_image>",
        _WINDOWS | {"query_pre_attn_scalar": 16},
        _SIGLIP | {"vision_use_head": False},
        {"size": {"height": 32, "width": 32}},
        mm_tokens_per_image=16,
        image_token_index=IDS["<image_soft_token>"],
    ),
    "gemma4": _family(
        "gemma4",
        "<|image|>",
        _GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA4 | {"standardize": True},
        {"patch_size": 4, "max_soft_tokens": 70},
        image_token_id=IDS["<|image|>"],
    ),
    "gemma4-edge": _family(
        "gemma4",
        "<|image|>",
        _GEMMA4_TEXT | {"hidden_size_per_layer_input": 16},
        _GEMMA4 | {"use_clipped_linears": True},
        {"patch_size": 4, "max_soft_tokens": 70},
        image_token_id=IDS["<|image|>"],
    ),
    "qwen2vl": _family(
        "qwen2_vl",
        _PAD,
        _rope(2, 3, 3),
        {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 64, "patch_size": 4, "mlp_ratio": 2},
        _QWEN_SIZES,
        **_QWEN_IDS,
    ),
    "qwen2.5vl": _family(
        "qwen2_5_vl",
        _PAD,
        _rope(2, 3, 3),
        _QWEN | {"window_size": 24, "fullatt_block_indexes": [1, 3]},
        _QWEN_SIZES,
        **_QWEN_IDS,
    ),
    "qwen3vl": _family(
        "qwen3_vl",
        _PAD,
        _rope(3, 3, 2, mrope_interleaved=True),
        _QWEN3 | {"deepstack_visual_indexes": [0, 2]},
        _QWEN_SIZES | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        **_QWEN_IDS,
    ),
    "qwen3vl-experts": _family(
        "qwen3_vl_moe",
        _PAD,
        _rope(3, 3, 2, mrope_interleaved=True) | _EXPERTS,
        _QWEN3 | {"deepstack_visual_indexes": [0, 2]},
        _QWEN_SIZES,
        **_QWEN_IDS,
    ),
    "qwen3.5": _family("qwen3_5", _PAD, _DELTA_NET, _QWEN3, _QWEN_SIZES, **_QWEN_IDS),
    "qwen3.5-experts": _family(
        "qwen3_5_moe",
        _PAD,
        _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN3,
        _QWEN_SIZES,
        **_QWEN_IDS,
    ),
}
"""For each, config.json, preprocessor_config.json, and what its template writes for an image."""


def template(written):
    return (
        "{% for m in messages %}<|turn|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ 'WRITTEN' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{% endfor %}<|turn|>"
    ).replace("WRITTEN", written)


def write_small_files(folder, name):
    """All but config.json."""
    _, processor, written = FAMILIES[name]
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"] += [added_token(number, marker) for marker, number in IDS.items()]
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": template(written)})
    write_json(folder / "preprocessor_config.json", processor)


def noise(width, height, seed=0):
    """Unlike a drawing, it shows any patch that is out of place."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def drawing():
    picture = Image.new("RGB", (480, 320), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((40, 70, 220, 250), "red")
    pen.rectangle((270, 80, 430, 240), "blue")
    return picture


def asking(*parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": content}]


def write_seeing(folder, name):
    """A checkpoint with random weights wherever conversion looks for some. tests/torch has transformers'."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", FAMILIES[name][0])
    write_small_files(folder, name)
    checkpoint, shapes = Checkpoint(folder, name), {}
    for _, prefix, slot in checkpoint._layout.slots():
        if slot.presence is not Presence.UNLIKELY:
            source = slot.source[0] if isinstance(slot.source, tuple) else slot.source
            shapes[prefix + source] = slot.source_shape or slot.shape
    shapes |= {
        one.source: one.source_shape for one in ProjectorConversion(checkpoint)._layout.tensors.values()
    }
    rng = np.random.default_rng(0)

    def values(key, shape):
        if len(shape) > 1:
            return rng.normal(0, math.prod(shape[1:]) ** -0.5, shape)
        return rng.normal(-2 if key.endswith("_min") else 0 if "bias" in key else 1, 0.2, shape)

    save_file(
        {key: np.asarray(values(key, s), np.float32) for key, s in shapes.items()},
        folder / "model.safetensors",
    )
    return folder


def prompt_of(model, messages):
    return model._template.encode(with_images(messages, model._engine))
