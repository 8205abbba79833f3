"""What makes a checkpoint embed or rerank: sentence-transformers' modules, or being Qwen's reranker."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import MODEL_TENSOR, GGUFWriter, PoolingType

from quantkit.convert.families import family_of
from quantkit.convert.folder import (
    MODULES,
    SENTENCE_CONFIG,
    SENTENCE_OPTIONS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    is_module_config,
)
from quantkit.convert.special_tokens import named_template
from quantkit.convert.weights import SINGLE_FILE, Weight, read_weights
from quantkit.errors import UnsupportedError
from quantkit.models.mapping.decoder import EMBEDDING, OUTPUT
from quantkit.models.mapping.settings import Settings, read_json, read_settings
from quantkit.models.mapping.slots import Family, Presence, Slot, Slots, TensorMap
from quantkit.models.pooling import ACTIVATION_KEY, DENSE

_LOG = logging.getLogger("quantkit")
_MODES = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}
_ANSWERS = ("yes", "no")
# The prompt that Qwen trained its rerankers on. A checkpoint's own `rerank` template takes its place.
_RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class _Dense:
    folder: str
    shape: tuple[int, int]
    has_bias: bool
    activation: str


class Modules:
    """For any other checkpoint, it changes nothing."""

    def __init__(self, folder: Path, name: str, config: Settings) -> None:
        self._folder, self._dense = folder, list[_Dense]()
        self._pooling: PoolingType | None = None
        names = f"{Path(name).name} {config.values.get('_name_or_path')}".lower()
        is_reranker = "qwen3-reranker" in names or (
            config.values.get("model_type") == "qwen3"
            and named_template(read_settings(folder / TOKENIZER_CONFIG, optional=True), "rerank")
        )
        self._answers = _answer_ids(folder) if is_reranker else None
        if os.path.lexists(folder / MODULES) and not self._answers:
            self._read(Settings(folder / MODULES, {"modules": read_json(folder / MODULES)}))
        self.weight_files = [f"{one.folder}/{SINGLE_FILE}" for one in self._dense]

    def _read(self, listing: Settings) -> None:
        is_normalized = False
        for entry in listing.get("modules", list):
            module = Settings(listing.path, {"module": entry}).section("module")
            kind, path = module.get("type", str).rpartition(".")[2], module.get("path", str, "")
            is_beside = is_module_config(f"{path}/config.json")
            if kind == "Pooling" and is_beside and not self._pooling:
                self._pooling = _pooling_of(read_settings(self._folder / path / "config.json"))
            elif (
                kind == "Dense" and is_beside and self._pooling and not is_normalized and not self._dense[1:]
            ):
                self._dense.append(_dense_of(path, read_settings(self._folder / path / "config.json")))
            elif kind == "Normalize":
                is_normalized = True
            elif kind != "Transformer" or path:
                raise listing.unsupported(f"the module {kind[:60]!r} in {path[:60]!r}")
        options = read_settings(self._folder / SENTENCE_OPTIONS, optional=True)
        if prompt := options.section("prompts").get(options.get("default_prompt_name", str, ""), str, ""):
            _LOG.warning(f"{options.path} puts {prompt!r:.200} before every text. Add that yourself.")

    def family_of(self, config: Settings) -> tuple[str, Family, Settings]:
        """A decoder that was saved without its output matrix converts like one with it."""
        try:
            return family_of(config)
        except UnsupportedError:
            classes = config.get("architectures", list, [])
            if not (self._pooling and classes and str(classes[0]).endswith("Model")):
                raise
        return family_of(config.changed({"architectures": None}))

    def added_to(self, layout: TensorMap, writer: GGUFWriter) -> TensorMap:
        if not (self._pooling or self._answers):
            return layout
        outer = dict(layout.outer)
        if MODEL_TENSOR.CLS_OUT in outer:
            raise Settings(self._folder / MODULES, {}).unsupported("pooling after a classifier")
        if output := outer.get(MODEL_TENSOR.OUTPUT):
            outer[MODEL_TENSOR.OUTPUT] = replace(output, presence=Presence.UNLIKELY)
        if self._answers:
            outer |= _reranker(self._answers, outer[MODEL_TENSOR.TOKEN_EMBD], writer)
        elif self._pooling:
            writer.add_pooling_type(self._pooling)
            outer |= self._shortened(outer, writer) | self._projections(writer)
        return replace(layout, outer=outer)

    def _shortened(self, outer: Slots, writer: GGUFWriter) -> Slots:
        """The context becomes the length that the model was trained to embed."""
        settings = read_settings(self._folder / SENTENCE_CONFIG, optional=True)
        normalizer = (
            read_settings(self._folder / TOKENIZER).section("normalizer")
            if settings.get("do_lower_case", bool, False)
            else None
        )
        if normalizer and not normalizer.get("lowercase", bool, False):
            raise settings.unsupported("do_lower_case before a tokenizer that keeps letter case")
        context = writer.kv_data[0][f"{writer.arch}.context_length"]
        context.value = limit = min(context.value, settings.get("max_seq_length", int, context.value))
        if not (table := outer.get(MODEL_TENSOR.POS_EMBD)):
            return {}
        return {
            MODEL_TENSOR.POS_EMBD: replace(table, shape=(limit, table.shape[1]), rows=[table.rows[0][:limit]])
        }

    def _projections(self, writer: GGUFWriter) -> Slots:
        slots = {}
        for kind, name, one in zip(
            (MODEL_TENSOR.DENSE_2_OUT, MODEL_TENSOR.DENSE_3_OUT), DENSE, self._dense, strict=False
        ):
            bias = Presence.REQUIRED if one.has_bias else None
            slots[kind] = Slot(one.shape, f"{one.folder}.linear.weight", bias=bias)
            if one.activation != "none":
                writer.add_string(ACTIVATION_KEY.format(name), one.activation)
            writer.add_dense_features_dims(name, *one.shape[::-1])
        is_plain = not any(one.has_bias or one.activation != "none" for one in self._dense)
        if self._dense and not (writer.arch == "gemma-embedding" and is_plain):
            _LOG.warning(f"{self._folder} has dense modules that quantkit applies, but llama.cpp may not.")
        return slots

    def weights(self) -> dict[str, Weight]:
        found = (
            replace(weight, name=f"{one.folder}.{weight.name}")
            for one in self._dense
            for weight in read_weights(self._folder / one.folder / SINGLE_FILE)
        )
        return {weight.name: weight for weight in found}


def _pooling_of(config: Settings) -> PoolingType:
    flags = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    stated = config.values.get("pooling_mode", [key.removeprefix("pooling_mode_") for key in flags])
    modes = stated if isinstance(stated, list) else [stated]
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise config.unsupported(f"the pooling {modes!r:.100}")
    return _MODES[modes[0]]


def _dense_of(folder: str, config: Settings) -> _Dense:
    config.require_neutral({"use_residual": (False,)})
    function = config.get("activation_function", str, "Tanh").rpartition(".")[2]
    if function not in ("Identity", "Tanh"):
        raise config.unsupported(f"the activation {function[:60]!r}")
    shape = config.get("out_features", int), config.get("in_features", int)
    return _Dense(folder, shape, config.get("bias", bool, True), "tanh" if function == "Tanh" else "none")


def _answer_ids(folder: Path) -> list[int]:
    model = read_settings(folder / TOKENIZER).section("model")
    return [model.section("vocab").get(answer, int) for answer in _ANSWERS]


def _reranker(answers: list[int], embedding: Slot, writer: GGUFWriter) -> Slots:
    """Its classifier is the output matrix's rows for the two answers."""
    writer.add_pooling_type(PoolingType.RANK)
    writer.add_classifier_output_labels(_ANSWERS)
    writer.add_chat_template([{"name": "rerank", "template": _RERANK_PROMPT}])
    shape, rows = (len(answers), embedding.shape[1]), [range(token, token + 1) for token in answers]
    return {MODEL_TENSOR.CLS_OUT: Slot(shape, (OUTPUT, EMBEDDING), source_shape=embedding.shape, rows=rows)}
