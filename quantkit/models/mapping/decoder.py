"""What all the architectures share: their sizes, attention and dense feed-forward layers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.config import MAX_LAYERS
from quantkit.models.mapping.rope import GLOBAL, LOCAL
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Presence, Slot, Slots

_Kind = TypeVar("_Kind")
Neutral = dict[str, tuple[object, ...]]
# Settings that change the computation and that most architectures cannot hold, with their harmless values.
_NEUTRAL: Neutral = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "no_rope_layers": ([],),
    "use_qk_norm": (False,),
    "clip_qkv": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "num_local_experts": (0,),
}
NO_BIASES: Neutral = {"attention_bias": (False,), "mlp_bias": (False,)}
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Decoder:
    blocks: int
    context: int
    vocab_size: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    epsilon: float
    is_tied: bool | None
    """None if config.json does not say."""

    def add_to(
        self,
        writer: GGUFWriter,
        attends: Sequence[bool] = (),
        feeds: Sequence[bool] = (),
        models: Sequence["Decoder"] = (),
    ) -> None:
        """The flags say which blocks have attention and a feed-forward part, and `models` their sizes."""

        def by_block(size: str, flags: Sequence[bool] = ()) -> Any:
            usual, sizes = getattr(self, size), [getattr(model, size) for model in models]
            return [usual * flag for flag in flags] or (sizes if set(sizes) - {usual} else usual)

        writer.add_block_count(self.blocks)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(by_block("hidden", feeds))
        writer.add_head_count(by_block("heads"))
        writer.add_head_count_kv(by_block("kv_heads", attends))
        writer.add_key_length(self.key_size)
        writer.add_value_length(self.value_size)
        writer.add_layer_norm_rms_eps(self.epsilon)
        writer.add_vocab_size(self.vocab_size)

    def outer(self) -> Slots:
        shape = (self.vocab_size, self.width)
        output = {False: Presence.REQUIRED, None: Presence.LIKELY, True: Presence.UNLIKELY}[self.is_tied]
        return {
            # A tied pair is saved under either name.
            MODEL_TENSOR.TOKEN_EMBD: Slot(shape, (EMBEDDING, OUTPUT) if self.is_tied else EMBEDDING),
            MODEL_TENSOR.OUTPUT_NORM: self.norm("norm"),
            MODEL_TENSOR.OUTPUT: Slot(shape, OUTPUT, presence=output),
        }

    def norm(self, name: str, size: int | None = None) -> Slot:
        return Slot((size or self.width,), f"{name}.weight")

    def norms(self) -> Slots:
        return {
            MODEL_TENSOR.ATTN_NORM: self.norm("input_layernorm"),
            MODEL_TENSOR.FFN_NORM: self.norm("post_attention_layernorm"),
        }

    def four_norms(self) -> Slots:
        """Before and after each branch, under Gemma's names."""
        return {
            MODEL_TENSOR.ATTN_NORM: self.norm("input_layernorm"),
            MODEL_TENSOR.ATTN_POST_NORM: self.norm("post_attention_layernorm"),
            MODEL_TENSOR.FFN_NORM: self.norm("pre_feedforward_layernorm"),
            MODEL_TENSOR.FFN_POST_NORM: self.norm("post_feedforward_layernorm"),
        }

    def norms_around_attention(self) -> Slots:
        """The usual two, in an architecture that names the second for what it follows."""
        return dict(
            zip((MODEL_TENSOR.ATTN_NORM, MODEL_TENSOR.ATTN_POST_NORM), self.norms().values(), strict=True)
        )

    def attention(
        self,
        bias: Presence | None = None,
        output_bias: Presence | None = None,
        adjacent_pairs: bool = False,
        module: str = "self_attn",
    ) -> Slots:
        queries, keys = self.heads * self.key_size, self.kv_heads * self.key_size
        rotary = self.key_size if adjacent_pairs else None

        def projection(letter: str, *shape: int) -> Slot:
            return Slot(shape, f"{module}.{letter}_proj.weight", bias=output_bias if letter == "o" else bias)

        return {
            MODEL_TENSOR.ATTN_Q: replace(projection("q", queries, self.width), rotary_head_size=rotary),
            MODEL_TENSOR.ATTN_K: replace(projection("k", keys, self.width), rotary_head_size=rotary),
            MODEL_TENSOR.ATTN_V: projection("v", keys, self.width),
            MODEL_TENSOR.ATTN_OUT: projection("o", self.width, queries),
        }

    def head_norms(self) -> Slots:
        return {
            MODEL_TENSOR.ATTN_Q_NORM: self.norm("self_attn.q_norm", self.key_size),
            MODEL_TENSOR.ATTN_K_NORM: self.norm("self_attn.k_norm", self.key_size),
        }

    def feed_forward(self, bias: Presence | None = None) -> Slots:
        inward = (self.hidden, self.width)
        return {
            MODEL_TENSOR.FFN_GATE: Slot(inward, "mlp.gate_proj.weight", bias=bias),
            MODEL_TENSOR.FFN_UP: Slot(inward, "mlp.up_proj.weight", bias=bias),
            MODEL_TENSOR.FFN_DOWN: Slot(inward[::-1], "mlp.down_proj.weight", bias=bias),
        }

    def fused_feed_forward(self) -> Slots:
        return {
            MODEL_TENSOR.FFN_UP: Slot((2 * self.hidden, self.width), "mlp.gate_up_proj.weight"),
            MODEL_TENSOR.FFN_DOWN: Slot((self.width, self.hidden), "mlp.down_proj.weight"),
        }

    def fused_qkv(self, name: str) -> Slots:
        rows = (self.heads + 2 * self.kv_heads) * self.key_size
        output = self.attention()[MODEL_TENSOR.ATTN_OUT]
        return {
            MODEL_TENSOR.ATTN_QKV: Slot((rows, self.width), f"{name}.weight"),
            MODEL_TENSOR.ATTN_OUT: output,
        }


