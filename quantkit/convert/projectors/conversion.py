"""Writes the mmproj file of a checkpoint. Its matrices are F16, as in published ones, unless F32 is asked."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFType, LlamaFileType
from numpy.typing import NDArray

from quantkit.convert.checkpoint import Checkpoint
from quantkit.convert.folder import CONFIG
from quantkit.convert.lora import merged
from quantkit.convert.matching import plain_name
from quantkit.convert.projectors.families import FAMILIES
from quantkit.convert.projectors.layout import Layout, Taken
from quantkit.convert.weights import Weight, find_weights, listed_names
from quantkit.errors import FormatError, NumericError, UnsupportedError
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.headers_only import header_of
from quantkit.format.output import Output, OutputFile
from quantkit.models.mapping.settings import read_settings
from quantkit.reference.types import type_named
from quantkit.vision.families import projector_in

_UNUSED = ("vision_tower.head.", "vision_model.head.", "visual.rotary_pos_emb.")


class ProjectorConversion:
    """Construction reads only the small files, and refuses what could not run."""

    def __init__(self, checkpoint: Checkpoint, *, exact: bool = False) -> None:
        config = read_settings(checkpoint.folder / CONFIG)
        self._checkpoint, self._exact = checkpoint, exact
        self._family = FAMILIES[config.get("model_type", str)]
        self._layout = layout = Layout.of(config, self._family.defaults)
        text = checkpoint.header()
        layout.text_width = text.get(f"{text.architecture}.embedding_length", int)
        layout.writer.add_type(GGUFType.MMPROJ)
        checkpoint.add_origin(layout.writer)
        layout.writer.add_file_type(LlamaFileType.ALL_F32 if exact else LlamaFileType.MOSTLY_F16)
        self._family.describe(layout)
        projector_in(self.header())

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, exact: bool = False) -> "ProjectorConversion | None":
        """None for a checkpoint that has no image encoder of a known family."""
        config = read_settings(checkpoint.folder / CONFIG)
        family = FAMILIES.get(str(config.values.get("model_type")))
        if not family or "vision_config" not in config.values:
            return None
        names = listed_names(checkpoint.weights_folder)
        if names is not None and not any(_plain(name).startswith(family.modules) for name in names):
            return None  # a fine-tune that kept only the language model
        return cls(checkpoint, exact=exact)

    def header(self) -> GGUFFile:
        return header_of(self._file(Output(Path(f"mmproj-{Path(self._checkpoint.name).name}")), {}))

    def convert(self, target: Path, progress: Callable[[int, int], None] | None = None) -> None:
        output = Output(target)
        files = [self._file(output, self._weights())]
        output.check(files, ())
        output.write(files, progress)

    def _weights(self) -> dict[str, Weight]:
        """By their plain names. None may be missing, misshapen or left over."""
        checkpoint, wanted = self._checkpoint, self._layout.tensors.values()
        everything = find_weights(checkpoint.weights_folder)
        if checkpoint.adapter:
            everything = merged(everything, checkpoint.adapter, None, _UNUSED)
        own = {_plain(name): weight for name, weight in everything.items()}
        own = {
            n: w for n, w in own.items() if n.startswith(self._family.modules) and not n.startswith(_UNUSED)
        }
        for taken in wanted:
            if taken.source not in own:
                raise FormatError(
                    f"{checkpoint.folder} lacks the tensor {taken.source}, which its {CONFIG} calls for. "
                    "Check that all of the model's files are there and come from one source."
                )
            own[taken.source].check(taken.source_shape)
        if strays := own.keys() - {taken.source for taken in wanted}:
            raise UnsupportedError(
                f"{checkpoint.folder}: tensor {min(strays)[:100]!r} has no place in the image encoder that "
                f"{CONFIG} describes. Use an mmproj file of this model from its publisher."
            )
        return own

    def _file(self, output: Output, weights: Mapping[str, Weight]) -> OutputFile:
        tensors = []
        for name, taken in self._layout.tensors.items():
            is_half = len(taken.shape) == 2 and "position_embd" not in name and not self._exact
            chunks = partial(_values, weights, taken, np.float16 if is_half else np.float32)
            tensors.append(TensorSource(name, type_named("F16" if is_half else "F32"), taken.shape, chunks))
        (file,) = output.lay_out(self._layout.writer.kv_data[0], tensors)
        return file


def _plain(name: str) -> str:
    """Older versions of transformers saved one more module around SigLIP."""
    return plain_name(name).replace("vision_tower.vision_model.", "vision_tower.")


def _values(weights: Mapping[str, Weight], taken: Taken, kind: type[Any]) -> Iterator[NDArray[Any]]:
    weight = weights[taken.source]
    values = weight.read(0, weight.row_count).reshape(taken.source_shape)
    with np.errstate(over="ignore"):
        stored = (taken.adjust(values) if taken.adjust else values).astype(kind)
    is_limit = math.prod(taken.shape) == 1  # which is infinite where nothing is clipped
    if np.isnan(stored).any() or (np.isinf(stored).any() and not is_limit):
        raise NumericError(
            f"{weight.path}, tensor {weight.name!r}: a value is NaN, or too large for {kind.__name__}. "
            "Download the checkpoint again, or convert it with --type F32."
        )
    yield stored
