"""Converts a checkpoint folder to one GGUF file. Everything is checked before any weight is read."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from gguf import TENSOR_NAMES, GGUFType, GGUFWriter
from numpy.typing import NDArray

from quantkit.convert.adapter import adapter_in, peft_of
from quantkit.convert.applying import merged_header, merged_source
from quantkit.convert.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER,
    TOKENIZER_CONFIG,
    file_names,
    is_checkpoint_file,
)
from quantkit.convert.generation import add_generation
from quantkit.convert.lora import merged
from quantkit.convert.matching import Match, expected_tensors, match_weights, plain_name
from quantkit.convert.mixtures import take_constants, with_usual_scales
from quantkit.convert.model_card import add_provenance, read_card
from quantkit.convert.pooling import Modules
from quantkit.convert.schemes import read_scheme
from quantkit.convert.special_tokens import add_chat_template, add_special_tokens
from quantkit.convert.tensors import computed_pieces, matched_pieces
from quantkit.convert.vocabulary import add_vocabulary
from quantkit.convert.weights import (
    SINGLE_FILE,
    Weight,
    find_weights,
    listed_names,
    only_an_adapter,
)
from quantkit.errors import ArgumentError, StorageError
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.headers_only import header_of
from quantkit.format.output import Output
from quantkit.models.config import MAX_LAYERS
from quantkit.models.mapping.decoder import OUTPUT
from quantkit.models.mapping.draft_head import KEEPS_HEAD
from quantkit.models.mapping.settings import Settings, read_settings
from quantkit.quantizer.quantization import Quantization
from quantkit.quantizer.recipes import Recipe, find_recipe, plain_recipe_named
from quantkit.quantizer.selection import Selection
from quantkit.quantizer.source import Piece, Source
from quantkit.reference.types import type_named
from quantkit.runtime.options.adapters import ScaledAdapter

_log = logging.getLogger("quantkit")


class Checkpoint:
    """Opening reads only the small files, so a model can be refused before its weights are downloaded."""

    def __init__(self, folder: Path, name: str, base: Path | None = None, *, on_hub: bool = False) -> None:
        """`base` is the folder with the weights that an adapter changes, if they are not its own folder's."""
        self.folder, self.name, self.weights_folder = folder, name, base or folder
        self.adapter = adapter_in(folder)
        if self.adapter and not os.path.lexists(folder / CONFIG):
            raise only_an_adapter(str(folder))
        self._peft = [self.adapter] if self.adapter else []
        self._gguf_adapters: list[ScaledAdapter] = []
        stated = _read_required(folder, CONFIG)
        self.modules = Modules(folder, name, stated)
        self._architecture, self._family, config = self.modules.family_of(stated)
        storage = _read_required(base, CONFIG) if base else stated
        storage.require_neutral({"transformers_weights": (SINGLE_FILE, INDEX)})
        self._scheme = read_scheme(storage)
        self._card, self._repository = read_card(folder), name if on_hub else None
        self._describe(config)

        self._text_keys = writer = GGUFWriter(None, self._architecture)
        tokenizer = _read_required(folder, TOKENIZER)
        tokenizer_config = read_settings(folder / TOKENIZER_CONFIG, optional=True)
        ids = add_vocabulary(
            tokenizer, tokenizer_config, writer, self._layout.vocab_size, self._family.tokenizer_families
        )
        generation = read_settings(folder / GENERATION_CONFIG, optional=True)
        add_special_tokens(tokenizer, tokenizer_config, config, generation, writer, ids)
        add_generation(generation, writer, range(self._layout.vocab_size))
        add_chat_template(tokenizer_config, writer)

    def merge(self, adapters: Sequence[ScaledAdapter]) -> None:
        """Those too, after its own. PEFT's go into the checkpoint's tensors, which allows every variant."""
        for adapter in adapters:
            if (peft := peft_of(adapter)) is None:
                self._gguf_adapters.append(adapter)
            elif self.adapter and os.path.samefile(peft.path.parent, self.folder):
                raise ArgumentError(f"The adapter in {self.folder} is merged anyway. Leave --lora out.")
            else:
                self._peft.append(peft)

    def keep_draft_head(self) -> None:
        self._describe(self._config.changed({KEEPS_HEAD: True}))
        if not any(".nextn." in name for name in self.header().tensors):
            raise ArgumentError(f"{self.name} has no draft head that quantkit runs. Leave --keep-mtp out.")

    def add_origin(self, writer: GGUFWriter) -> None:
        writer.add_name(self.name)
        add_provenance(writer, self._card, self._repository)

    def _describe(self, config: Settings) -> None:
        # The writer only collects metadata, under gguf's key names and types.
        self._config, self._model_keys = config, GGUFWriter(None, self._architecture)
        self._model_keys.add_type(GGUFType.MODEL)
        self.add_origin(self._model_keys)
        self._layout = self.modules.added_to(
            self._family.describe(config, self._model_keys), self._model_keys
        )

    def _follow(self, names: Iterable[str]) -> None:
        """Lay the model out again if its tensors' names show something other than config.json does."""
        shown = self._family.shown_by([plain_name(name) for name in names])
        if not shown.items() <= self._config.values.items():
            self._describe(self._config.changed(shown))

    def header(self) -> GGUFFile:
        """What `source` will have, judged without the weights."""
        if (names := listed_names(self.weights_folder)) is not None:
            self._follow(names)
        also = ("output.weight",) if any(adapter.unties for adapter in self._peft) else ()
        header = self._header(expected_tensors(self._layout, self._config, also))
        return merged_header(header, self._gguf_adapters)

    def exact_type(self) -> str:
        """The unquantized type that holds the weights best, at no more than their own size or F16's."""
        sizes: Counter[str] = Counter()
        for weight in find_weights(self.weights_folder).values():
            sizes[weight.dtype] += weight.stop - weight.start
        usual = max(sizes, key=sizes.__getitem__, default="")
        # Products with scales and sums with an adapter need more digits than BF16 has.
        return usual if usual == "F32" or (usual == "BF16" and not self.adapter) else "F16"

    def source(self) -> Source:
        self._follow(weights := self._weights() | self.modules.weights())
        if constants := take_constants(weights, self._family.constants):
            self._describe(self._config.changed(constants))
        matches, computed = match_weights(weights, self._layout, self._config), self._computed()
        if self.adapter:
            _log.info(f"Merging the adapter of {self.name} into its weights")
        elif os.path.lexists(self.folder / ADAPTER_WEIGHTS):
            _log.warning(f"{self.folder} has no {ADAPTER_CONFIG}, so {ADAPTER_WEIGHTS} is left out.")

        def pieces(name: str) -> Iterator[Piece]:
            if name in computed:
                return computed_pieces(computed[name], f"{self._config.path}, {name}")
            return matched_pieces(matches[name])

        folders = dict.fromkeys((self.folder, self.weights_folder, *(one.path.parent for one in self._peft)))
        files = (
            folder / name for folder in folders for name in file_names(folder) if is_checkpoint_file(name)
        )
        return merged_source(Source(self._header(matches), pieces, tuple(files)), self._gguf_adapters)

    def convert(
        self, target: Path, recipe: Recipe, progress: Callable[[int, int], None] | None = None
    ) -> None:
        Quantization(Selection(recipe), Output(target)).run(self.source(), progress=progress)

    def _weights(self) -> dict[str, Weight]:
        weights = self._scheme(with_usual_scales(find_weights(self.weights_folder)))
        is_tied = self._config.get("tie_word_embeddings", bool, None)
        for adapter in self._peft:
            count, weights = len(weights), merged(weights, adapter, is_tied, self._layout.unused)
            if len(weights) > count and OUTPUT in map(plain_name, weights):  # it has undone the tie
                is_tied = False
        return weights

    def _computed(self) -> dict[str, NDArray[np.float32]]:
        return {
            f"{TENSOR_NAMES[kind].format(bid=block)}.weight": values
            for kind, values in self._layout.computed.items()
            for block in range(min(self._layout.block_count, MAX_LAYERS))
        }

    def _header(self, matches: dict[str, Match]) -> GGUFFile:
        shapes = {name: values.shape for name, values in self._computed().items()}
        shapes |= {name: match.slot.shape for name, match in matches.items()}
        types = dict.fromkeys(shapes, "F32") | {name: match.slot.stored for name, match in matches.items()}
        tensors = [TensorSource(name, type_named(types[name]), shapes[name], tuple) for name in shapes]
        (file,) = Output(Path(self.name)).lay_out(
            self._model_keys.kv_data[0] | self._text_keys.kv_data[0], tensors
        )
        return header_of(file)


def _read_required(folder: Path, name: str) -> Settings:
    if not os.path.lexists(folder / name):
        raise StorageError(
            f"{folder} has no {name}. Download it into the folder, or save the model and its tokenizer "
            "there with transformers' save_pretrained."
        )
    return read_settings(folder / name)


def outlined(checkpoint: Checkpoint, quant: str) -> GGUFFile:
    """The file that conversion would write, or `quantize` for a recipe that needs importance."""
    recipe = found if (found := find_recipe(quant)) and found.base else plain_recipe_named(quant)
    conversion = Quantization(Selection(recipe), Output(Path(checkpoint.name)))
    (file,) = conversion.lay_out(checkpoint.header(), as_with_importance=recipe.needs_importance).files
    return header_of(file)
