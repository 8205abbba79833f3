"""A matmul in a natively built ggml, through ctypes."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar

import click
import numpy as np
from numpy.typing import NDArray

from quantkit.reference.types import GGMLType

_F32 = 0
_CONTEXT_BYTES = 1 << 22


class _Parameters(ctypes.Structure):
    _fields_: ClassVar = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    def __init__(self, folder: Path, threads: int) -> None:
        found = sorted(folder.glob("libggml-cpu.*"))
        if not found:
            raise click.ClickException(f"{folder} has no libggml-cpu. Build llama.cpp with shared libraries.")
        self._library = ctypes.CDLL(str(found[0]))
        self._silence = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
        self.call("log_set", self._silence, None)
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, threads)
        self.device = self.call("backend_get_device", self.backend)

    def call(self, name: str, *arguments: object, returns: Any = c_void_p) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def multiplies(self, ggml_type: GGMLType) -> bool:
        traits = self.call("get_type_traits_cpu", ggml_type.id, returns=POINTER(c_void_p))
        return bool(traits[1])  # vec_dot

    def buffer_kinds(self) -> list[c_void_p]:
        """The plain one, then those that reorder weights, which llama.cpp prefers where they apply."""
        registry = self.call("backend_dev_backend_reg", self.device)
        address = self.call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        extra = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(self.device)
        return [
            self.call("backend_cpu_buffer_type"),
            *map(c_void_p, takewhile(bool, (extra[i] for i in count()))),
        ]

    @contextmanager
    def tensors(self) -> Iterator["Tensors"]:
        with ExitStack() as stack:
            yield Tensors(self, stack)


class Tensors:
    """Tensors and graphs that are freed together."""

    def __init__(self, ggml: Ggml, stack: ExitStack) -> None:
        self._ggml, self._call, self._stack = ggml, ggml.call, stack

    def _context(self) -> c_void_p:
        context: c_void_p = self._call("init", _Parameters(_CONTEXT_BYTES, None, True))
        self._stack.callback(self._call, "free", context)
        return context

    def _allocate(self, context: c_void_p, kind: c_void_p) -> c_void_p:
        buffer: c_void_p = self._call("backend_alloc_ctx_tensors_from_buft", context, kind)
        self._stack.callback(self._call, "backend_buffer_free", buffer)
        return buffer

    def _new(self, context: c_void_p, type_id: int, rows: int, columns: int) -> c_void_p:
        tensor: c_void_p = self._call("new_tensor_2d", context, type_id, c_int64(columns), c_int64(rows))
        return tensor

    def _copy(self, direction: str, tensor: c_void_p, array: NDArray[Any]) -> None:
        place = c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)
        self._call(f"backend_tensor_{direction}", tensor, *place)

    def weights(
        self, data: NDArray[np.uint8], ggml_type: GGMLType, kind: c_void_p, copies: int
    ) -> list[c_void_p]:
        """Empty if that kind of buffer does not take the type."""
        context, columns = self._context(), ggml_type.columns(data.shape[1])
        tensors = [self._new(context, ggml_type.id, len(data), columns) for _ in range(copies)]
        self._allocate(context, kind)
        product = self._call("mul_mat", context, tensors[0], self._new(context, _F32, 1, columns))
        if not self._call("backend_dev_supports_op", self._ggml.device, product, returns=c_bool):
            return []
        for tensor in tensors:
            self._copy("set", tensor, data)
        return tensors

    def products(
        self, weights: list[c_void_p], x: NDArray[np.float32], rows: int
    ) -> tuple[list[partial[object]], NDArray[np.float32]]:
        """A call for each matrix, and the first one's result."""
        context = self._context()
        inputs, out = self._new(context, _F32, *x.shape), self._new(context, _F32, len(x), rows)
        buffer = self._allocate(context, self._ggml.buffer_kinds()[0])
        self._copy("set", inputs, x)
        calls = []
        for matrix in weights:
            product = self._call("mul_mat", context, matrix, inputs)
            self._call("backend_tensor_alloc", buffer, product, self._call("get_data", out))
            graph = self._call("new_graph_custom", context, c_size_t(4), False)
            self._call("build_forward_expand", graph, product)
            calls.append(partial(self._call, "backend_graph_compute", self._ggml.backend, graph))
        calls[0]()
        self._copy("get", out, result := np.empty((len(x), rows), np.float32))
        return calls, result
