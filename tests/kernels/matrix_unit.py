"""A model of AMX, written from Intel's manual. Where the unit would fault, it stops the process too.

Its settings and registers are on the kernel's stack: each thread has its own, and each job starts unset.
"""

import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu.compiler.flow import Variable, loop, when
from quantkit.kernels.cpu.compiler.values import (
    Pointer,
    Value,
    as_index,
    builder,
    constant,
    intrinsic,
    select,
    target,
    tracing,
)

_REGISTERS, _ROWS, _BYTES = 8, 16, 64  # the limits of palette 1


def _fault_if(condition):
    with when(condition):
        intrinsic("llvm.trap", ir.VoidType())


def _zeros():
    return constant(0, np.int32).broadcast(_BYTES // 4)


class _Unit:
    """64 bytes of settings, and then the registers. Every operand is an int64."""

    def __init__(self, address):
        self._start = Pointer.at(address, np.uint8)

    def _row(self, register, row):
        return (self._start + 64 + (register * _ROWS + row) * _BYTES).view(np.int32)

    def _stated(self, register):
        return as_index(self._start[register + 48]), as_index(self._start.view(np.uint16)[register + 8])

    def _shape(self, register):
        """The rows and words of a register that is about to be used."""
        rows, size = self._stated(register)
        _fault_if(self._start[0].equals(0) | rows.equals(0) | (size % 4 > 0))
        return rows, size // 4

    def sttilecfg(self, address):
        Pointer.at(address, np.uint8)[0] = self._start.load(0, 64)

    def ldtilecfg(self, address):
        given = Pointer.at(address, np.uint8)
        self._start[0] = select(given[0].equals(0), 0, given.load(0, 64))
        _fault_if(given[0] > 1)
        for reserved in loop(2, 16):
            _fault_if(self._start[reserved] > 0)
        for register in loop(0, 16):
            rows, size = self._stated(register)
            _fault_if((rows > _ROWS) | (size > _BYTES) | (rows.equals(0) ^ size.equals(0)))
            _fault_if((register >= _REGISTERS) & (rows > 0))
        for row in loop(0, _REGISTERS * _ROWS):
            self._row(0, row)[0] = _zeros()

    def tilezero(self, register):
        self._shape(register)
        for row in loop(0, _ROWS):
            self._row(register, row)[0] = _zeros()

    def _words(self, register, address, stride):
        rows, words = self._shape(register)
        for row in loop(0, rows):
            for word in loop(0, words):
                yield self._row(register, row) + word, Pointer.at(address + row * stride, np.int32) + word

    def tileloadd64(self, register, address, stride):
        self.tilezero(register)
        for own, memory in self._words(register, address, stride):
            own[0] = memory[0]

    def tilestored64(self, register, address, stride):
        for own, memory in self._words(register, address, stride):
            memory[0] = own[0]

    def tdpbssd(self, total, first, second, second_as=np.int32):
        (rows, words), left, right = map(self._shape, (total, first, second))
        _fault_if(total.equals(first) | total.equals(second) | first.equals(second))
        _fault_if(rows.differs(left[0]) | left[1].differs(right[0]) | words.differs(right[1]))
        for row in loop(0, rows):
            sums = Variable(self._row(total, row).load(0, 16))
            for k in loop(0, left[1]):
                fours = self._row(second, k).view(second_as).load(0, 16)
                for byte in range(4):
                    factor = (self._row(first, row) + k).view(np.int8)[byte].astype(np.int32)
                    sums.set(sums.get() + (fours << 24 - 8 * byte >> 24).view(np.int32) * factor)
            self._row(total, row)[0] = sums.get()

    def tdpbsud(self, total, first, second):
        self.tdpbssd(total, first, second, np.uint32)


def _function(instruction, count):
    module, name = builder().module, f"unit.{instruction}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * count), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        own, body = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
        own.branch(body)
        own.position_at_end(body)
        with tracing(own, target()):
            unit, *operands = (Value(argument, np.int64) for argument in function.args)
            getattr(_Unit(unit), instruction)(*operands)
        own.ret_void()
    return module.globals[name]


def run(instruction, *operands):
    """Stands in for `amx.run`."""
    assert all(0 <= each < _REGISTERS for each in operands if isinstance(each, int))
    kernel = builder().function
    if not hasattr(kernel, "unit"):
        with builder().goto_entry_block():
            slot = builder().alloca(ir.IntType(8), 64 + _REGISTERS * _ROWS * _BYTES)
            kernel.unit = Pointer.at(Pointer(slot, np.uint8).address(), np.uint8)
            kernel.unit[0] = _zeros().view(np.uint8)
    numbers = [o.address() if isinstance(o, Pointer) else as_index(o) for o in (kernel.unit, *operands)]
    builder().call(_function(instruction, len(numbers)), [number.raw for number in numbers])
