"""The public functions. Each imports what it needs when called, which keeps `import quantkit` quick."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

from quantkit.errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from quantkit.format import GGUFFile
    from quantkit.runtime.model import Model


def open(model: str | os.PathLike[str]) -> GGUFFile:
    """Open any form of MODEL for its `.metadata` and `.tensors`. Tensor data is mapped, not read."""
    from quantkit.convert.resolve import resolve_model
    from quantkit.format import open_gguf

    return open_gguf(resolve_model(model))


def dequantize(data: NDArray[np.uint8], type_name: str, backend: str = "auto") -> NDArray[np.float32]:
    """Decode uint8 [..., row_bytes] to float32 [..., columns]. Every backend gives the same values."""
    from quantkit.kernels.backends import backend_named
    from quantkit.reference.types import type_named

    return backend_named(backend).dequantize(_packed(data), type_named(type_name))


def quantize(values: ArrayLike, type_name: str, importance: ArrayLike | None = None) -> NDArray[np.uint8]:
    """Encode float32 [..., columns] as uint8 [..., row_bytes]. `importance` [columns] weighs the errors."""
    from quantkit import quantizer

    return quantizer.quantize(values, type_name, importance)


def matmul(
    x: ArrayLike, data: NDArray[np.uint8], type_name: str, backend: str = "auto"
) -> NDArray[np.float32]:
    """Give `x @ w.T` for x [..., columns] and packed weights [rows, row_bytes], without expanding them."""
    import numpy as np

    from quantkit.kernels.backends import backend_named
    from quantkit.reference.types import type_named

    kernels, ggml_type, packed = backend_named(backend), type_named(type_name), _packed(data)
    if packed.ndim != 2:
        raise ArgumentError(f"data has shape {packed.shape}. Pass one matrix, as [rows, row_bytes].")
    inputs, columns = _array(x, "x"), ggml_type.columns(packed.shape[1])
    if inputs.dtype.kind not in "fiu" or inputs.shape[-1:] != (columns,):
        raise ArgumentError(
            f"x is {inputs.dtype} of shape {inputs.shape}, but the {ggml_type.name} rows have {columns} "
            f"columns. Pass float32 [tokens, {columns}]."
        )
    shape = (*inputs.shape[:-1], len(packed))
    if not math.prod(shape) * columns:
        return np.zeros(shape, np.float32)
    return kernels.matmul(
        inputs.astype(np.float32, copy=False).reshape(-1, columns), packed, ggml_type
    ).reshape(shape)


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    rope_scaling: str | None = None,
    rope_scale: float | None = None,
    yarn_orig_ctx: int | None = None,
) -> Model:
    """Load any form of MODEL for inference.

    `context` is in tokens: by default 4096, or the trained context if that is less; 0 asks for the trained
    one. `threads` defaults to the usable physical cores. The last three override the file's RoPE scaling.
    """
    from quantkit.convert.resolve import resolve_model
    from quantkit.format import open_gguf
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.model import Model
    from quantkit.runtime.settings import Settings

    settings = Settings(device, backend, context, threads, rope_scaling, rope_scale, yarn_orig_ctx)
    engine = Engine(open_gguf(resolve_model(model)), settings)
    engine.load()
    return Model(engine)


def _array(given: ArrayLike, name: str) -> NDArray[np.generic]:
    import numpy as np

    try:
        return np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a rectangular array of numbers. Pass a NumPy array.") from error


def _packed(data: ArrayLike) -> NDArray[np.uint8]:
    import numpy as np

    array = _array(memoryview(data) if isinstance(data, bytes) else data, "data")
    if array.dtype != np.uint8 or array.ndim == 0:
        raise ArgumentError(
            f"Packed data must be uint8 [..., row_bytes], but this is {array.dtype} {list(array.shape)}. "
            "Pass the raw bytes, for example with .view(numpy.uint8)."
        )
    return array.view(np.uint8)
