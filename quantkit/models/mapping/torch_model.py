"""What an architecture's torch_config.py gives `quantkit.torch` and `dequant`, from its graph and a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph.rope import Rope
from quantkit.models.decoder import Decoder
from quantkit.reference.formulas import Formula

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Fill:
    """What goes into one of transformers' modules or parameters, if the model has it."""

    tensors: str
    """Without `blk.N.`; for a module, also without `.weight`. Several make one matrix, or the experts."""
    rows: Sequence[range] = ()
    """Where each of the file's rows goes. Conversion took them from there."""
    columns: Sequence[range] = ()
    adjust: Callable[[Floats], Floats] | None = None
    zero_if_absent: bool = False
    activation: Formula | None = None
    """Of experts, if it is not the usual one."""


Fills = dict[str, Fill]


@dataclass(frozen=True)
class TorchModel:
    model_type: str
    arguments: Mapping[str, Any]
    """Of its configuration."""
    layer: Fills
    """By their paths in a layer."""
    rotations: Mapping[str, Rope]
    """By the prefix of their names in the rotary module."""
    body: Fills = field(
        default_factory=lambda: {"embed_tokens": Fill("token_embd"), "norm": Fill("output_norm")}
    )
    embedding_scale: float = 1.0
    other_embedding_scales: Mapping[str, float] = field(default_factory=dict)
    """By their paths in `body`."""
    rope_arguments: dict[str, Any] = field(default_factory=dict)
    """What only this model type has among the `rope_parameters` of a config.json."""

    def but(self, arguments: Mapping[str, Any], layer: Fills | None = None) -> "TorchModel":
        return replace(self, arguments={**self.arguments, **arguments}, layer=self.layer | (layer or {}))

    def with_centred_norms(self, *paths: str) -> "TorchModel":
        """These norms, and the last, add one to their weights. A GGUF file holds them with it added."""

        def centred(fills: Fills, paths: Sequence[str]) -> Fills:
            return fills | {path: replace(fills[path], adjust=lambda values: values - 1) for path in paths}

        return replace(self, layer=centred(self.layer, paths), body=centred(self.body, ["norm"]))


