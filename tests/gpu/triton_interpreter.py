"""Runs the Triton kernels' own source in Triton's interpreter, on the emulated GPU's memory.

Each pointer argument gets an address space of its own, so an access that leaves its allocation is caught even
where another allocation lies. The interpreter's bfloat16 is wrong and it has no inline PTX, so this file
supplies both. Triton is patched only during a launch: real compiles can go on between launches.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import index
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder
from triton.runtime.jit import JITFunction

from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Binary
from quantkit.kernels.triton import check_usable, compiler
from quantkit.kernels.triton.kernel import HIDDEN_PARAMETERS, TritonKernel
from tests.gpu.emulator import Memory, register_kernel

_SPACE_BITS = 52
_ORIGIN = 1 << _SPACE_BITS - 1
_NUMPY_DTYPES: dict[str, np.dtype[Any]] = {}


class KernelFault(AssertionError):
    """A kernel did what would be undefined on a GPU."""


@contextmanager
def interpreted_triton() -> Iterator[None]:
    """Use inside `emulated_gpu`, before its first Triton launch: a `Gpu` keeps the kernels it has loaded."""

    def build(kernel: TritonKernel, gpu: Gpu) -> Binary:
        check_usable(gpu)
        image = register_kernel(partial(interpret, kernel))
        return Binary(image, kernel.name, kernel.threads, hidden_parameters=HIDDEN_PARAMETERS)

    with mock.patch.object(TritonKernel, "build", build):
        yield


def interpret(kernel: TritonKernel, blocks: int, slots: Sequence[int], memory: Memory) -> None:
    parameters = compiler.parameters_of(kernel)
    if list(slots[len(parameters) :]) != [0] * HIDDEN_PARAMETERS:
        raise KernelFault(
            f"{kernel} takes {len(parameters)} arguments and two nulls, but got {len(slots)} slots."
        )
    spaces, arguments = _AddressSpaces(kernel), compiler.constants_of(kernel)
    for (name, (kind, multiple)), slot in zip(parameters.items(), slots, strict=False):
        if slot % multiple:
            raise KernelFault(
                f"{kernel}: {name} is {slot:#x}, but the compiler was promised a multiple of {multiple}."
            )
        if kind == "i32" and slot >= 1 << 31:
            raise KernelFault(f"{kernel}: {name} is {slot}, which is no int32 count.")
        dtype = tl.str_to_ty(kind, None)
        value = spaces.add(name, slot, *memory.allocation(slot)) if dtype.is_ptr() and slot else slot
        arguments[name] = tl.tensor(TensorHandle(np.array([value], _numpy_dtype(dtype)), dtype), dtype)
    with _patched_triton(spaces), np.errstate(all="ignore"):
        interpreter_builder.set_grid_dim(blocks, 1, 1)
        for block in range(blocks):
            interpreter_builder.set_grid_idx(block, 0, 0)
            compiler.template_of(kernel)(**arguments)


class _AddressSpaces:
    def __init__(self, kernel: TritonKernel) -> None:
        self._kernel = kernel
        self._spaces = [("a null pointer", 0, np.zeros(0, np.uint8))]

    def add(self, name: str, address: int, base: int, content: NDArray[np.uint8]) -> int:
        origin = (len(self._spaces) << _SPACE_BITS) + _ORIGIN
        self._spaces.append((name, origin, content))
        assert base % 16 == 0
        return origin + address - base

    def _locate(self, verb: str, pointers: Any, mask: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The allocation as an array of the pointers' type, and the unmasked indices into it."""
        dtype, addresses = _numpy_dtype(pointers.get_element_ty()), pointers.data[mask.data != 0]
        if not addresses.size:
            return np.zeros(0, dtype), np.zeros(0, np.int64)
        space = int(addresses[0]) >> _SPACE_BITS
        name, origin, content = self._spaces[space if space < len(self._spaces) else 0]
        offsets = addresses.view(np.int64) - origin
        first, end = offsets.min(), offsets.max() + dtype.itemsize
        if first < 0 or end > content.size:
            raise KernelFault(
                f"{self._kernel} {verb} bytes {first} to {end} of {name}, which has {content.size}."
            )
        if (offsets & dtype.itemsize - 1).any():
            raise KernelFault(f"{self._kernel} {verb} a misaligned {dtype} in {name}.")
        return content[: content.size // dtype.itemsize * dtype.itemsize].view(
            dtype
        ), offsets // dtype.itemsize

    def load(self, pointers: Any, mask: Any, other: Any, *hints: object) -> Any:
        content, indices = self._locate("reads", pointers, mask)
        # What is masked off is undefined without `other`. The interpreter also drops an `other` of scalar 0.
        undefined = np.nan if content.dtype.kind == "f" else 0
        values = np.full(pointers.data.shape, undefined if other is None else other.data, content.dtype)
        values[mask.data != 0] = content[indices]
        return TensorHandle(values, pointers.get_element_ty())

    def store(self, pointers: Any, values: Any, mask: Any, *hints: object) -> None:
        content, indices = self._locate("writes", pointers, mask)
        content[indices] = values.data[mask.data != 0]


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if dtype.name not in _NUMPY_DTYPES:
        _NUMPY_DTYPES[dtype.name] = _get_np_dtype(dtype)
    return _NUMPY_DTYPES[dtype.name]


