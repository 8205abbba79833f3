"""The draft head of checkpoints that have it as the block after the last, as DeepSeek V3 and GLM-4.5 do."""

from collections.abc import Callable, Collection

from gguf import MODEL_TENSOR, GGUFWriter

from quantkit.models.mapping.decoder import Decoder
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import Slot, Slots, TensorMap

KEEPS_HEAD = "keeps_draft_head"
"""A setting of our own. Older builds of llama.cpp refuse the files of most families if they have a head."""
_MOST_PREDICTORS = 64


def keeps_head(config: Settings) -> bool:
    return config.get(KEEPS_HEAD, bool, False) and config.count("num_nextn_predict_layers") > 0


def head_if_stored(names: Collection[str]) -> dict[str, bool]:
    """transformers drops the draft head when it saves a fine-tune, but leaves it in config.json."""
    return {KEEPS_HEAD: any(name.endswith(".eh_proj.weight") for name in names)}


def joining(model: Decoder, norm: str) -> Slots:
    """What the head has beside a block's tensors."""
    return {
        MODEL_TENSOR.NEXTN_EH_PROJ: Slot((model.width, 2 * model.width), "eh_proj.weight"),
        MODEL_TENSOR.NEXTN_ENORM: model.norm("enorm"),
        MODEL_TENSOR.NEXTN_HNORM: model.norm("hnorm"),
        MODEL_TENSOR.NEXTN_SHARED_HEAD_NORM: model.norm(norm),
    }


def with_head(
    config: Settings, writer: GGUFWriter, model: Decoder, block: Callable[[int], Slots]
) -> TensorMap:
    """Only the first such block is of use, and not its copies of the embedding and the output matrix."""
    kept, stated = keeps_head(config), min(config.count("num_nextn_predict_layers"), _MOST_PREDICTORS)
    unused = [f"layers.{model.blocks + index}." for index in range(kept, stated)]
    if kept:
        writer.add_nextn_predict_layers(1)
        unused += [f"layers.{model.blocks}.{name}." for name in ("embed_tokens", "shared_head.head")]

    def any_block(index: int) -> Slots:
        return block(index) | (joining(model, "shared_head.norm") if index == model.blocks else {})

    return TensorMap(model.blocks + kept, model.vocab_size, model.outer(), any_block, unused=tuple(unused))
