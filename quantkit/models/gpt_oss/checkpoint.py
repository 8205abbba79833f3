"""gpt-oss, with its experts in MXFP4 as published, or unquantized."""

from collections.abc import Collection

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.gpt_oss.graph import LIMIT, SLOPE
from quantkit.models.mapping.decoder import add_alternating_windows, read_decoder
from quantkit.models.mapping.experts import add_experts
from quantkit.models.mapping.rope import RAMP, add_rope
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Part, Presence, Slot, TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    config.require_neutral({"swiglu_limit": (LIMIT,), "swiglu_alpha": (SLOPE,), "attention_bias": (True,)})
    model = read_decoder(config, handles=("num_local_experts", "sliding_window"))
    model.add_to(writer)
    if not config.values.keys() & {"rope_parameters", "rope_scaling"}:
        config = config.changed({"rope_scaling": _YARN})
    add_rope(config, writer, model.key_size, handles=RAMP)
    add_alternating_windows(config, writer)
    experts = add_experts(config, writer, "num_experts", "intermediate_size")
    writer.add_expert_feed_forward_length(experts.hidden)
    count, width, hidden, is_packed = (
        experts.count,
        model.width,
        model.hidden,
        config.values["packed_experts"],
    )

    def stack(name: str, rows: int, columns: int, first: int = 0, step: int = 1) -> Slot:
        """The rows of gate and up take turns. Unpacked, each matrix is stored transposed."""
        name, every = f"mlp.experts.{name}_proj", step * rows
        source = Part(name, (count, columns, every), first, True, step, of_columns=True)
        if is_packed:
            source = Part(f"{name}_blocks", (count, every, columns), first, step=step)
        bias = Slot((count, rows), Part(f"{name}_bias", (count, every), first, step=step, of_columns=True))
        return Slot(
            (count, rows, columns), source, stored="MXFP4" if is_packed else "F32", beside={"bias": bias}
        )

    block = model.norms_around_attention() | model.attention(Presence.REQUIRED, Presence.REQUIRED)
    block |= {
        MODEL_TENSOR.ATTN_SINKS: Slot((model.heads,), "self_attn.sinks"),
        MODEL_TENSOR.FFN_GATE_INP: Slot((count, width), "mlp.router.weight", bias=Presence.REQUIRED),
        MODEL_TENSOR.FFN_GATE_EXP: stack("gate_up", hidden, width, 0, 2),
        MODEL_TENSOR.FFN_UP_EXP: stack("gate_up", hidden, width, 1, 2),
        MODEL_TENSOR.FFN_DOWN_EXP: stack("down", width, hidden),
    }
    return TensorMap(model.blocks, model.vocab_size, model.outer(), lambda _: block)


def _packing(names: Collection[str]) -> dict[str, bool]:
    return {"packed_experts": any(name.endswith("_proj_blocks") for name in names)}


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
    "packed_experts": True,
}
FAMILIES = [Family(("GptOssForCausalLM",), ("gpt_oss",), _describe, _DEFAULTS, shown_by=_packing)]