def _widened(handle: Any) -> NDArray[np.float32]:
    data: NDArray[Any] = handle.data
    return (
        (data.astype(np.uint32) << 16).view(np.float32)
        if handle.dtype == tl.bfloat16
        else data.astype(np.float32)
    )


def _narrow(values: Any, dtype: Any) -> Any:
    """To nearest even, as `cvt.rn` does."""
    if dtype.scalar != tl.bfloat16:
        return interpreter_builder.cast_impl(values, dtype)
    bits = values.data.view(np.uint32)
    rounded = np.where(np.isnan(values.data), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _dot(left: Any, right: Any, sums: Any, precision: Any, *options: object) -> Any:
    if left.dtype == tl.float32 and precision.name == "TF32":
        raise KernelFault("A float32 dot would run in TF32.")
    return TensorHandle(_widened(left) @ _widened(right) + sums.data, tl.float32)


def _multiple_of(values: Any, multiple: int) -> Any:
    if (values.handle.data % multiple).any():
        raise KernelFault(f"An address is misaligned: the compiler was promised a multiple of {multiple}.")
    return values


def _inline_ptx(text: str, constraints: str, arguments: Any, dtype: Any, **options: object) -> Any:
    """`prmt` in its default mode, from the PTX manual. No selector here uses the bit that copies a sign."""
    assert text == "prmt.b32 $0, $1, $2, $3;"
    assert all(argument.dtype == tl.uint32 for argument in arguments)
    low, high, selector = (argument.handle.data.astype(np.uint64) for argument in arguments)
    assert not (selector & 0x8888).any()
    both = low | high << 32
    chosen: Any = sum((both >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))
    return tl.tensor(TensorHandle(chosen.astype(np.uint32), dtype), tl.block_type(dtype, list(chosen.shape)))


@cache
def _rewritten(function: Any) -> Callable[..., Any]:
    """The rewriter fills a function's globals with names of its own, so it gets a copy."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__))
    rewritten: Callable[..., Any] = interpreter.FunctionRewriter(copy).rewrite_ast()
    return rewritten


def _remembering(initialise: Callable[..., None], key: Callable[..., object]) -> Callable[..., None]:
    """Triton works out the same few shapes for every operation, which is half the interpreter's time."""
    known: dict[object, dict[str, object]] = {}

    def remembered(self: object, first: object, second: object) -> None:
        if (attributes := known.get(name := key(first, second))) is None:
            initialise(self, first, second)
            attributes = known[name] = dict(vars(self))
        vars(self).update(attributes)

    return remembered


_init_block_type = _remembering(tl.block_type.__init__, lambda dtype, shape: (dtype.name, *map(index, shape)))
_init_from_type = _remembering(tl.tensor.__init__, lambda handle, dtype: dtype.name)


def _init_tensor(self: Any, handle: object, dtype: object) -> None:
    _init_from_type(self, None, dtype)
    self.handle = handle


def _sees_both_modules() -> None:
    """Triton patches the language modules that it finds among a function's globals."""


_LANGUAGE = types.FunctionType(_sees_both_modules.__code__, {"tl": tl, "core": tl.core})


@contextmanager
def _patched_triton(spaces: _AddressSpaces) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(_LANGUAGE).restore)
        for owner, name, replacement in (
            (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            (tl.tensor, "__init__", _init_tensor),
            (tl.block_type, "__init__", _init_block_type),
            (interpreter, "_get_np_dtype", _numpy_dtype),
            (tl, "multiple_of", _multiple_of),
            (tl, "inline_asm_elementwise", _inline_ptx),
            (interpreter_builder, "create_masked_load", spaces.load),
            (interpreter_builder, "create_masked_store", spaces.store),
            (interpreter_builder, "create_fp_trunc", _narrow),
            (interpreter_builder, "create_dot", _dot),
            (interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
