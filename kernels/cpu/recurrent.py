"""Causal convolution, the gated delta rule and Mamba-2, over a step's runs of tokens.

Runs     (first row, rows, source slot, target slot), where a negative source stands for zeros.
Chains   A run may start from what the one before it leaves. Chain i is the runs from `chains[i]` up to
         `chains[i + 1]`, and one job takes them in turn.
States   have a row for each slot. A convolution's is [taps - 1][channels, padded], the oldest token first.
         The others' is [head][tile][row of the head's matrix][STATE_TILE columns].
Jobs     No column of a head's matrix depends on another, so a job is one tile of one chain: 256 jobs for 32
         heads of 128. A convolution's job is CONV_CHANNELS channels of one chain.
Traffic  A run is the chunk: its first token brings the tile from memory, and the others find it in the
         first-level cache (8 KiB for 128 rows). Each token sweeps it once, and the last asks for the next.
Same     Every token takes the same float steps, so its bits do not depend on where runs are cut. Turning a
         chunk into matrix products would give that up, to save one of a value's three or four operations.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, in_batches, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Index, Pointer, Rows, Value, minimum, select
from quantkit.kernels.cpu.rowwise import applied
from quantkit.kernels.cpu.shapes import CONV_CHANNELS, STATE_TILE, StateHeads
from quantkit.reference import formulas

_ROWS_AT_ONCE = 4
_TOKENS_AHEAD = 3  # the rows of an input are pages apart, so the hardware does not fetch the next one


class _Run(NamedTuple):
    first: Value
    stop: Value
    states: Rows
    source: Value
    target: Value

    def before(self, row: Value) -> Pointer:
        """The job's part of the state that a row starts from."""
        return self.states[select(row.equals(self.first), self.source, self.target)]

    @property
    def after(self) -> Pointer:
        return self.states[self.target]


def runs_of(runs: Rows, chain: Pointer, states: Rows, clear: Callable[[Pointer], None]) -> Iterator[_Run]:
    """A state that nothing feeds fades into subnormal numbers and stays there, so they are taken as zeros."""
    with simd.flushing_subnormals():
        for index in loop(chain[0], chain[1]):
            first, rows, source, target = (runs[index][field] for field in range(4))
            with when(source < 0):
                clear(states[target])
            yield _Run(first, first + rows, states, select(source < 0, target, source), target)


