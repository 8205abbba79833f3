"""torch tensors in, torch tensors out."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import quantkit
from tests.gpu import ON_HARDWARE
from tests.gpu.emulator import emulation_of

DATA = quantkit.quantize(np.random.default_rng(0).standard_normal((6, 96)), "Q4_0")
X = np.random.default_rng(1).integers(-127, 128, (2, 3, 96)).astype(np.float32)
X[..., ::32] = 127  # so that no backend rounds it
WEIGHTS = quantkit.dequantize(DATA, "Q4_0", "reference")


@pytest.mark.parametrize("backend", ["auto", "cpu", "cuda"])
@pytest.mark.parametrize("place", ["cpu", "cuda"] if ON_HARDWARE else ["cpu"])
def test_real_tensors(use_gpu, place, backend):
    torch = pytest.importorskip("torch")
    use_gpu()
    x, data = (
        torch.tensor(X, dtype=torch.bfloat16, device=place, requires_grad=True),
        torch.tensor(DATA, device=place),
    )
    results = [
        (quantkit.dequantize(data[::2], "Q4_0", backend), WEIGHTS[::2]),
        (quantkit.matmul(x, data, "Q4_0", backend), X @ WEIGHTS.T),
        (quantkit.matmul(x.transpose(0, 1), DATA, "Q4_0", backend), (X @ WEIGHTS.T).swapaxes(0, 1)),
        (quantkit.matmul(X, data, "Q4_0", backend), X @ WEIGHTS.T),
    ]
    for got, want in results:
        assert (got.dtype, got.device.type) == (torch.float32, place)
        np.testing.assert_allclose(got.cpu().numpy(), want, rtol=0, atol=1e-3)


def test_gpu_tensors_are_used_in_place(use_gpu, monkeypatch):
    """A stand-in for torch, whose tensors live in the emulated GPU."""
    gpu, waits = use_gpu(emulated=True), []

    class Tensor:
        is_cuda, device = True, "cuda:0"

        def __init__(self, buffer, shape, dtype):
            self.buffer, self.shape, self.ndim, self.dtype, self.nbytes = (
                buffer,
                shape,
                len(shape),
                dtype,
                buffer.size,
            )

        def __len__(self):
            return self.shape[0]

        def data_ptr(self):
            return self.buffer.address

        def detach(self):
            return self

        contiguous = detach

        def new_empty(self, shape, dtype):
            return Tensor(gpu.allocate(4 * np.prod(shape)), shape, dtype)

    stream = SimpleNamespace(synchronize=lambda: waits.append(1))
    torch = SimpleNamespace(
        Tensor=Tensor,
        float32="torch.float32",
        as_tensor=lambda tensor, dtype, device: tensor,
        cuda=SimpleNamespace(current_stream=lambda device: stream),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    x, data = (Tensor(gpu.upload(array), array.shape, f"torch.{array.dtype}") for array in (X, DATA))
    calls = emulation_of(gpu).calls
    calls.clear()
    product, weights = quantkit.matmul(x, data, "Q4_0"), quantkit.dequantize(data, "Q4_0")
    assert waits
    assert not calls["cuMemcpyHtoDAsync_v2"] + calls["cuMemcpyDtoHAsync_v2"]
    np.testing.assert_array_equal(gpu.download(weights.buffer, weights.shape, np.float32), WEIGHTS)
    np.testing.assert_allclose(
        gpu.download(product.buffer, product.shape, np.float32), X @ WEIGHTS.T, atol=1e-3
    )
