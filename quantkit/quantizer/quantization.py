"""One model's way from a source to GGUF files: the checks, the metadata and the writing."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.output import Output, OutputFile
from quantkit.format.values import Field, ValueType
from quantkit.quantizer.error_sample import RelativeError
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.provenance import Calibrated, with_provenance
from quantkit.quantizer.scales import rescaled
from quantkit.quantizer.selection import Choice, Selection, bits_per_weight, warn_of_losses
from quantkit.quantizer.source import Source, stacked_shape

ProgressBars = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
"""Given a label, a block in which `advance(done, total)` may be called."""

_QUANTIZATION_VERSION = 2
_LOG = logging.getLogger("quantkit")


@dataclass(frozen=True)
class Result:
    choices: Sequence[Choice]
    files: Sequence[OutputFile]
    errors: dict[str, RelativeError] = field(default_factory=dict)
    """Empty if nothing was written."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Finished:
    """A tensor that was encoded before the writing began."""

    chunks: Callable[[], Iterable[NDArray[np.uint8]]]
    error: RelativeError


@dataclass(frozen=True)
class Quantization:
    selection: Selection
    output: Output
    importance: Importance | None = None
    calibrated: Calibrated | None = None
    """With it, plans are made as with importance."""

    @property
    def _has_importance(self) -> bool:
        return self.importance is not None or self.calibrated is not None

    def lay_out(self, header: GGUFFile, *, as_with_importance: bool = False) -> Result:
        choices = self.selection.choose(header, self._has_importance or as_with_importance)
        tensors = [TensorSource(c.tensor.name, c.ggml_type, c.tensor.shape, tuple) for c in choices]
        return Result(choices, self.output.lay_out(self._metadata(header, choices), tensors))

    def plan(self, header: GGUFFile) -> Result:
        planned = self.lay_out(header)
        if self._has_importance and not any(choice.uses_importance for choice in planned.choices):
            raise ArgumentError(
                f"As {self.selection.recipe.name}, no tensor of {header.path} is newly quantized, so "
                "importance would change nothing. Leave out --imatrix and --calibration."
            )
        if self.importance:
            self.importance.check(header.path, {name: stacked_shape(header, name) for name in header.tensors})
        return planned

    def check(self, header: GGUFFile, inputs: Sequence[Path] = ()) -> Result:
        """Refuse all that can be foreseen without the weights."""
        planned = self.plan(header)
        self.output.check(planned.files, inputs)
        return planned

    def run(
        self,
        source: Source,
        threads: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        finished: Mapping[str, Finished] | None = None,
    ) -> Result:
        from quantkit.kernels.cpu.parallel.machine import usable_cores
        from quantkit.quantizer.pipeline import Pipeline

        header = source.header
        planned = self.check(header, source.files)
        choices = planned.choices
        warn_of_losses(choices)
        _LOG.info(
            f"Converting {header.path} to {self.selection.recipe.name}: "
            f"{sum(c.nbytes for c in choices) / 1e6:,.1f} MB, {bits_per_weight(choices):.2f} bits per weight"
        )

        def weights(name: str) -> NDArray[np.float32] | None:
            return self.importance.weights(name, header.tensors[name].shape) if self.importance else None

        source = rescaled(source, [choice.tensor.name for choice in choices if choice.is_rescaled])
        finished = finished or {}
        rest = [choice for choice in choices if choice.tensor.name not in finished]
        chunks = {name: done.chunks for name, done in finished.items()}
        with header.reading(), Pipeline(source, rest, threads or usable_cores(), weights) as pipeline:
            chunks |= {tensor.name: tensor.chunks for tensor in pipeline.tensors}
            files = [
                replace(file, tensors=[replace(one, chunks=chunks[one.name]) for one in file.tensors])
                for file in planned.files
            ]
            self.output.write(files, progress)
        errors = pipeline.errors | {name: done.error for name, done in finished.items()}
        return Result(choices, planned.files, errors)

    def _metadata(self, header: GGUFFile, choices: Sequence[Choice]) -> dict[str, Field]:
        keys = dict(header.metadata.fields)
        if (file_type := self.selection.file_type(choices)) is not None:
            keys["general.file_type"] = Field(ValueType.UINT32, file_type)
        if file_type is not None or any(choice.uses_importance for choice in choices):
            keys["general.quantization_version"] = Field(ValueType.UINT32, _QUANTIZATION_VERSION)
        if not any(choice.uses_importance or choice.is_rescaled for choice in choices):
            return keys
        return with_provenance(keys, self.selection, choices, self.calibrated or self.importance)
