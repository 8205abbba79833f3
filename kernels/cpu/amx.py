"""Intel's matrix unit, for activations with a scale for each 32. `planes.py` takes the others.

Operands  A panel's words, made signed, are one operand of `tdpbssd`, and the codes of a few tokens the other.
Scales    change with every group, so each group's sums go through memory to the vector unit. That takes the
          float steps of `dot.py`, and so gives the same bits.
Stages    Matrix loads and stores are not forwarded. So copying a block of x, multiplying it, storing its sums
          and scaling them happen in different turns of one loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from llvmlite import ir

from quantkit.kernels.cpu import super_blocks
from quantkit.kernels.cpu.activations import Activations
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import loop, when
from quantkit.kernels.cpu.compiler.memory import GROUP, X_BLOCK_WORDS
from quantkit.kernels.cpu.compiler.values import Pointer, Value, as_index, constant, intrinsic, table, target
from quantkit.kernels.cpu.dot import Sums, add_scaled
from quantkit.kernels.cpu.panel import Panel
from quantkit.kernels.cpu.unpack import Coding

TOKENS = 12
"""At once. By two tiles, their sums and the scales fill the vector registers."""
LEAST_TOKENS = 32
"""Of a batch. With fewer, padding to a multiple of TOKENS costs more than the unit gains."""

_SUMS, _WEIGHTS, _INPUTS = (0, 1), (2, 3), 4  # registers
_SHAPES = [(TOKENS, 64)] * 2 + [(GROUP // 4, 64)] * 2 + [(TOKENS, GROUP)]
_COPY_AHEAD, _MULTIPLY_AHEAD, _STORE_AHEAD = 4, 2, 1  # in blocks of x, before the scaling
_KEPT_BLOCKS, _KEPT_SUMS = 8, 2


def is_used(coding: Coding, x: Pointer) -> bool:
    """Groups of 16 have twice the sums to store, which makes them slower than with VNNI."""
    suits = coding.largest is not None and coding.size == GROUP
    return target().has_amx and suits and not super_blocks.is_used(x)


def run(instruction: str, *operands: int | Pointer | Value) -> None:
    """Plain numbers name registers."""
    arguments = (constant(o, np.int8) if isinstance(o, int) else o for o in operands)
    intrinsic(f"llvm.x86.{instruction}", ir.VoidType(), *arguments)


@contextmanager
def set_to(shapes: Sequence[tuple[int, int]], is_needed: Value) -> Iterator[None]:
    """Gives each register so many rows and bytes.

    Puts the thread's settings back afterwards: ggml, if in the same process, makes its own only once.
    """
    settings = np.zeros(64, np.uint8)
    palette, row_bytes, rows = settings[:1], settings[16:48].view(np.uint16), settings[48:]
    palette[0] = 1
    rows[: len(shapes)], row_bytes[: len(shapes)] = zip(*shapes, strict=True)
    found = simd.in_memory(simd.zeros(target().lanes))
    with when(is_needed):
        run("sttilecfg", found)
        run("ldtilecfg", table(settings))
    yield
    with when(is_needed):
        run("ldtilecfg", found)


def configured(coding: Coding, x: Pointer, tokens: Value) -> AbstractContextManager[None]:
    return set_to(_SHAPES, tokens >= LEAST_TOKENS) if is_used(coding, x) else nullcontext()


def accumulate(
    sums: Sums,
    panel: Panel,
    x_blocks: Value,
    tokens: Sequence[Pointer],
    scratch: Pointer,
    meanwhile: Callable[[int, int], None],
) -> None:
    """Add so many blocks of TOKENS tokens, times a panel of two tiles with signed codes."""
    lanes, stride, dots = target().lanes, as_index(simd.CACHE_LINE), scratch.view(np.int32)
    copies = dots + _KEPT_SUMS * len(_SUMS) * TOKENS * lanes

    def copy_of(x_block: Value, token: int = 0) -> Pointer:
        return copies + (x_block % _KEPT_BLOCKS * TOKENS + token) * X_BLOCK_WORDS

    def dots_of(x_block: Value, tile: int) -> Pointer:
        return dots + (x_block % _KEPT_SUMS * len(_SUMS) + tile) * (TOKENS * lanes)

    def copy(x_block: Value) -> None:
        """An operand's rows must be evenly spaced, and an expert's tokens are not."""
        for token, source in enumerate(tokens):
            copy_of(x_block, token)[0] = source.load(x_block * X_BLOCK_WORDS, X_BLOCK_WORDS)

    def multiply(x_block: Value) -> None:
        run("tileloadd64", _INPUTS, copy_of(x_block), stride)
        for tile, (total, weights) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            run("tileloadd64", weights, panel.start_of(x_block, tile), stride)
            run("tilezero", total)
            run("tdpbssd", total, _INPUTS, weights)

    def store(x_block: Value) -> None:
        for tile, total in enumerate(_SUMS):
            run("tilestored64", total, dots_of(x_block, tile), stride)

    def scale(x_block: Value) -> None:
        (groups,) = panel.groups(x_block)
        for token, row in enumerate(sums):
            meanwhile(token, TOKENS)
            x = Activations(copy_of(x_block, token), 0, GROUP)
            for tile, (total, group) in enumerate(zip(row, groups, strict=True)):
                add_scaled(total, dots_of(x_block, tile).load(token * lanes, lanes), group, x)
            row[-1].set(simd.in_turn(row[-1].get()))

    stages = (store, _STORE_AHEAD), (multiply, _MULTIPLY_AHEAD), (copy, _COPY_AHEAD), (scale, 0)
    for turn in loop(-_COPY_AHEAD, x_blocks):
        for stage, ahead in stages:
            with when((turn + ahead >= 0) & (turn + ahead < x_blocks)):
                stage(turn + ahead)
