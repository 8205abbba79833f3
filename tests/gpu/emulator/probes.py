"""Small kernels that test the emulator itself."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.cuda.source import SOURCES, CudaKernel
from quantkit.kernels.gpu.launch import Launch
from tests.gpu.emulator import EmulatorMissingError, emulated_gpu, emulation_of

BOTH_ORDERS = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


@pytest.fixture
def prepare(tmp_path):
    """`prepare(code)` gives a GPU and the kernel `probe`, whose parameters and body are `code`."""
    with ExitStack() as stack:

        def prepare(code, threads=64, dynamic_shared=0, **options):
            for name in ("ptx.cuh", "ptx_hopper.cuh"):
                shutil.copy(SOURCES / name, tmp_path)
            (tmp_path / "probe.cu").write_text(f'#include "ptx_hopper.cuh"\nKERNEL probe{code}\n')
            try:
                gpu = stack.enter_context(emulated_gpu(sources=tmp_path, **options))
            except EmulatorMissingError as error:
                pytest.skip(str(error))
            return gpu, CudaKernel.of("probe", threads, dynamic_shared=dynamic_shared)

        yield prepare


def run(gpu, kernel, blocks, out, *arguments):
    """`out` is the first argument, and comes back as the kernel left it."""
    buffers = [gpu.upload(value) if isinstance(value, np.ndarray) else value for value in (out, *arguments)]
    gpu.run([Launch(kernel, blocks, *buffers)])
    return gpu.download(buffers[0], out.shape, out.dtype)


def report_of(gpu, *arguments):
    """Of a run that must fail."""
    with pytest.raises(DeviceError):
        run(gpu, *arguments)
    return emulation_of(gpu).report
