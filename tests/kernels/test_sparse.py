"""The CPU's kernels of streams and sparse attention."""

from functools import partial

import numpy as np
import pytest

from quantkit.runtime.devices.cpu.device import CpuDevice
from tests.sparse_checks import CASES, assert_as_reference, results, steps_through

DEVICE = partial(CpuDevice, threads=2)


@pytest.mark.parametrize("name", CASES)
def test_they_match_the_reference_and_keep_their_bits_in_any_steps(name):
    """The long sequence has several splits of cells, and in the first case several parts of blocks."""
    length = 450 if name == "indexer-with-ties" else 260
    got = assert_as_reference(DEVICE, name, steps_through(length))
    np.testing.assert_array_equal(
        results(DEVICE, *CASES[name], [(5, 1)] * 19 + [(5, 0)] * (length // 5 - 19)), got
    )
