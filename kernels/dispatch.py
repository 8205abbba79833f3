"""Checks the arguments of `quantkit.dequantize` and `quantkit.matmul`, and hands them to a backend.

torch is never imported here: whoever passes a tensor has done that.
"""

import logging
import math
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from quantkit.errors import ArgumentError
from quantkit.kernels.backends import Choice, asked_choice, named_choice
from quantkit.kernels.gpu.launch import Buffer
from quantkit.reference.types import GGMLType, type_named

if TYPE_CHECKING:
    from quantkit.kernels.cuda.arrays import GpuBackend

_LOG = logging.getLogger("quantkit")


def dequantize(data: Any, type_name: str, backend: str, device: str) -> Any:
    ggml_type, packed, model = type_named(type_name), _packed(data), _first_tensor(data)
    shape, choice = (*packed.shape[:-1], ggml_type.columns(packed.shape[-1])), _choose(device, backend, model)
    choice, kernels = _proven(choice, named_choice(device, backend), ggml_type, multiplies=False)
    if not (kernels and _stays_on_gpu(model, choice, ggml_type)):
        return _like(model, (kernels or choice.open()).dequantize(_on_host(packed), ggml_type))
    out = model.new_empty(shape, dtype=sys.modules["torch"].float32)
    kernels.dequantize_into(_buffer(out), _buffer(packed), ggml_type)
    kernels.gpu.synchronize()
    return out


def matmul(x: Any, data: Any, type_name: str, backend: str, device: str) -> Any:
    ggml_type, packed, inputs, model = (
        type_named(type_name),
        _packed(data),
        _array(x, "x"),
        _first_tensor(x, data),
    )
    if packed.ndim != 2:
        raise ArgumentError(f"data has shape {tuple(packed.shape)}. Pass one matrix, as [rows, row_bytes].")
    rows, columns = len(packed), ggml_type.columns(packed.shape[1])
    if not _dtype(inputs).startswith(("float", "bfloat", "int", "uint")) or inputs.shape[-1:] != (columns,):
        raise ArgumentError(
            f"x is {_dtype(inputs)} of shape {tuple(inputs.shape)}, but the {ggml_type.name} rows have "
            f"{columns} columns. Pass float32 [tokens, {columns}]."
        )
    shape, choice = (*inputs.shape[:-1], rows), _choose(device, backend, model)
    if not math.prod(shape) * columns:
        return _like(model, np.zeros(shape, np.float32))
    choice, kernels = _proven(choice, named_choice(device, backend), ggml_type, multiplies=True)
    if not (kernels and _stays_on_gpu(model, choice, ggml_type)):
        floats = _on_host(inputs).astype(np.float32, copy=False).reshape(-1, columns)
        product = (kernels or choice.open()).matmul(floats, _on_host(packed), ggml_type)
        return _like(model, product.reshape(shape))

    from quantkit.kernels.gpu.matrix import Shape

    torch = sys.modules["torch"]
    weights = (
        _buffer(packed)
        if _first_tensor(packed) is not None and packed.device == model.device
        else _on_host(packed)
    )
    matrix, out = (
        kernels.matrix(weights, Shape(ggml_type, rows, columns)),
        model.new_empty(shape, dtype=torch.float32),
    )
    floats = _buffer(torch.as_tensor(inputs, dtype=torch.float32, device=model.device))
    kernels.matmul_into(_buffer(out), floats, math.prod(shape[:-1]), matrix)
    kernels.gpu.synchronize()
    return out


def _choose(device: str, backend: str, model: Any) -> Choice:
    """Left to us, work stays where its data is: a copy to or from the GPU would cost more than the call."""
    if model is not None and model.is_cuda and str(backend).lower() not in ("cpu", "reference"):
        device = str(model.device) if str(device).lower() in ("auto", "cuda") else device
    return asked_choice(device, backend) or Choice("cpu")


def _proven(
    choice: Choice, named: Choice | None, ggml_type: GGMLType, *, multiplies: bool
) -> tuple[Choice, "GpuBackend | None"]:
    """The CPU takes the place of a GPU that fails its trial, unless the user named that."""
    if choice.ordinal is None:
        return choice, None
    from quantkit.kernels.proof import UnfitGpuError, proven_for
    from quantkit.kernels.trials import DequantizeTrial, MatmulTrial

    try:
        return choice, proven_for(choice, MatmulTrial if multiplies else DequantizeTrial, ggml_type)
    except UnfitGpuError as error:
        if named:
            raise
        _warn_once(f"Using the CPU. {error}")
        return Choice("cpu"), None


@cache
def _warn_once(message: str) -> None:
    _LOG.warning("%s", message)


def _stays_on_gpu(model: Any, choice: Choice, ggml_type: GGMLType) -> bool:
    if model is None or not model.is_cuda or str(model.device) != choice.device:
        return False
    from quantkit.kernels.gpu.matrix import GPU_TYPES

    return ggml_type in GPU_TYPES


def _first_tensor(*arrays: Any) -> Any:
    """The torch tensor whose kind and device the result takes: one on a GPU, if there is one."""
    tensors: list[Any] = [a for a in arrays if isinstance(a, getattr(sys.modules.get("torch"), "Tensor", ()))]
    return max(tensors, key=lambda tensor: bool(tensor.is_cuda), default=None)


def _like(model: Any, result: Any) -> Any:
    return result if model is None else sys.modules["torch"].from_numpy(result).to(model.device)


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    return (array if _dtype(array) == "uint8" else array.float()).cpu().numpy()


def _buffer(tensor: Any) -> Buffer:
    """Our stream does not wait for torch's, so whatever torch has queued is finished first."""
    tensor = tensor.contiguous()
    sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()
    return Buffer(tensor.data_ptr(), tensor.nbytes, tensor)


def _dtype(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def _array(given: Any, name: str) -> Any:
    if _first_tensor(given) is not None:
        return given.detach()
    try:
        return np.asarray(memoryview(given) if isinstance(given, bytes) else given)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a rectangular array of numbers. Pass a NumPy array.") from error


def _packed(data: Any) -> Any:
    array = _array(data, "data")
    if _dtype(array) != "uint8" or array.ndim == 0:
        raise ArgumentError(
            f"Packed data must be uint8 [..., row_bytes], but this is {_dtype(array)} {list(array.shape)}. "
            "Pass the raw bytes, for example with .view(numpy.uint8)."
        )
    return array
