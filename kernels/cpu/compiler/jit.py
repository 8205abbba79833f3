"""Turns a traced Python function into machine code for the current target, once per user and machine."""

import hashlib
import inspect
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from quantkit import reference
from quantkit.forking import NO_FORK, ForkSafeLock
from quantkit.kernels.common.cache import cached_code, unique_name
from quantkit.kernels.cpu.compiler.target import Target, current_target
from quantkit.kernels.cpu.compiler.values import Pointer, Rows, Value, tracing

Argument: TypeAlias = NDArray[Any] | int | float

SCRATCH_BYTES = 1 << 20

_LOCK = ForkSafeLock()


@dataclass(frozen=True)
class Job:
    """A kernel's first parameter: which piece of the work to do, and the thread's own SCRATCH_BYTES."""

    index: Value
    scratch: Pointer


@dataclass(frozen=True)
class Call:
    """A compiled `void (int64 *slots, int64 job, void *scratch)` and its arguments, two slots to each."""

    address: int
    slots: NDArray[np.int64]
    arrays: tuple[NDArray[Any], ...]
    outputs: tuple[NDArray[Any], ...]


class Kernel:
    """Arrays arrive as a Pointer or as Rows, and numbers as Values. Keywords are compile-time constants."""

    def __init__(self, body: Callable[..., None], writes: Sequence[str]) -> None:
        self._body = body
        self.name = body.__name__
        parameters = list(inspect.signature(body).parameters)[1:]
        self._outputs = [parameters.index(name) for name in writes]
        self._addresses: dict[object, int] = {}

    def __call__(self, *arguments: Argument, **constants: object) -> Call:
        kinds = tuple(_kind(argument) for argument in arguments)
        target = current_target()
        key = (target, kinds, *constants.items())
        with _LOCK:
            if key not in self._addresses:
                self._addresses[key] = self._load(target, kinds, constants)
        arrays = {index: a for index, a in enumerate(arguments) if isinstance(a, np.ndarray)}
        slots = np.array([slot for argument in arguments for slot in _slots(argument)], np.int64)
        return Call(
            self._addresses[key], slots, tuple(arrays.values()), tuple(arrays[i] for i in self._outputs)
        )

    def _load(self, target: Target, kinds: Sequence[str], constants: Mapping[str, object]) -> int:
        identity = (_source_digest(), target.triple, target.cpu, target.feature_string, kinds, constants)
        symbol = unique_name(self.name, identity)
        code = cached_code(
            self.name,
            identity,
            f"this CPU ({target})",
            lambda: self.compile(target, symbol, kinds, constants),
        )
        with NO_FORK:
            engine = _engine()
            if not engine.get_function_address(symbol):  # a fork may have come just after its loading
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
            address: int = engine.get_function_address(symbol)
        return address

    def compile(
        self, target: Target, symbol: str, kinds: Sequence[str], constants: Mapping[str, object]
    ) -> bytes:
        """Give an object file. The target need not be this machine."""
        source = str(self._trace(target, symbol, kinds, constants))
        with NO_FORK:
            return _object_file(source, target)

    def _trace(
        self, target: Target, symbol: str, kinds: Sequence[str], constants: Mapping[str, object]
    ) -> ir.Module:
        module = ir.Module()
        module.triple = target.triple
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), ir.IntType(64), ir.PointerType()])
        function = ir.Function(module, signature, symbol)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())  # this block holds the variables
        body = function.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        with tracing(builder, target):
            slots = Pointer(function.args[0], np.int64)
            job = Job(Value(function.args[1], np.int64), Pointer(function.args[2], np.uint8))
            arguments = [_receive(slots + 2 * index, kind) for index, kind in enumerate(kinds)]
            self._body(job, *arguments, **constants)
        builder.ret_void()
        return module


def kernel(*writes: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel, naming the arrays it writes: a program places its barriers by them."""
    return lambda body: Kernel(body, writes)


def _object_file(source: str, target: Target) -> bytes:
    machine = _machine(target)
    module = llvm.parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels choose their own vectors and unrolling.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


def _kind(argument: Argument) -> str:
    """A dtype, and a star for each axis."""
    if isinstance(argument, np.ndarray):
        return argument.dtype.str + "*" * argument.ndim
    return "<f4" if isinstance(argument, float) else "<i8"


def _slots(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, np.ndarray):
        assert argument.ndim <= 2
        assert argument.size <= 1 or argument.shape[-1] == 1 or argument.strides[-1] == argument.itemsize
        return argument.ctypes.data, argument.strides[0] // argument.itemsize
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little"), 0
    return argument, 0


def _receive(slots: Pointer, kind: str) -> Value | Pointer | Rows:
    if not kind.endswith("*"):
        return slots.view(kind)[0]
    start = Pointer.at(slots[0], kind.rstrip("*"))
    return Rows(start, slots[1]) if kind.endswith("**") else start


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    return _new_machine(target)


def _new_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.feature_string,
        reloc="static" if target.is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


@cache
def _engine() -> llvm.ExecutionEngine:
    """Holds all loaded code for the life of the process. It takes its machine over, so that is not shared."""
    machine = _new_machine(Target(llvm.get_process_triple(), "generic"))
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@cache
def _source_digest() -> str:
    """A kernel inlines code and tables from many files, so an edit to any of them outdates the cache."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder in (Path(__file__).parent.parent, Path(reference.__file__).parent):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
