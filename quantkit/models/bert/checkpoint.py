"""BERT, RoBERTa and XLM-RoBERTa: bare, with a head for masked words, or as cross-encoders."""

from dataclasses import dataclass
from functools import partial

from gguf import MODEL_TENSOR, GGUFWriter, PoolingType

from quantkit.models.mapping.decoder import block_count
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Family, Presence, Slot, Slots, TensorMap

_CLASSIFIER = "ForSequenceClassification"
_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)


def affine(module: str, *shape: int) -> Slot:
    """A matrix or a norm, with its bias."""
    return Slot(shape, f"{module}.weight", bias=Presence.REQUIRED)


@dataclass(frozen=True)
class Encoder:
    blocks: int
    vocab_size: int
    width: int
    hidden: int
    heads: int
    types: int
    epsilon: float

    @classmethod
    def read(cls, config: Settings) -> "Encoder":
        sizes = "num_hidden_layers vocab_size hidden_size intermediate_size num_attention_heads"
        blocks, vocab_size, width, hidden, heads = (config.get(key, int) for key in sizes.split())
        if width % heads:
            raise config.damaged(f"{heads} attention heads cannot share {width} values evenly")
        types, epsilon = config.get("type_vocab_size", int, 2), config.get("layer_norm_eps", float, 1e-12)
        return cls(blocks, vocab_size, width, hidden, heads, types, epsilon)

    def add_to(self, writer: GGUFWriter, context: int) -> None:
        writer.add_block_count(self.blocks)
        writer.add_context_length(context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.hidden)
        writer.add_head_count(self.heads)
        writer.add_layer_norm_eps(self.epsilon)
        writer.add_causal_attention(False)
        writer.add_token_type_count(self.types)

    def embeddings(self, norm: str) -> Slots:
        return {
            MODEL_TENSOR.TOKEN_EMBD: Slot((self.vocab_size, self.width), "embeddings.word_embeddings.weight"),
            MODEL_TENSOR.TOKEN_TYPES: Slot(
                (self.types, self.width), "embeddings.token_type_embeddings.weight"
            ),
            MODEL_TENSOR.TOKEN_EMBD_NORM: affine(norm, self.width),
        }


def _describe(config: Settings, writer: GGUFWriter, *, is_roberta: bool) -> TensorMap:
    config.require_neutral(
        {"hidden_act": ("gelu",), "position_embedding_type": ("absolute",), "is_decoder": (False,)}
    )
    model, positions = Encoder.read(config), config.get("max_position_embeddings", int, 512)
    rows, width = range(config.count("pad_token_id") + 1 if is_roberta else 0, positions), model.width
    if not rows:
        raise config.damaged("its positions all lie before pad_token_id")
    model.add_to(writer, len(rows))
    outer = model.embeddings("embeddings.LayerNorm")
    outer[MODEL_TENSOR.POS_EMBD] = Slot(
        (len(rows), width),
        "embeddings.position_embeddings.weight",
        source_shape=(positions, width),
        rows=[rows],
    )
    unused: tuple[str, ...] = ("embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head.")
    is_classifier = any(str(name).endswith(_CLASSIFIER) for name in config.get("architectures", list, []))
    if is_classifier:
        outer |= _classifier(config, writer, width, is_roberta)
    if is_roberta or not is_classifier:
        unused += ("pooler.",)
    block = {
        MODEL_TENSOR.ATTN_Q: affine("attention.self.query", width, width),
        MODEL_TENSOR.ATTN_K: affine("attention.self.key", width, width),
        MODEL_TENSOR.ATTN_V: affine("attention.self.value", width, width),
        MODEL_TENSOR.ATTN_OUT: affine("attention.output.dense", width, width),
        MODEL_TENSOR.ATTN_OUT_NORM: affine("attention.output.LayerNorm", width),
        MODEL_TENSOR.FFN_UP: affine("intermediate.dense", model.hidden, width),
        MODEL_TENSOR.FFN_DOWN: affine("output.dense", width, model.hidden),
        MODEL_TENSOR.LAYER_OUT_NORM: affine("output.LayerNorm", width),
    }
    blocks = block_count(config)
    prefixes = {index: f"encoder.layer.{index}." for index in range(blocks)}
    return TensorMap(blocks, model.vocab_size, outer, lambda _: block, unused=unused, prefixes=prefixes)


def _classifier(config: Settings, writer: GGUFWriter, width: int, is_roberta: bool) -> Slots:
    labels = [str(label) for label in config.get("id2label", dict, {}).values()]
    labels = labels or [f"LABEL_{index}" for index in range(min(config.get("num_labels", int, 2), width))]
    writer.add_pooling_type(PoolingType.RANK)
    writer.add_classifier_output_labels(labels)
    first, second = (
        ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    )
    return {
        MODEL_TENSOR.CLS: affine(first, width, width),
        MODEL_TENSOR.CLS_OUT: affine(second, len(labels), width),
    }


def _classes(*stems: str) -> tuple[str, ...]:
    return tuple(stem + head for stem in stems for head in _HEADS)


FAMILIES = [
    Family(_classes("Bert"), ("bert",), partial(_describe, is_roberta=False)),
    Family(
        _classes("XLMRoberta", "Roberta", "Camembert"),
        ("xlm-roberta", "roberta", "camembert"),
        partial(_describe, is_roberta=True),
        {"pad_token_id": 1},
    ),
]
