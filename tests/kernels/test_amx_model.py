"""The AMX path's loops and layouts on any x86 CPU, with a model of the matrix unit's instructions."""

import numpy as np
import pytest
from llvmlite import ir

from quantkit.kernels.cpu import amx
from quantkit.kernels.cpu.compiler import target
from quantkit.kernels.cpu.compiler.flow import loop
from quantkit.kernels.cpu.compiler.values import Pointer, builder, constant
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from tests.kernels.harness import INT8_NMSE, nmse

SHAPES = [(amx.TOKENS, 64)] * 2 + [(8, 64)] * 2 + [(amx.TOKENS, 32)]  # the rows and bytes of each register


class Modelled(target.Target):
    has_amx, lanes = True, 16


def row_of(register, row):
    """In a global, so for one thread."""
    module = builder().module
    if "registers" not in module.globals:
        kind = ir.ArrayType(ir.IntType(8), 1024 * len(SHAPES))
        variable = ir.GlobalVariable(module, kind, "registers")
        variable.initializer, variable.linkage = ir.Constant(kind, None), "private"
    start = Pointer(module.globals["registers"], np.int8).address()
    return Pointer.at(start, np.int8) + 1024 * register + 64 * row


def run(instruction, register, first=None, second=None):
    if instruction.endswith("cfg"):
        return
    rows, size = SHAPES[register]
    for row in loop(0, rows):
        own = row_of(register, row)
        if instruction == "tilezero":
            own[0] = constant(0, np.int8).broadcast(size)
        elif instruction == "tileloadd64":
            own[0] = first.view(np.int8).load(row * second, size)
        elif instruction == "tilestored64":
            first.view(np.int8)[row * second] = own.load(0, size)
        else:
            assert instruction == "tdpbssd"
            for k in loop(0, SHAPES[first][1]):
                words = row_of(second, k // 4).view(np.int32).load(0, 16)
                codes = words << (24 - k % 4 * 8).astype(np.int32) >> 24
                sums = own.view(np.int32)
                sums[0] = sums.load(0, 16) + codes * row_of(first, row)[k].astype(np.int32)


def test_it_gives_the_bits_of_the_vector_unit(monkeypatch):
    host = target.current_target()
    if not host.is_x86:
        pytest.skip("needs x86")
    monkeypatch.setattr(target, "_target_named", lambda _: Modelled(host.triple, "x86-64"))
    monkeypatch.setattr(amx, "_run", run)
    rng, q4_0 = np.random.default_rng(0), type_named("Q4_0")
    data, x = random_blocks(q4_0, 40, 1344, rng), rng.standard_normal((50, 1344), dtype=np.float32)
    matrix = Matrix.of(data, q4_0).repacked(threads=1)
    got = multiply(x, matrix, threads=1)
    assert nmse(got, x @ decode(data, q4_0).T) < INT8_NMSE
    np.testing.assert_array_equal(multiply(x[-7:], matrix, threads=1), got[-7:])
