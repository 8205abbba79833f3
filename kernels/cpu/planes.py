"""The matmul for many tokens on Intel's matrix unit, in integers across a super-block (`super_blocks.py`).

Planes    A weight in its block's units, `step * (code - zero)`, fits 16 bits. A panel has the low bytes of
          those as one unsigned operand and the high bytes as a signed one, for a super-block of two tiles.
          Where a byte is enough there is one plane.
Products  16 tokens by 64 columns by 16 rows, which fills every register. Four sums are kept, one for each
          tile and plane, and each is stored once for a super-block.
Stages    Matrix loads and stores are not forwarded. So the vector unit scales the sums of the turn before,
          and copies the codes for the turn after, unless their rows are evenly spaced as they are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from quantkit.kernels.cpu import amx, super_blocks
from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop, when
from quantkit.kernels.cpu.compiler.memory import SUPER_BLOCK
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    as_index,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
)
from quantkit.kernels.cpu.sweeps import PAIR, sums_so_far
from quantkit.kernels.cpu.tiles import Tile
from quantkit.kernels.cpu.unpack import CODINGS, Coding, Group
from quantkit.kernels.cpu.unpack.blocks import block_bytes
from quantkit.reference.types import GGMLType

LEAST_TOKENS = 12
"""Of a batch. Counts of instructions say that the planes pay from about half as many; none was timed."""

_TOKENS, _LANES, _LINE = 16, 16, simd.CACHE_LINE  # a register's rows, and a row's words and bytes
_STEPS, _WORDS = SUPER_BLOCK // _LINE, SUPER_BLOCK // 4
_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # registers
_SHAPES = [(_TOKENS, _LINE)] * 8
_HELD_OFFSETS = 8  # of each tile, in vector registers


def _planes_of(group: Group, coding: Coding, neighbours: Value) -> Iterator[list[Value]]:
    """For each word, its planes. A single plane has the weights negated."""
    assert group.step is not None
    step = -group.step if coding.fits_byte else group.step
    twice = step.view(np.int16).shuffle([lane & -2 for lane in range(2 * _LANES)])
    factors, base = [(twice & 0xFF).view(np.int8), (twice << 8).view(np.int8)], twice * coding.zero
    is_odd = constant([at % 2 for at in range(_LINE)], np.uint8) > 0

    def swapped(octets: Value) -> Value:
        return Value(intrinsic("llvm.x86.avx512.pshuf.b.512", octets.raw.type, octets, neighbours), np.uint8)

    for word in group.words:
        even, odd = ((simd.byte_products(word.view(np.uint8), f) - base).view(np.uint8) for f in factors)
        low = select(is_odd, swapped(odd), even)
        yield [low] if coding.fits_byte else [low, select(is_odd, odd, swapped(even))]


class _Panel:
    """Each tile has vectors in the order [plane][word], then its unit and its offsets."""

    def __init__(self, scratch: Pointer, coding: Coding) -> None:
        self.coding, self.planes, self.groups = (
            coding,
            1 if coding.fits_byte else 2,
            SUPER_BLOCK // coding.size,
        )
        self._start, self._vectors = scratch.view(np.int32), self.planes * _WORDS + 1 + self.groups
        self.end = self.word(PAIR, 0, 0)

    def word(self, tile: Index, plane: int, index: int) -> Pointer:
        return self._start + (tile * self._vectors + plane * _WORDS + index) * _LANES

    def _factor(self, tile: Index, index: int) -> Pointer:
        return self.word(tile, self.planes, index).view(np.float32)

    def unit(self, tile: int) -> Value:
        return self._factor(tile, 0).load(0, _LANES)

    def offsets(self, tile: int) -> list[Value]:
        count = self.groups if self.coding.has_offset else 0
        return [self._factor(tile, 1 + group).load(0, _LANES) for group in range(count)]

    def fill(self, source: Tile, block: Value, tile: Value) -> None:
        # Hidden from LLVM, which would turn each masked shuffle into a permute of three times the cost.
        neighbours = simd.in_turn(constant([at % 16 ^ 1 for at in range(_LINE)], np.uint8))
        for number, group in enumerate(self.coding.unpack(source.block(block))):
            source.prefetch(block, number, self.groups)
            words = _planes_of(group, self.coding, neighbours)
            for index, planes in enumerate(words, number * self.coding.word_count):
                for plane, vector in enumerate(planes):
                    self.word(tile, plane, index)[0] = vector.view(np.int32)
            if group.offset is not None:
                self._factor(tile, 1 + number)[0] = group.offset
            simd.in_turn(vector)  # or LLVM would unpack far ahead, and spill
        assert group.unit is not None
        self._factor(tile, 0)[0] = group.unit


@dataclass(frozen=True)
class _Pass:
    """A filled panel, and what it multiplies. A turn is named by its first token."""

    panel: _Panel
    x: Callable[[Value], Pointer]
    """A token's super-block."""
    tokens: Value
    spacing: Value
    """The bytes from each token to the next, or 0 if they vary."""
    so_far: Rows
    out: Rows

    def run(self, meanwhile: Callable[[Value], None]) -> None:
        """`meanwhile` is called with rising numbers, _STEPS times for each turn that multiplies."""
        units = [self.panel.unit(tile) for tile in range(PAIR)]
        offsets = [self.panel.offsets(tile) for tile in range(PAIR)]
        held = offsets if len(offsets[0]) <= _HELD_OFFSETS else None
        share = _TOKENS // _STEPS
        self._copy(as_index(0))
        for turn in loop(0, self.tokens + _TOKENS, _TOKENS):
            self._copy(turn + _TOKENS)
            codes = self._codes(turn)
            for step in range(_STEPS):
                with when(turn < self.tokens):
                    self._multiply(turn, codes, step)
                    meanwhile(turn // share + step)
                first = turn - _TOKENS + step * share
                for token in loop(maximum(first, 0), minimum(first + share, self.tokens)):
                    self._scale(token, units, held)

    def _dots(self, token: Value, tile: int, plane: int) -> Pointer:
        return self.panel.end + (_SUMS[tile][plane] * 2 * _TOKENS + token % (2 * _TOKENS)) * _LANES

    def _copy_of(self, token: Value) -> Pointer:
        return self.panel.end + 2 * PAIR * 2 * _TOKENS * _LANES + token % (2 * _TOKENS) * _WORDS

    def _is_in_place(self, turn: Value) -> Value:
        """A register is always loaded whole, which must not pass the last token."""
        return (self.spacing > 0) & (turn + _TOKENS <= self.tokens)

    def _copy(self, turn: Value) -> None:
        """Rows past the last token keep what they had: their sums are never read."""
        for token in loop(turn, select(self._is_in_place(turn), turn, minimum(turn + _TOKENS, self.tokens))):
            self._copy_of(token)[0] = self.x(token).view(np.int32).load(0, _WORDS)

    def _codes(self, turn: Value) -> Rows:
        in_place = Rows(self.x(as_index(0)).view(np.uint8), self.spacing).starting_at(turn, 0)
        return in_place.where(
            self._is_in_place(turn), Rows(self._copy_of(turn).view(np.uint8), as_index(SUPER_BLOCK))
        )

    def _multiply(self, turn: Value, codes: Rows, step: int) -> None:
        """Operands take two registers in turns, as a load waits for the last product that reads its own."""
        inputs, line = _INPUTS[step % 2], as_index(_LINE)
        amx.run("tileloadd64", inputs, codes.start + step * _LINE, codes.stride)
        for index, (tile, plane) in enumerate(product(range(PAIR), range(self.panel.planes))):
            total, weights = _SUMS[tile][plane], _WEIGHTS[index % 2]
            if step == 0:
                amx.run("tilezero", total)
            amx.run("tileloadd64", weights, self.panel.word(tile, plane, step * _LINE // 4), line)
            amx.run("tdpbssd" if plane == self.panel.planes - 1 else "tdpbsud", total, inputs, weights)
            if step == _STEPS - 1:
                amx.run("tilestored64", total, self._dots(turn, tile, plane), line)

    def _scale(self, token: Value, units: list[Value], held: list[list[Value]] | None) -> None:
        x, panel = self.x(token), self.panel
        simd.prefetch(self.x(minimum(token + 2 * _TOKENS, self.tokens - 1)), 0, SUPER_BLOCK + _LINE)
        simd.prefetch(self.out[token + _TOKENS], 0, PAIR * _LINE)
        totals = []
        for tile, unit in enumerate(units):
            total = self.so_far[token].load(tile * _LANES, _LANES)
            for group, offset in enumerate(held[tile] if held else panel.offsets(tile)):
                total = super_blocks.plus_offset(total, offset, x, group, panel.coding.size)
            low, *high = (self._dots(token, tile, plane).load(0, _LANES) for plane in range(panel.planes))
            totals.append(super_blocks.plus_count(total, low + (high[0] << 8) if high else -low, unit, x))
        for tile, total in enumerate(totals):
            self.out[token][tile * _LANES] = total


def _spacing(x: Callable[[Value], Pointer], tokens: Value) -> Value:
    first = x(as_index(0)).address()
    spacing = Variable(x(as_index(1)).address() - first)
    for token in loop(2, tokens):
        spacing.set(select((x(token).address() - first).equals(token * spacing.get()), spacing.get(), 0))
    return spacing.get()


def multiply(
    out: Rows,
    x: Callable[[Value], Pointer],
    tokens: Value,
    tile: Callable[[Value], Tile],
    pairs: Value,
    blocks: Value,
    ggml_type: GGMLType,
    scratch: Pointer,
) -> None:
    """A job's pairs of tiles take turns at each super-block, while the next one's weights are fetched."""
    panel, spacing = _Panel(scratch, CODINGS[ggml_type.name]), _spacing(x, tokens)
    lines, calls = -(-block_bytes(ggml_type) * _LANES // _LINE), (tokens + _TOKENS - 1) // _TOKENS * _STEPS
    pace = (calls + (lines - 1)) // calls

    def add(block: Value, pair: Value) -> None:
        for index in loop(0, PAIR):
            panel.fill(tile(pair * PAIR + index), block, index)
        is_last, ends_row = (pair + 1).equals(pairs), (block + 1).equals(blocks)
        next_pair = select(is_last, select(ends_row, pairs, 0), pair + 1)
        next_block = select(is_last, select(ends_row, 0, block + 1), block)
        starts = [tile(next_pair * PAIR + index).start_of(next_block) for index in range(PAIR)]

        def fetch(number: Value) -> None:
            for line in loop(number * pace, minimum((number + 1) * pace, lines)):
                for start in starts:
                    simd.prefetch(start, line * _LINE, level=2)

        def super_block(token: Value) -> Pointer:
            return x(token) + block * super_blocks.WORDS

        own = out.starting_at(0, pair * (PAIR * _LANES))
        _Pass(panel, super_block, tokens, spacing, sums_so_far(own, block), own).run(fetch)

    with amx.set_to(_SHAPES, tokens > 0):
        for block in loop(0, blocks):
            for pair in loop(0, pairs):
                add(block, pair)
