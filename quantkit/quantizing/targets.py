"""Turns a goal's target into a mix. `--target-size auto` is the largest that `plan` finds room for."""

import logging
import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

from quantkit.errors import ArgumentError
from quantkit.evaluate.forecast import Forecaster
from quantkit.format import GGUFFile
from quantkit.format.headers_only import header_of
from quantkit.format.output import Output
from quantkit.notices import no_notices
from quantkit.quantizer.calibrated.budget import Costs
from quantkit.quantizer.calibrated.layers import Trial
from quantkit.quantizer.calibrated.sizing import SizeTarget, Sizing
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.quantization import Quantization
from quantkit.quantizing.goals import Goal
from quantkit.quantizing.request import Request
from quantkit.runtime.options.drafting import Drafting
from quantkit.runtime.options.settings import Settings
from quantkit.sources.projectors import projector_for

_LOG = logging.getLogger("quantkit")
_STEP = 1.005
"""Between the sizes that are tried."""
_DRIFT = 0.03
"""Free memory changes. Within this share, an interrupted command keeps its size, and so its work."""


class Machine:
    """With the memory that was free at the start, before the work took any."""

    def __init__(self, request: Request) -> None:
        self._source, self._settings = request.source, Settings(**request.machine, drafting=Drafting())
        self._forecaster = Forecaster(self._settings, None, None)

    def expect(self, header: GGUFFile) -> None:
        self._forecaster.projector = projector_for(self._source, header, True, headers_only=True)

    def fits(self, quantization: Quantization, header: GGUFFile) -> bool:
        whole = replace(quantization, output=Output(quantization.output.path))
        with no_notices():
            return self._forecaster.fits(header_of(*whole.lay_out(header).files))


class Targets:
    """Until it is given `costs`, its mixes are guesses from the headers, for checks and forecasts."""

    def __init__(self, header: GGUFFile, runs: Trial | Importance, machine: Machine | None) -> None:
        self._header, self._machine, self.sizing = header, machine, Sizing(header, runs)
        self.costs: Mapping[str, Costs] | None = None
        if machine:
            machine.expect(header)

    def needs_costs(self, goal: Goal, quantization: Quantization) -> bool:
        """Not if the machine has room for the model as it is."""
        is_whole = goal.fits_machine and self._fits(self.sizing.largest(quantization))
        return goal.is_target and not is_whole

    def meet(self, goal: Goal, quantization: Quantization) -> Quantization:
        if not goal.fits_machine:
            self.sizing.check(target := SizeTarget(goal.size, goal.bits_per_weight), quantization)
            return self.sizing.meet(target, quantization, self.costs)
        if not self.needs_costs(goal, quantization):
            _LOG.info("The machine has room for %s at its full precision.", self._header.path)
            return self.sizing.largest(quantization)
        return self.of_size(self.fitting_size(quantization), quantization)

    def fitting_size(self, quantization: Quantization, earlier: int | None = None) -> int:
        """Each size is judged by its own mix. `earlier` is the answer when the command was first run."""
        smallest, largest = self.sizing.smallest(quantization), self.sizing.largest(quantization)
        least, most = (one.lay_out(self._header).size for one in (smallest, largest))
        sizes = [round(least * _STEP**power) for power in range(math.ceil(math.log(most / least, _STEP)))]
        count = bisect_left(sizes, True, key=lambda size: not self._fits(self.of_size(size, quantization)))
        if not count:
            raise ArgumentError(
                f"Even the smallest file of {self._header.path}, of {least / 1e6:,.1f} MB, does not fit the "
                "machine with that context. Give a smaller one (-c), or -ctk q8_0 -ctv q8_0."
            )
        return earlier if earlier and abs(earlier / sizes[count - 1] - 1) < _DRIFT else sizes[count - 1]

    def of_size(self, size: int, quantization: Quantization) -> Quantization:
        with no_notices():
            return self.sizing.meet(SizeTarget(size), quantization, self.costs)

    def _fits(self, quantization: Quantization) -> bool:
        assert self._machine
        return self._machine.fits(quantization, self._header)
