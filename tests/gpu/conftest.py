from contextlib import ExitStack

import pytest

from quantkit.kernels.gpu.gpu import open_gpu
from tests.gpu import ON_HARDWARE
from tests.gpu.cards import NoSuchCardError, card
from tests.gpu.emulator import EmulatorMissingError


@pytest.fixture
def use_gpu():
    """`use_gpu(backend, capability)` gives a GPU for the rest of the test."""
    with ExitStack() as stack:

        def use(backend="cuda", capability=None, *, emulated=False, **emulation):
            if backend == "triton":
                pytest.importorskip("triton")
            real = ON_HARDWARE and not emulated
            capability = capability or (open_gpu(0).capability if real else 80)
            try:
                return stack.enter_context(card(backend, capability, real=real, **emulation))
            except (EmulatorMissingError, NoSuchCardError) as error:
                pytest.skip(str(error))

        yield use