def usual_model(
    file: GGUFFile,
    model: Decoder,
    model_type: str,
    *,
    any_heads: bool = False,
    one_part_each: bool = False,
    any_sizes: bool = False,
) -> TorchModel:
    """`any_heads` is for a model type that can rotate part of a head.

    `one_part_each` is for one whose layers have either a mixer or a feed-forward part. With
    `any_sizes`, the caller states the sizes that differ by layer.
    """
    is_whole = not model.has_rope or 2 * len(model.rope.frequencies) == model.key_size
    if not any_heads and not (is_whole and model.key_size == model.value_size):
        raise unsupported(file, "partly rotated heads, or keys and values of different sizes")
    layers = range(model.layer_count)
    attending = [index for index in layers if model.kv_heads[index]]
    dense = [index for index in layers if model.ffn_widths[index]]
    sizes = [{counts[index] for index in attending} for counts in (model.heads, model.kv_heads)]
    sizes += [{model.ffn_widths[index] for index in dense}]
    is_idle = any(not model.kv_heads[index] and index not in model.recurrent_layers for index in layers)
    is_bare = any(index not in dense and not model.mixture_of(index) for index in layers)
    is_uneven = not any_sizes and any(len(found) > 1 for found in sizes)
    if is_uneven or ((is_idle or is_bare) and not one_part_each):
        raise unsupported(file, "layers of different sizes")
    heads, kv_heads, hidden = (max(found, default=1) for found in sizes)
    arguments = {
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "intermediate_size": hidden,
        "num_hidden_layers": model.layer_count,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": model.key_size,
        "max_position_embeddings": stated_key(file, "context_length"),
        "rms_norm_eps": model.epsilon,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    layer = {
        "input_layernorm": Fill("attn_norm"),
        "post_attention_layernorm": Fill(model.ffn_norm),
        "self_attn.q_proj": Fill("attn_q", _pairs(model, heads)),
        "self_attn.k_proj": Fill("attn_k", _pairs(model, kv_heads)),
        "self_attn.v_proj": Fill("attn_v"),
        "self_attn.o_proj": Fill("attn_output"),
        **{f"self_attn.{role}_norm": Fill(f"attn_{role}_norm") for role in "qk"},
        **mlp_fills("mlp"),
        "mlp.gate": Fill("ffn_gate_inp"),
        "mlp.experts": GATED_EXPERTS,
    }
    return TorchModel(model_type, arguments, layer, {"": model.rope} if model.has_rope else {})


GATED_EXPERTS = Fill("ffn_gate_exps ffn_up_exps ffn_down_exps")

FOUR_NORMS = {
    "input_layernorm": Fill("attn_norm"),
    "post_attention_layernorm": Fill("post_attention_norm"),
    "pre_feedforward_layernorm": Fill("ffn_norm"),
    "post_feedforward_layernorm": Fill("post_ffw_norm"),
}


def with_windows(built: TorchModel, model: Decoder, *, one_rope: bool = False) -> TorchModel:
    """For a model type with windowed layers. Unless it has `one_rope`, each kind of layer has its own."""
    blocks = [model.rope_and_window(index) for index in range(model.layer_count)]
    kinds = ["sliding_attention" if window else "full_attention" for _, window in blocks]
    size = max(window or 0 for _, window in blocks) or built.arguments["max_position_embeddings"]
    built = built.but({"layer_types": kinds, "sliding_window": size})
    if one_rope:
        return built
    return replace(built, rotations={f"{kind}_": rope for kind, (rope, _) in zip(kinds, blocks, strict=True)})


def require_one_rope(file: GGUFFile, model: Decoder) -> None:
    if model.windows and not np.array_equal(model.windows.rope.frequencies, model.rope.frequencies):
        raise unsupported(file, "another RoPE in its windowed layers")


def deepseek_routing(file: GGUFFile, model: Decoder) -> tuple[dict[str, Any], Fills]:
    """The arguments and the further tensors of a model type that routes as DeepSeek V3 does."""
    mixture = model.mixture
    if not mixture or not mixture.router.sigmoid or not mixture.shared_width:
        raise unsupported(file, "a kind of expert layer")
    arguments = {"num_experts_per_tok": mixture.router.used, "moe_intermediate_size": mixture.width}
    bias = {"mlp.gate.e_score_correction_bias": Fill("exp_probs_b.bias")}
    return arguments, bias | mlp_fills("mlp.shared_experts", "_shexp")


def _pairs(model: Decoder, heads: int) -> list[range]:
    """Some files have each rotated pair side by side, and transformers half a head apart."""
    size = model.key_size
    if model.rope.neox or model.rope.last or size % 2:
        return []
    firsts = range(0, heads * size, size)
    return [range(first + pair, first + size, size // 2) for first in firsts for pair in range(size // 2)]


def mlp_fills(module: str, suffix: str = "") -> Fills:
    return {f"{module}.{role}_proj": Fill(f"ffn_{role}{suffix}") for role in ("gate", "up", "down")}


def mamba2_fills(module: str) -> Fills:
    return {
        f"{module}.in_proj": Fill("ssm_in"),
        f"{module}.conv1d": Fill("ssm_conv1d"),
        f"{module}.dt_bias": Fill("ssm_dt.bias"),
        f"{module}.A_log": Fill("ssm_a", adjust=decay_logarithm),
        f"{module}.D": Fill("ssm_d"),
        f"{module}.norm": Fill("ssm_norm"),
        f"{module}.out_proj": Fill("ssm_out"),
    }


def decay_logarithm(rate: Floats) -> Floats:
    with np.errstate(divide="ignore"):  # a head that never forgets
        return np.log(-rate)


def plain_experts(
    file: GGUFFile, model: Decoder, count_key: str, *, always_normalises: bool = True
) -> dict[str, Any]:
    """The arguments of a model type that routes as Mixtral does."""
    assert model.mixture
    router = model.mixture.router
    if router.scale != 1 or router.groups > 1 or (always_normalises and not router.normalise):
        raise unsupported(file, "a kind of expert layer")
    return {count_key: router.experts, "num_experts_per_tok": router.used}


def layer_types(model: Decoder, recurrent: str = "linear_attention") -> list[str]:
    return [
        recurrent if index in model.recurrent_layers else "full_attention"
        for index in range(model.layer_count)
    ]


def stated_key(file: GGUFFile, name: str, default: Any = None) -> Any:
    return file.metadata.get(f"{file.architecture}.{name}") or default


def unsupported(file: GGUFFile, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file.path} has {what}, for which transformers has no model. Use quantkit.load."
    )
