"""Multiplies by a CPU tensor's packed bytes where they lie."""

import ctypes
from functools import lru_cache

import numpy as np
import torch

from quantkit.forking import ForkSafeLock
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import Product
from quantkit.reference.types import GGMLType

_FEW_TOKENS, _TOKENS_PER_PASS = 8, 512
_LOCK = ForkSafeLock()


def multiply(
    x: torch.Tensor, weight: torch.Tensor, ggml_type: GGMLType, members: torch.Tensor | None = None
) -> torch.Tensor:
    """float32 x [tokens, columns] by a matrix, or each token by its member of a stack, in rising order."""
    weight, tokens = weight.contiguous(), len(x)
    key = weight.data_ptr(), tuple(weight.shape), ggml_type, torch.get_num_threads()
    # Recording the calls takes longer than decoding with them. Ragged rows are copied, so would go stale.
    is_kept = tokens <= _FEW_TOKENS and not x.shape[1] % GROUP
    product = _kept(*key, _FEW_TOKENS) if is_kept else _product(*key, min(tokens, _TOKENS_PER_PASS))
    with _LOCK:
        return torch.from_numpy(product.of(x.numpy(), None if members is None else members.numpy()))


def _product(address: int, shape: tuple[int, ...], ggml_type: GGMLType, threads: int, tokens: int) -> Product:
    """It knows only the address, so it keeps no weight alive and serves whichever lies there."""
    rows = (int(np.prod(shape[:-1])), shape[-1])
    data = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), rows)
    return Product([Matrix.of(data, ggml_type, shape[0] if len(shape) == 3 else 1)], tokens, threads)


_kept = lru_cache(maxsize=1024)(_product)
