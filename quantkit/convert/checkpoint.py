"""Converts a checkpoint folder to one GGUF file. Everything is checked before any weight is read."""

import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

from gguf import GGML_QUANT_VERSION, MODEL_ARCH_NAMES, GGUFType, GGUFValue, GGUFWriter, LlamaFileType

from quantkit.convert.architectures import architecture_of
from quantkit.convert.folder import CONFIG, TOKENIZER, TOKENIZER_CONFIG
from quantkit.convert.fp8 import read_block_size, with_scales
from quantkit.convert.matching import expected_tensors, match_weights
from quantkit.convert.room import require_room
from quantkit.convert.settings import Settings, read_settings
from quantkit.convert.special_tokens import add_chat_template, add_special_tokens
from quantkit.convert.tensors import tensor_sources
from quantkit.convert.vocabulary import add_vocabulary
from quantkit.convert.weights import find_weights
from quantkit.errors import StorageError
from quantkit.format import TensorSource, write_gguf
from quantkit.quantizer.recipes import Recipe

_log = logging.getLogger("quantkit")


class Checkpoint:
    """Opening reads only the small files, so a model can be refused before its weights are downloaded."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        config = _read_required(folder, CONFIG)
        architecture = architecture_of(config)
        self._fp8_block = read_block_size(config)
        # A model that also sees images keeps its language model's settings apart.
        config = config.changed(config.section("text_config").values).with_defaults(architecture.defaults)
        self._config = config
        # The writer only collects metadata, under gguf's key names and types.
        self._writer = writer = GGUFWriter(None, MODEL_ARCH_NAMES[architecture.id])
        writer.add_type(GGUFType.MODEL)
        writer.add_name(name)
        self._layout = architecture.describe(config, writer)

        tokenizer = _read_required(folder, TOKENIZER)
        tokenizer_config = read_settings(folder / TOKENIZER_CONFIG, optional=True)
        ids = add_vocabulary(
            tokenizer, tokenizer_config, writer, self._layout.vocab_size, architecture.tokenizer_family
        )
        add_special_tokens(tokenizer, tokenizer_config, config, writer, ids)
        add_chat_template(tokenizer_config, writer)

    def outline(self, recipe: Recipe) -> tuple[dict[str, GGUFValue], list[TensorSource]]:
        """The header that `convert` would write, without any weights. Only computed tensors have data."""
        expected = expected_tensors(self._layout, self._config)
        return self._metadata(recipe), tensor_sources(expected, self._layout, recipe)

    def convert(
        self, target: Path, recipe: Recipe, progress: Callable[[int, int], None] | None = None
    ) -> None:
        weights = find_weights(self.folder)
        if self._fp8_block:
            weights = with_scales(weights, self._fp8_block)
        matches = match_weights(weights, self._layout, self._config)
        tensors = tensor_sources(matches, self._layout, recipe)
        size = sum(tensor.nbytes for tensor in tensors)
        require_room(target.parent, size)
        bits = 8 * size / sum(math.prod(tensor.shape) for tensor in tensors)
        _log.info(
            f"Converting {self.name} to {recipe.name}: {size / 1e6:,.1f} MB, {bits:.2f} bits per weight"
        )
        write_gguf(target, self._metadata(recipe), tensors, progress)

    def _metadata(self, recipe: Recipe) -> dict[str, GGUFValue]:
        labels = GGUFWriter(None, self._writer.arch)
        labels.add_file_type(LlamaFileType[recipe.file_type])
        labels.add_quantization_version(GGML_QUANT_VERSION)
        return self._writer.kv_data[0] | labels.kv_data[0]


def _read_required(folder: Path, name: str) -> Settings:
    if not os.path.lexists(folder / name):
        raise StorageError(
            f"{folder} has no {name}. Download it into the folder, or save the model and its tokenizer "
            "there with transformers' save_pretrained."
        )
    return read_settings(folder / name)
