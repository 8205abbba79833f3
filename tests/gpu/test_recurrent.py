"""The kernels that carry state from token to token."""

import shutil

import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.cuda.recurrent import ConvShape, ScanShape
from quantkit.kernels.cuda.source import SOURCES
from quantkit.runtime.cache.step import NO_SLOT
from tests.gpu import ON_HARDWARE
from tests.gpu.recurrent_checks import RECURRENT_CHECKS, check_conv, check_scan


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, cases in RECURRENT_CHECKS.items() for case in cases]
)
@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
def test_runs_and_snapshots_match_the_reference(use_gpu, name, case, reverse):
    RECURRENT_CHECKS[name][case](use_gpu(reverse=reverse))


@pytest.mark.skipif(not ON_HARDWARE, reason="too slow to emulate")
def test_real_layers_over_a_full_step(use_gpu):
    gpu, steps = use_gpu(), [[(1000, NO_SLOT, 0), (24, 0, 1)], [(1, 0, 0), (1, 1, 1)]]
    check_conv(gpu, ConvShape(8192, 4), steps)
    check_scan(gpu, "delta_rule", ScanShape(32, 16, 128, 128, tiled=True), steps)
    check_scan(gpu, "mamba2", ScanShape(64, 8, 128, 64), steps)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "name"),
    [
        ("scan.cuh", "__syncthreads();  // the next", "//", "delta_rule"),
        ("causal_conv.cu", "depth >= TAPS", "depth >= 0", "causal_conv"),
    ],
)
def test_a_planted_bug_fails(use_gpu, tmp_path, file, right, wrong, name):
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    text = (sources / file).read_text("utf-8")
    assert text.count(right) == 1
    (sources / file).write_text(text.replace(right, wrong), "utf-8")
    with pytest.raises((AssertionError, DeviceError)):
        RECURRENT_CHECKS[name]["ragged"](use_gpu(emulated=True, sources=sources))
