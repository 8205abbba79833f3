"""Plants in the stand-in driver what a bad card, driver or compiler could do."""

import ctypes
import faulthandler
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from tests.gpu.emulator.images import IMAGES, NativeKernel
from tests.gpu.emulator.library import Emulation, Result, _RefusedError


@dataclass(frozen=True)
class Fault:
    effect: str
    """idle, nan, trap (which spoils the context), unloadable, hang or crash."""
    where: str = ""
    """A kernel's name, "graphs", "pdl", or nothing for every kernel."""
    ordinal: int = 0


@contextmanager
def planted(*faults: Fault) -> Iterator[None]:
    run, load, replay = Emulation._run, Emulation.cuModuleLoadData, Emulation.cuGraphLaunch

    def effect_on(emulation: Emulation, device: object, *places: str) -> str | None:
        ordinal = emulation.devices.index(device)  # type: ignore[arg-type]
        return next((f.effect for f in faults if f.ordinal == ordinal and f.where in places), None)

    def faulty_run(self: Emulation, function: Any, grid: Any, slots: list[int]) -> None:
        early = ["pdl"] * grid.overlaps
        match effect_on(self, function.device, "", function.entry, *early):
            case None:
                run(self, function, grid, slots)
            case "nan":
                function.device.memory.allocation(next(filter(None, slots)))[1][:] = 0xFF
            case "trap":
                function.device.fault = Result.ILLEGAL_ADDRESS
            case "hang":
                with patch.object(time, "monotonic", lambda: 1e18):  # as if ages had passed
                    time.sleep(600)
            case "crash":
                faulthandler.disable()
                signal.raise_signal(signal.SIGSEGV)

    def faulty_load(self: Emulation, handle: Any, image: int) -> None:
        code = IMAGES.get(ctypes.string_at(image))
        name = code.kernel.name if isinstance(code, NativeKernel) else ""
        if effect_on(self, self._current(), "", name) == "unloadable":
            raise _RefusedError(Result.INVALID_IMAGE, "")
        load(self, handle, image)

    def faulty_replay(self: Emulation, executable: int, stream: int) -> None:
        if not effect_on(self, self._current(), "graphs"):
            replay(self, executable, stream)

    with patch.multiple(
        Emulation, _run=faulty_run, cuModuleLoadData=faulty_load, cuGraphLaunch=faulty_replay
    ):
        yield
