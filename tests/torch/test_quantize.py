"""`quantkit.quantize` of torch tensors."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import ArgumentError

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn"])
@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter], ids=["tensor", "parameter"])
def test_a_tensor_gives_the_bytes_of_its_values(dtype, kind):
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((64, 5))).to(getattr(torch, dtype)).T
    importance = torch.linspace(0, 2, 64).to(values.dtype)
    want = quantkit.quantize(values.float().numpy(), "Q4_0", importance.float().numpy())
    np.testing.assert_array_equal(quantkit.quantize(kind(values), "Q4_0", kind(importance)), want)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (torch.empty(2, 32, device="meta"), "on meta"),
        (torch.eye(32).to_sparse(), "sparse"),
        (torch.zeros(2, 32, dtype=torch.uint8), "is uint8"),
        (torch.zeros(2, 32, dtype=torch.complex64), "is complex64"),
    ],
)
def test_other_tensors_are_refused_by_their_kind(values, said):
    with pytest.raises(ArgumentError, match=said):
        quantkit.quantize(values, "Q8_0")