def read_decoder(config: Settings, handles: tuple[str, ...] = ()) -> Decoder:
    """`handles` names the unusual settings that the caller deals with. The others are refused."""
    config.require_neutral({key: harmless for key, harmless in _NEUTRAL.items() if key not in handles})
    width = config.get("hidden_size", int)
    heads = config.get("num_attention_heads", int)
    kv_heads = config.get("num_key_value_heads", int, heads)
    head_size = config.get("head_dim", int, width // heads)
    if heads % kv_heads:
        raise config.damaged(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    context = config.get("max_position_embeddings", int, 2048)
    return Decoder(
        blocks=config.get("num_hidden_layers", int),
        context=context if "sliding_window" in handles else _within_window(config, context),
        vocab_size=config.get("vocab_size", int),
        width=width,
        hidden=config.get("intermediate_size", int),
        heads=heads,
        kv_heads=kv_heads,
        key_size=head_size,
        value_size=head_size,
        epsilon=config.get("rms_norm_eps", float, 1e-6),
        is_tied=config.get("tie_word_embeddings", bool, None),
    )


def layer_kinds(config: Settings, names: Sequence[object], kinds: Mapping[str, _Kind]) -> list[_Kind]:
    """What each of a configuration's `names` for its layers stands for."""
    if len(names) != (blocks := block_count(config)):
        raise config.damaged(f"it lists the types of {len(names):,} layers, but has {blocks:,}")
    for name in names:
        if not isinstance(name, str) or name not in kinds:
            raise config.unsupported(f"a layer of type {name!r:.40}")
    return [kinds[str(name)] for name in names]


def local_layers(config: Settings, usual: Callable[[int], bool]) -> list[bool]:
    """Which blocks see only a window. `usual` says so for a configuration that lists none."""
    if (names := config.get("layer_types", list, None)) is None:
        return [usual(index) for index in range(block_count(config))]
    return layer_kinds(config, names, {LOCAL: True, GLOBAL: False})


def add_alternating_windows(config: Settings, writer: GGUFWriter) -> None:
    """For the architectures that older readers window in every other block, whatever the file says."""
    flags = local_layers(config, lambda index: index % 2 == 0)
    if any(flag == index % 2 for index, flag in enumerate(flags)):
        raise config.unsupported("layer_types in which windowed and full attention do not take turns")
    writer.add_sliding_window(config.get("sliding_window", int))


def block_count(config: Settings) -> int:
    """Small enough to list something for each."""
    if (blocks := config.get("num_hidden_layers", int)) > MAX_LAYERS:
        raise config.damaged(f"it claims {blocks:,} layers")
    return blocks


def stated(config: Settings, key: str) -> Presence:
    return Presence.LIKELY if config.values.get(key) else Presence.UNLIKELY


def plus_one(norm: Slot, factor: float = 1.0) -> Slot:
    """For a checkpoint that stores a norm's weights less one."""
    return replace(norm, adjust=lambda values: (values + 1) * factor)


def _within_window(config: Settings, context: int) -> int:
    if not config.get("use_sliding_window", bool, True):
        return context
    window = config.get("sliding_window", int, context)
    if window >= context:
        return context
    logging.getLogger("quantkit").warning(
        f"{config.path} has a sliding window, which this architecture's GGUF cannot hold. The context is set "
        f"to the window's {window:,} tokens, not {context:,}; up to there the results are the same."
    )
    return window
