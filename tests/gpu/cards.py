"""Puts a GPU of some capability behind `cuda:0`, real or emulated."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from quantkit.errors import DeviceError
from quantkit.kernels import proof
from quantkit.kernels.gpu.gpu import Gpu, open_gpu
from quantkit.runtime.devices.gpu import tuning
from tests.gpu.emulator import emulated_gpu


class NoSuchCardError(Exception):
    """The real GPU cannot stand in for that capability."""


def _can_imitate(gpu: Gpu, capability: int) -> bool:
    """That takes an NVRTC which knows the capability, and a driver new enough for its PTX."""
    try:
        return gpu.architecture == capability
    except DeviceError:
        return False


@contextmanager
def card(backend: str, capability: int, *, real: bool, **emulation: Any) -> Iterator[Gpu]:
    """A real card runs an older one's CUDA code through its PTX. Triton compiles only for the card itself.

    It is not tuned, and takes no trials: they are slow to emulate, and stepping down would hide a fault.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.object(proof, "prove", lambda *_: proof.Proof()))
        stack.enter_context(patch.object(tuning, "_mode", lambda: "off"))
        if not real:
            gpu = stack.enter_context(emulated_gpu(capability, **emulation))
            if backend == "triton":
                from tests.gpu.triton_interpreter import interpreted_triton

                stack.enter_context(interpreted_triton())
            yield gpu
            return
        stack.enter_context(patch.dict(os.environ, QUANTKIT_CUDA_CAPABILITY=str(capability)))
        stack.callback(open_gpu.cache_clear)
        open_gpu.cache_clear()
        gpu = open_gpu(0)
        if gpu.capability != capability and (backend == "triton" or not _can_imitate(gpu, capability)):
            raise NoSuchCardError(f"{gpu} cannot run the {backend} kernels of capability {capability} here")
        yield gpu
