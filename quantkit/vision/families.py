"""Opens a projector: an mmproj file, or the one inside Ollama's file of Gemma 3."""

import re

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.vision import gemma4, qwen, siglip
from quantkit.vision.keys import Keys
from quantkit.vision.projector import Projector
from quantkit.vision.tensors import view_of

_FAMILIES: dict[str, type[Projector]] = {
    "idefics3": siglip.Idefics3,
    "gemma3": siglip.Gemma3,
    "gemma4v": gemma4.Gemma4,
    "qwen2vl_merger": qwen.Qwen2,
    "qwen2.5vl_merger": qwen.Qwen25,
    "qwen2.5o": qwen.Qwen25,
    "qwen3vl_merger": qwen.Qwen3,
}
_OLLAMA_NAMES = {
    "patch_embedding": "patch_embd",
    "position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm.mm_": "mm.",
}


def projector_in(file: GGUFFile) -> Projector:
    if file.architecture == "gemma3" and "gemma3.vision.block_count" in file.metadata:
        return _ollamas(file)
    if file.architecture != "clip":
        raise UnsupportedError(
            f"{file.path} is not a projector: its architecture is {file.architecture or 'not stated'}. "
            "Give the model's mmproj file."
        )
    kind = file.get("clip.projector_type", str, "") or file.get("clip.vision.projector_type", str, "")
    if kind not in _FAMILIES:
        raise UnsupportedError(
            f"{file.path} is a projector of type {kind[:40] or '(none for images)'}, which quantkit cannot "
            f"run. Use a model whose projector is one of: {', '.join(_FAMILIES)}."
        )
    # Sound is not taken in, so its encoder changes no result.
    view = view_of(file, lambda name: None if name.startswith(("a.", "mm.a.")) else name)
    return _FAMILIES[kind](view, Keys(file))


def _ollamas(file: GGUFFile) -> Projector:
    def rename(name: str) -> str | None:
        if not name.startswith(("v.", "mm.")):
            return None
        return re.sub("|".join(map(re.escape, _OLLAMA_NAMES)), lambda old: _OLLAMA_NAMES[old[0]], name)

    assumed = {
        "vision.projection_dim": file.get("gemma3.embedding_length", int),
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
        "mm.tokens_per_image": 256,
        "use_gelu": True,
    }
    return siglip.Gemma3(view_of(file, rename), Keys(file, "gemma3.", assumed))
