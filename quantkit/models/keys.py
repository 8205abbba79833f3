"""The keys that an architecture may leave unread. Any other that could shape the logits refuses the file.

The tables hold for every architecture, and are consulted only for keys that it has not read. They follow
llama.cpp's loader and converter, and Ollama's converter.
"""

from collections.abc import Collection

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import matches, refuse_unused
from quantkit.graph import hadamard
from quantkit.models.config import Config

# Beside the architecture's own, llama.cpp reads a model's arithmetic from these.
_OTHER_PREFIXES = ("prism.", "adapter.", "xielu.", "diffusion.", "lilicorr.")
_NOT_MODELS = {"adapter": "a LoRA adapter", "mmproj": "a projector", "imatrix": "an importance matrix"}

_HARMLESS = " ".join(
    [
        # They only describe tensors, and every tensor is checked and used.
        "vocab_size tensor_data_layout attention.head_dim attention.*_lora_rank attention.*_length_mla",
        "expert_feed_forward_length expert_shared_feed_forward_length expert_shared_count",
        "leading_dense_block_count attention.layer_norm_epsilon",
        # They concern outputs other than logits.
        "pooling_type embedding_length_out classifier.* dense_?_feat_* normalize_embeddings",
        # They concern inputs other than text, for which M-RoPE is plain RoPE.
        "vision.* audio.* mm.* n_deepstack_layers deepstack_mapping rope.dimension_sections",
        "rope.mrope_section rope.section_order",
        # A note on how the model was trained. The architectures in which it switches RoPE off read it.
        "rope.scaling.finetuned",
    ]
)
_OF_EXPERTS = "expert_* norm_top_k_prob"
_OF_STATE = "ssm.*"
_OF_WINDOWS = "attention.sliding_window_pattern *_swa"
# When llama.cpp saves a model itself, as llama-finetune does, it writes its defaults for the keys of all
# other architectures too. Of the unread ones, only those that it applies to every model then mean anything.
_ALWAYS_APPLIED = "attention.causal classifier_free_guidance prism.* adapter.*"

_NEUTRAL: dict[str, Collection[object]] = {
    "attention.causal attention.rope_pattern": (True,),
    "use_parallel_residual swin_norm classifier_free_guidance prism.hadamard.tied_output": (False,),
    "*_softcapping swiglu_clamp* attention.clamp_kqv attention.max_alibi_bias": (0,),
    "attention.temperature_scale rope.scaling.alpha rope.scaling.yarn_log_multiplier": (0,),
    "logit_scale embedding_scale residual_scale": (0, 1),  # to llama.cpp, 0 means none
}


def refuse_other_kinds(file: GGUFFile) -> None:
    """Such files may name an architecture, but cannot run."""
    if kind := _NOT_MODELS.get(str(file.metadata.get("general.type"))):
        raise UnsupportedError(
            f"{file.path} is {kind} (general.type is {file.metadata['general.type']}), not a language model. "
            "Give the model itself. An adapter goes with --lora."
        )


def refuse_unread(config: Config) -> None:
    file, prefix = config.file, f"{config.file.architecture}."
    harmless = [_HARMLESS, *hadamard.keys_of(file)]  # `Ops` reads those
    if not config.any_layer_has("ffn_gate_inp.weight"):
        harmless.append(_OF_EXPERTS)
    if not config.any_layer_has("ssm_a"):
        harmless.append(_OF_STATE)
    if prefix + "attention.sliding_window" not in config.read:
        harmless.append(_OF_WINDOWS)
        window = file.metadata.get(prefix + "attention.sliding_window")
        if type(window) is int and not 0 < window < config.context:
            harmless.append("attention.sliding_window")
            config.reach = min(config.reach, window) if window > 0 else config.reach
    unread = [
        key
        for key in file.metadata
        if key.startswith((prefix, *_OTHER_PREFIXES))
        and key not in config.read
        and not matches(key.removeprefix(prefix), " ".join(harmless))
    ]
    if file.metadata.get(prefix + "wkv.head_size") == 0 and config.has(
        "ssm.inner_size"
    ):  # llama.cpp saved it
        unread = [key for key in unread if matches(key.removeprefix(prefix), _ALWAYS_APPLIED)]
    refuse_unused(file, unread, _NEUTRAL, prefix)
