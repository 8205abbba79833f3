"""Chooses each matrix's type so that the model meets a size, and loses least."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from quantkit.errors import ArgumentError
from quantkit.files import cache_folder
from quantkit.format import GGUFFile, Tensor
from quantkit.format.header import aligned
from quantkit.quantizer.calibrated.budget import Costs, cheapest
from quantkit.quantizer.calibrated.layers import Q8_0, Trial
from quantkit.quantizer.calibrated.prior import estimated_costs, guessed_costs, reached_by
from quantkit.quantizer.calibrated.resume import Records, key_of
from quantkit.quantizer.calibrated.survey import Survey
from quantkit.quantizer.importance import Importance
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


def _with(quantization: Quantization, types: Mapping[str, GGMLType]) -> Quantization:
    return replace(quantization, selection=replace(quantization.selection, mix=Mix(types)))


class Sizing:
    """Costs come from `measure` or `estimate`, and then serve `meet` for any number of targets."""

    def __init__(self, header: GGUFFile, runs: Trial | Importance) -> None:
        """`runs` tells which matrices a text reaches. Only headers are read."""
        self._header, found = header, places(header, True)
        reached = runs.running() if isinstance(runs, Trial) else reached_by(runs, found)
        self._options = {name: _options(header.tensors[name], header.architecture) for name in found}
        self._costed = {
            name: own
            for name, own in self._options.items()
            if name in reached and header.tensors[name].shape[-1] % Q8_0.block_size == 0
        }
        for name in self._options.keys() - self._costed.keys():
            own = self._options[name]
            self._options[name] = [next((one for one in own if one.name in _UNMEASURED), own[-1])]

    def measure(
        self, source: Source, trial: Trial, compensated: bool, progress: Callable[[int, int], None]
    ) -> Mapping[str, Costs]:
        """Runs the model, unless the cache has the answer."""
        records = Records(cache_folder() / "sensitivities", key_of(source, trial, compensated))
        return Survey(trial, source, self._costed, compensated).run(records, progress)

    def estimate(
        self, source: Source, importance: Importance, threads: int, progress: Callable[[int, int], None]
    ) -> Mapping[str, Costs]:
        """For plain rounding with that importance. The model is not run."""
        return estimated_costs(source, importance, self._costed, threads, progress)

    def smallest(self, quantization: Quantization) -> Quantization:
        return _with(quantization, {name: own[0] for name, own in self._options.items()})

    def largest(self, quantization: Quantization) -> Quantization:
        return _with(quantization, {name: own[-1] for name, own in self._options.items()})

    def check(self, target: SizeTarget, quantization: Quantization) -> None:
        """Refuses an impossible target, from the headers alone."""
        header, limit = self._header, target.most_bytes(self._header)
        if (size := target.bytes_of(self.smallest(quantization).lay_out(header))) > limit:
            raise ArgumentError(
                f"{header.path} cannot be made that small: the least is {target.described(size, header)}. "
                "Give a larger target."
            )
        if (size := target.bytes_of(self.largest(quantization).lay_out(header))) <= limit:
            raise ArgumentError(
                f"{header.path} gains nothing beyond {target.described(size, header)}. Give a smaller "
                "target, or keep its precision with --type COPY or F16."
            )

    def meet(
        self, target: SizeTarget, quantization: Quantization, costs: Mapping[str, Costs] | None
    ) -> Quantization:
        """`target` has passed `check`. Without costs, the mix is a guess from the headers, for forecasts."""
        header, limit = self._header, target.most_bytes(self._header)
        planned = self.smallest(quantization).lay_out(header)
        options = self._options | {
            choice.tensor.name: [choice.ggml_type]
            for choice in planned.choices
            if choice.is_matrix and quantization.selection.stated_type(choice.tensor.name)
        }
        known = guessed_costs(header, self._costed) if costs is None else costs
        prices = [known[name].tolist() if len(own) > 1 else [0.0] for name, own in options.items()]
        alignment = 1 if target.bits_per_weight else planned.files[0].alignment
        sizes = [
            [aligned(one.row_bytes(header.tensors[name].size), alignment) for one in own]
            for name, own in options.items()
        ]
        rest = target.bytes_of(planned) - sum(map(min, sizes))
        least, most = math.ceil(limit * (1 - _TOLERANCE)), limit
        while True:
            picks = cheapest(sizes, prices, least - rest, max(most - rest, sum(map(min, sizes))))
            types = {name: own[pick] for (name, own), pick in zip(options.items(), picks, strict=True)}
            chosen = _with(quantization, types)
            if (size := target.bytes_of(chosen.lay_out(header))) <= limit:
                break
            most -= size - limit  # the headers of further shards
        if size < least and costs is not None:
            _LOG.warning(
                "No mix comes within 1 %% of the target. This one has %s.", target.described(size, header)
            )
        return chosen