@kernel("out", "states")
def causal_conv(
    job: Job,
    out: Rows,
    states: Rows,
    runs: Rows,
    chains: Pointer,
    x: Rows,
    weights: Rows,
    width: Value,
    *,
    taps: int,
    silu: bool,
) -> None:
    """`weights` has a row for each tap, and then the bias. `width` is a whole number of groups."""
    jobs = (width + (CONV_CHANNELS - 1)) // CONV_CHANNELS
    begin = job.index % jobs * CONV_CHANNELS
    end = minimum(begin + CONV_CHANNELS, width)

    def clear(state: Pointer) -> None:
        for column in loop(begin, end, GROUP):
            for tap in range(taps - 1):
                state[tap * width + column] = simd.zeros(GROUP)

    for run in runs_of(runs, chains + job.index // jobs, states, clear):
        for row in loop(run.first, run.stop):
            before, after = run.before(row), run.after
            for column in loop(begin, end, STATE_TILE):
                for rows in (x, out):
                    simd.prefetch(rows[row + _TOKENS_AHEAD] + column, 0)
                window = [before.load(tap * width + column, STATE_TILE) for tap in range(taps - 1)]
                window.append(x[row].load(column, STATE_TILE))
                total = weights[taps].load(column, STATE_TILE)
                for tap, values in enumerate(window):
                    total = simd.multiply_add(values, weights[tap].load(column, STATE_TILE), total)
                for tap, values in enumerate(window[1:]):
                    after[tap * width + column] = values
                out[row][column] = applied(formulas.silu(formulas.COPY), total) if silu else total


class _Tile:
    """A job's columns of one head."""

    def __init__(self, job: Job, heads: Value, shape: StateHeads) -> None:
        number = job.index % (heads * shape.tiles)
        self.chain, self.head = job.index // (heads * shape.tiles), number // shape.tiles
        self._shape, self._within = shape, number % shape.tiles * STATE_TILE
        self._column = self.head * shape.columns + self._within
        self._start = number * shape.rows * STATE_TILE

    def runs(self, runs: Rows, chains: Pointer, states: Rows) -> Iterator[_Run]:
        return runs_of(runs, chains + self.chain, states.starting_at(0, self._start), self._clear)

    def _clear(self, state: Pointer) -> None:
        for row in loop(0, self._shape.rows):
            state[row * STATE_TILE] = simd.zeros(STATE_TILE)

    def read(self, row: Pointer) -> Value:
        """Past the head's end come its neighbour's values, in lanes that are never written out."""
        return row.load(self._column, STATE_TILE)

    def write(self, row: Pointer, values: Value) -> None:
        rest = self._shape.columns % STATE_TILE
        is_whole = self._within + STATE_TILE <= self._shape.columns
        with when(is_whole):
            row[self._column] = values
        if rest:
            with when(is_whole.equals(False)):
                for lane in range(rest):
                    row[self._column + lane] = values.lane(lane)

    def prefetch(self, row: Value, columns: list[Rows], vectors: list[Rows]) -> None:
        for rows in columns:
            simd.prefetch(rows[row + _TOKENS_AHEAD] + self._column, 0)
        for rows in vectors:
            simd.prefetch(rows[row + _TOKENS_AHEAD], 0, 4 * self._shape.rows)

    def products(self, vectors: list[Pointer], row_of: Callable[[Index], Value]) -> list[Value]:
        """Each vector times the matrix that has those rows. Odd and even rows have a sum each."""
        sums = [[Variable(simd.zeros(STATE_TILE)) for _ in range(2)] for _ in vectors]
        for first, size in in_batches(0, self._shape.rows, [_ROWS_AT_ONCE, self._shape.rows % _ROWS_AT_ONCE]):
            for offset in range(size):
                values = row_of(first + offset)
                for vector, pair in zip(vectors, sums, strict=True):
                    total = pair[offset % 2]
                    total.set(simd.multiply_add(values, vector[first + offset], total.get()))
        return [even.get() + odd.get() for even, odd in sums]

    def recall(self, state: Pointer, key: Pointer) -> Value:
        return self.products([key], lambda index: state.load(index * STATE_TILE, STATE_TILE))[0]

    def update(
        self,
        run: _Run,
        row: Value,
        decay: Value | Pointer,
        key: Pointer,
        change: Value,
        readers: list[Pointer],
        last: bool,
    ) -> list[Value]:
        """`state = decay * state + outer(key, change)`, and then each reader times the state."""
        before, after = run.before(row), run.after

        def updated(index: Index) -> Value:
            if last:
                simd.prefetch(run.states[run.source] + (index + self._shape.rows) * STATE_TILE, 0)
            kept = before.load(index * STATE_TILE, STATE_TILE)
            faded = kept * (decay[index] if isinstance(decay, Pointer) else decay)
            values = simd.multiply_add(change, key[index], faded)
            after[index * STATE_TILE] = values
            return values

        return self.products(readers, updated)


def _tokens(
    run: _Run, factors_of: Callable[[Value], list[Value]]
) -> Iterator[tuple[Value, bool, list[Value]]]:
    """Each row, whether it is the last, and its factors. Python runs the body twice.

    Factors take a long chain of operations, so they are made a token early, and overlap with the sweep.
    """
    upcoming = [Variable(factor) for factor in factors_of(run.first)]
    for row in loop(run.first, run.stop - 1):
        factors = [each.get() for each in upcoming]
        for each, factor in zip(upcoming, factors_of(row + 1), strict=True):
            each.set(simd.in_turn(factor))
        yield row, False, factors
    yield run.stop - 1, True, [each.get() for each in upcoming]


def _inverse_length(vector: Pointer, size: int, epsilon: Value) -> Value:
    squares = simd.zeros(STATE_TILE)
    for first in range(0, size, STATE_TILE):
        values = vector.load(first, min(size - first, STATE_TILE)).padded(STATE_TILE)
        squares = simd.multiply_add(values, values, squares)
    return 1.0 / simd.square_root(simd.total(squares) + epsilon)


def _by_channel(
    tile: _Tile, run: _Run, inputs: list[Rows], out: Rows, epsilon: Value, size: int, scratch: Pointer
) -> None:
    """The delta rule with a decay for each row of a head's matrix, which is read by the key times those."""
    (q, k, v, log_decay, beta), decays, faded = inputs, scratch, scratch + (size + STATE_TILE)
    for row in loop(run.first, run.stop):
        tile.prefetch(row, [v, out], [q, k])
        for index in loop(0, size, STATE_TILE):
            decays[index] = decay = simd.exp(log_decay[row].load(tile.head * size + index, STATE_TILE))
            faded[index] = decay * k[row].load(index, STATE_TILE)
        q_scale, k_scale = (_inverse_length(x[row], size, epsilon) for x in (q, k))
        error = simd.multiply_add(tile.recall(run.before(row), faded), -k_scale, tile.read(v[row]))
        change = error * (beta[row][tile.head] * k_scale)
        (result,) = tile.update(run, row, decays, k[row], change, [q[row]], True)
        tile.write(out[row], result * (q_scale * (1 / math.sqrt(size))))


@kernel("out", "states")
def delta_rule(
    job: Job,
    out: Rows,
    states: Rows,
    runs: Rows,
    chains: Pointer,
    q: Rows,
    k: Rows,
    v: Rows,
    log_decay: Rows,
    beta: Rows,
    heads: Value,
    key_heads: Value,
    neighbours: Value,
    epsilon: Value,
    *,
    shape: StateHeads,
    by_channel: bool = False,
) -> None:
    """So many `neighbours` among the heads share a key head, and after the last key head comes the first.

    q and k are used as they are, and the products are divided by their lengths. A token's sweep also takes
    what the state holds for the next token's key.
    """
    tile = _Tile(job, heads, shape)
    q, k = (x.starting_at(0, tile.head // neighbours % key_heads * shape.rows) for x in (q, k))

    def factors(row: Value) -> list[Value]:
        lengths = [_inverse_length(x[row], shape.rows, epsilon) for x in (q, k)]
        return [*lengths, simd.exp(log_decay[row][tile.head]), beta[row][tile.head]]

    for run in tile.runs(runs, chains, states):
        if by_channel:
            _by_channel(
                tile, run, [q, k, v, log_decay, beta], out, epsilon, shape.rows, job.scratch.view("f4")
            )
            continue
        recalled = Variable(tile.recall(run.before(run.first), k[run.first]))
        for row, last, (q_scale, k_scale, decay, rate) in _tokens(run, factors):
            if not last:
                tile.prefetch(row, [v, out], [q, k])
            error = simd.multiply_add(recalled.get(), -(decay * k_scale), tile.read(v[row]))
            change, readers = error * (rate * k_scale), [q[row], k[row + 1]]
            results = tile.update(run, row, decay, k[row], change, readers[:1] if last else readers, last)
            tile.write(out[row], results[0] * (q_scale * (1 / math.sqrt(shape.rows))))
            if not last:
                recalled.set(results[1])


@kernel("out", "states")
def mamba2(
    job: Job,
    out: Rows,
    states: Rows,
    runs: Rows,
    chains: Pointer,
    x: Rows,
    b: Rows,
    c: Rows,
    dt: Rows,
    a: Pointer,
    d: Pointer,
    heads: Value,
    neighbours: Value,
    *,
    shape: StateHeads,
) -> None:
    """So many `neighbours` among the heads share a group of b and c."""
    tile = _Tile(job, heads, shape)
    b, c = (rows.starting_at(0, tile.head // neighbours * shape.rows) for rows in (b, c))

    def factors(row: Value) -> list[Value]:
        return [dt[row][tile.head], simd.exp(dt[row][tile.head] * a[tile.head])]

    for run in tile.runs(runs, chains, states):
        for row, last, (step, decay) in _tokens(run, factors):
            if not last:
                tile.prefetch(row, [x, out], [b, c])
            values = tile.read(x[row])
            (result,) = tile.update(run, row, decay, b[row], values * step, [c[row]], last)
            tile.write(out[row], simd.multiply_add(values, d[tile.head], result))
