"""Converts a checkpoint folder to one GGUF file. Everything is checked before any weight is read."""

import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

from gguf import GGML_QUANT_VERSION, MODEL_ARCH, MODEL_ARCH_NAMES, GGUFType, GGUFWriter, LlamaFileType

from quantkit.convert.architecture import Architecture
from quantkit.convert.folder import CONFIG, TOKENIZER, TOKENIZER_CONFIG
from quantkit.convert.llama import describe_llama
from quantkit.convert.room import require_room
from quantkit.convert.settings import Settings, read_settings
from quantkit.convert.special_tokens import add_chat_template, add_special_tokens
from quantkit.convert.tensors import match_weights, tensor_sources
from quantkit.convert.vocabulary import add_vocabulary
from quantkit.convert.weights import find_weights
from quantkit.errors import StorageError, UnsupportedError
from quantkit.format import write_gguf
from quantkit.quantizer.recipes import Recipe

_LLAMA = Architecture(MODEL_ARCH.LLAMA, describe_llama)
# By the class that config.json names.
_ARCHITECTURES = {"LlamaForCausalLM": _LLAMA, "LLaMAForCausalLM": _LLAMA, "MistralForCausalLM": _LLAMA}
_CLASS_OF_MODEL_TYPE = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}

_log = logging.getLogger("quantkit")


class Checkpoint:
    """Opening reads only the small files, so a model can be refused before its weights are downloaded."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self._config = config = _read_required(folder, CONFIG)
        self._architecture = _architecture_of(config)
        # The writer only collects metadata, under gguf's key names and types.
        self._writer = writer = GGUFWriter(None, MODEL_ARCH_NAMES[self._architecture.id])
        writer.add_type(GGUFType.MODEL)
        writer.add_name(name)
        self._layout = self._architecture.describe(config, writer)

        tokenizer = _read_required(folder, TOKENIZER)
        tokenizer_config = read_settings(folder / TOKENIZER_CONFIG, optional=True)
        ids = add_vocabulary(tokenizer, tokenizer_config, writer, self._layout.vocab_size)
        add_special_tokens(tokenizer, tokenizer_config, config, writer, ids)
        add_chat_template(tokenizer_config, writer)

    def convert(
        self, target: Path, recipe: Recipe, progress: Callable[[int, int], None] | None = None
    ) -> None:
        matches = match_weights(find_weights(self.folder), self._architecture.id, self._layout, self._config)
        tensors = tensor_sources(matches, self._layout, recipe)
        size = sum(tensor.nbytes for tensor in tensors)
        require_room(target.parent, size)
        labels = GGUFWriter(None, self._writer.arch)
        labels.add_file_type(LlamaFileType[recipe.file_type])
        labels.add_quantization_version(GGML_QUANT_VERSION)

        bits = 8 * size / sum(math.prod(tensor.shape) for tensor in tensors)
        _log.info(
            f"Converting {self.name} to {recipe.name}: {size / 1e6:,.1f} MB, {bits:.2f} bits per weight"
        )
        write_gguf(target, self._writer.kv_data[0] | labels.kv_data[0], tensors, progress)


def _read_required(folder: Path, name: str) -> Settings:
    if not os.path.lexists(folder / name):
        raise StorageError(
            f"{folder} has no {name}. Download it into the folder, or save the model and its tokenizer "
            "there with transformers' save_pretrained."
        )
    return read_settings(folder / name)


def _architecture_of(config: Settings) -> Architecture:
    model_type = config.get("model_type", str, "unnamed")
    classes = config.get("architectures", list, None) or [_CLASS_OF_MODEL_TYPE.get(model_type, model_type)]
    if (name := str(classes[0])) not in _ARCHITECTURES:
        raise UnsupportedError(
            f"{config.path} has the architecture {name[:100]!r}; quantkit converts "
            f"{', '.join(_CLASS_OF_MODEL_TYPE.values())}. Use a GGUF file of this model from its publisher."
        )
    if config.get("quantization_config", dict, None):
        raise UnsupportedError(
            f"{config.path} has a quantization_config, so its weights are already quantized. "
            "Use the original F32, F16 or BF16 checkpoint."
        )
    if "AutoModelForCausalLM" in config.get("auto_map", dict, {}):
        raise config.unsupported("model code of its own (auto_map)")
    return _ARCHITECTURES[name]
