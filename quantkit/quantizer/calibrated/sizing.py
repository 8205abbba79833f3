"""Chooses each matrix's type so that the model meets a size, and loses least."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from quantkit.errors import ArgumentError
from quantkit.files import cache_folder
from quantkit.format import GGUFFile, Tensor
from quantkit.format.header import aligned
from quantkit.quantizer.calibrated.budget import cheapest
from quantkit.quantizer.calibrated.layers import Q8_0, Trial
from quantkit.quantizer.calibrated.resume import Records, key_of
from quantkit.quantizer.calibrated.survey import Survey
from quantkit.quantizer.mix import Mix
from quantkit.quantizer.quantization import Quantization, Result
from quantkit.quantizer.roles import places
from quantkit.quantizer.selection import TRAINED_IN_ITS_TYPE
from quantkit.quantizer.source import Source
from quantkit.reference.types import GGMLType, type_named

_LOG = logging.getLogger("quantkit")
_TOLERANCE = 0.01
# Every backend of llama.cpp runs these. The types left out are no better than one of the same size.
_FOR_ROWS_OF = {
    256: "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S IQ4_XS Q4_K IQ4_NL Q5_K Q5_1 Q6_K Q8_0",
    32: "IQ4_NL Q4_1 Q5_0 Q5_1 Q8_0",
    1: "",
}
_UNMEASURED = ("Q4_K", "IQ4_NL")
"""For matrices that the text cannot reach, such as those that draft further tokens."""


def _options(tensor: Tensor, architecture: str | None) -> list[GGMLType]:
    """From the smallest to the tensor's own, or to F16."""
    if (architecture, tensor.type) == TRAINED_IN_ITS_TYPE:
        return [tensor.ggml_type]
    columns, stored = tensor.shape[-1], tensor.ggml_type
    largest = stored if stored.is_quantized or stored.name == "BF16" else type_named("F16")
    names = next(names for size, names in _FOR_ROWS_OF.items() if columns % size == 0).split()
    return [
        *(t for t in map(type_named, names) if t.row_bytes(columns) < largest.row_bytes(columns)),
        largest,
    ]


@dataclass(frozen=True)
class SizeTarget:
    """One of the two is given."""

    file_bytes: int | None = None
    """Of all the files together."""
    bits_per_weight: float | None = None
    """Of all tensors, as the closing table counts them."""

    def most_bytes(self, header: GGUFFile) -> int:
        values = sum(tensor.size for tensor in header.tensors.values())
        return math.floor(self.bits_per_weight * values / 8) if self.bits_per_weight else self.file_bytes or 0

    def bytes_of(self, planned: Result) -> int:
        if self.bits_per_weight:
            return sum(choice.nbytes for choice in planned.choices)
        return sum(file.size for file in planned.files)

    def described(self, size: int, header: GGUFFile) -> str:
        """Rounded up, so that it works as a target."""
        if self.bits_per_weight:
            values = sum(tensor.size for tensor in header.tensors.values())
            return f"{math.ceil(8000 * size / values) / 1000:.3f} bits per weight"
        return f"{size} bytes ({size / 1e6:,.1f} MB)"


class Sizing:
    """Construction refuses an impossible target, from the headers alone."""

    def __init__(
        self, target: SizeTarget, quantization: Quantization, header: GGUFFile, trial: Trial
    ) -> None:
        self._target, self._quantization, self._header, self._trial = target, quantization, header, trial
        self._most = target.most_bytes(header)
        self._options = {
            name: _options(header.tensors[name], header.architecture) for name in places(header, True)
        }
        running = {n for n in trial.running() if header.tensors[n].shape[-1] % Q8_0.block_size == 0}
        self._measured = {name: own for name, own in self._options.items() if name in running}
        for name in self._options.keys() - self._measured.keys():
            own = self._options[name]
            self._options[name] = [next((one for one in own if one.name in _UNMEASURED), own[-1])]
        self.smallest = self._with({name: own[0] for name, own in self._options.items()})
        for choice in self.smallest.selection.choose(header, has_importance=True):
            if quantization.selection.stated_type(choice.tensor.name) and choice.tensor.name in self._options:
                self._options[choice.tensor.name] = [choice.ggml_type]
        if (least := self._size(self.smallest)) > self._most:
            raise ArgumentError(
                f"{header.path} cannot be made that small: the least is {target.described(least, header)}. "
                "Give a larger target."
            )
        if (most := self._size(self._with({n: own[-1] for n, own in self._options.items()}))) <= self._most:
            raise ArgumentError(
                f"{header.path} gains nothing beyond {target.described(most, header)}. Give a smaller "
                "target, or keep its precision with --type COPY or F16."
            )

    def _with(self, types: Mapping[str, GGMLType]) -> Quantization:
        selection = replace(self._quantization.selection, mix=Mix(types))
        return replace(self._quantization, selection=selection)

    def _size(self, quantization: Quantization) -> int:
        return self._target.bytes_of(quantization.lay_out(self._header))

    def run(self, source: Source, compensated: bool, progress: Callable[[int, int], None]) -> Quantization:
        records = Records(cache_folder() / "sensitivities", key_of(source, self._trial, compensated))
        found = Survey(self._trial, source, self._measured, compensated).run(records, progress)
        costs = [found[name].tolist() if len(own) > 1 else [0.0] for name, own in self._options.items()]
        planned = self.smallest.lay_out(self._header)
        alignment = 1 if self._target.bits_per_weight else planned.files[0].alignment
        sizes = [
            [aligned(one.row_bytes(self._header.tensors[name].size), alignment) for one in own]
            for name, own in self._options.items()
        ]
        least, rest = (
            math.ceil(self._most * (1 - _TOLERANCE)),
            self._target.bytes_of(planned) - sum(map(min, sizes)),
        )
        most = self._most
        while True:
            picks = cheapest(sizes, costs, least - rest, max(most - rest, sum(map(min, sizes))))
            chosen = self._with(
                {name: own[pick] for (name, own), pick in zip(self._options.items(), picks, strict=True)}
            )
            if (size := self._size(chosen)) <= self._most:
                break
            most -= size - self._most  # the headers of further shards
        if size < least:
            _LOG.warning(
                "No mix comes within 1 %% of the target. This one has %s.",
                self._target.described(size, self._header),
            )
        return chosen
