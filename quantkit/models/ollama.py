"""Files in layouts that only Ollama reads. It renames or supplies things that decide their output."""

from fnmatch import filter as matching

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile

_OWN_ARCHITECTURES = ("gptoss", "qwen25vl", "glm4moelite")
# The keys, without their prefix, and the tensors that give such a file away.
_MARKS = {
    "gemma3": "dense.0.weight",  # its EmbeddingGemma
    "gemma4": "blk.0.ffn_gate_inp.per_expert_scale",
    "mistral3": "v.* rope.scaling.beta_fast rope.scaling.mscale_all_dim rope.scaling_beta",
    "laguna": "rope.swa.* blk.0.attn_g.weight",
    "lfm2": "output_norm.weight",
    "qwen3next": "blk.0.ssm_dt",
    **dict.fromkeys(("qwen35", "qwen35moe"), "v.* blk.0.ssm_dt ssm.v_head_reordered"),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), "v.*"),
}


def refuse_ollamas_layouts(file: GGUFFile) -> None:
    name = file.architecture or ""
    found = [name] if name in _OWN_ARCHITECTURES else []
    for mark in _MARKS.get(name, "").split():
        found += matching(file.tensors, mark) + matching(file.metadata, f"{name}.{mark}")
    if found:
        raise UnsupportedError(
            f"{file.path} has Ollama's own layout ({found[0][:80]}), which quantkit does not run. "
            "Use this model's checkpoint, or a GGUF file of it that was made for llama.cpp."
        )
