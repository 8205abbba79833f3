"""The row-wise and expert cases of tests/graph, on the GPU."""

import pytest

from quantkit.kernels.backends import Choice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.device import GpuDevice
from tests.gpu import ON_HARDWARE
from tests.graph.cases import CASES, check


@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(use_gpu, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    check(name, lambda weights: GpuDevice(weights, Capacity(4, 16), Choice("cuda", 0).open_gpu()))
