"""The stages around the experts' matmuls: `route`, `group`, `read_ahead`, `activate` and `combine`.

Pairs    A pair is one token sent to one expert. Pairs are sorted by expert, so each expert multiplies one run
         of them and its weights are read once in a step. Inputs are not copied: a pair names its token's row
         in `sources`, and its expert in `owners`.
Batches  (expert, first pair, pairs), for the chosen experts alone. Their count sets the matmuls' number of
         jobs.
Choices  [token][rank]: first the expert, and once grouped, the pair. Results are summed by rank, so they do
         not depend on the other tokens of the step. A choice that is left to a GPU is -1, and has no pair.
"""

import ctypes
import mmap
import sys
from functools import partial

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, call, loop, when
from quantkit.kernels.cpu.compiler.jit import Job, kernel
from quantkit.kernels.cpu.compiler.memory import GROUP, round_up
from quantkit.kernels.cpu.compiler.values import (
    Index,
    Pointer,
    Rows,
    Value,
    as_index,
    constant,
    maximum,
    minimum,
    select,
)
from quantkit.kernels.cpu.pieces import write_piece
from quantkit.kernels.cpu.rowwise import applied, write_row
from quantkit.kernels.cpu.shapes import BATCH_TOKENS
from quantkit.reference.formulas import Formula
from quantkit.reference.router import LEAST_SUM, Router

READERS = 4
"""Jobs of `read_ahead` for each batch."""

_ADVICE_BYTES = 128 << 10  # Linux reads no more than a disk's readahead for one call, and this is the default


@kernel("choices", "weights", "work", "batches", "batch_count", "sources", "owners", "starts")
def route(
    job: Job,
    weights: Rows,
    work: Rows,
    logits: Rows,
    bias: Rows,
    scale: Value,
    choices: Rows,
    batches: Rows,
    batch_count: Pointer,
    sources: Pointer,
    owners: Pointer,
    starts: Pointer,
    tokens: Pointer,
    *,
    routing: Router,
) -> None:
    """One job routes one token. A lone token is also grouped, which saves decoding a barrier.

    A row of `work` has room for four arrays of the experts, each padded to whole groups.
    """
    row, experts = job.index, routing.experts
    probabilities, scores, *spare = (work[row] + index * round_up(experts, GROUP) for index in range(4))
    _write_probabilities(probabilities, logits[row], routing)
    for first in loop(0, experts, GROUP):
        score = probabilities.load(first, GROUP) + bias[row].load(first, GROUP)
        # NaN wins, so that it reaches the logits and is reported.
        scores[first] = _real(select(score.equals(score), score, np.inf), first, experts)
    if routing.groups > 1:
        scores = _in_best_groups(scores, spare[0], spare[1], routing)
    total = Variable(simd.zeros(1))
    for rank in loop(0, routing.used):
        expert = choices[row][rank] = _take_best(scores, experts)
        weights[row][rank] = probabilities[expert]
        total.set(total.get() + probabilities[expert])
    factor = scale / maximum(total.get(), LEAST_SUM) if routing.normalise else scale
    for rank in loop(0, routing.used):
        weights[row][rank] = weights[row][rank] * factor
    with when(tokens[0].equals(1)):
        _group(choices, batches, batch_count, sources, owners, starts, 1, routing)


def _real(values: Value, first: Value, count: int) -> Value:
    return select(simd.below(count - first, GROUP), values, -np.inf)


def _largest(values: Pointer, count: int) -> Value:
    best = Variable(constant(-np.inf, np.float32).broadcast(GROUP))
    for first in loop(0, count, GROUP):
        best.set(maximum(best.get(), _real(values.load(first, GROUP), first, count)))
    return simd.reduce(best.get(), maximum)


def _take_best(scores: Pointer, count: int) -> Value:
    """Give the first index of the largest score, and strike that out."""
    largest, found = _largest(scores, count), Variable(constant(count - 1, np.int32).broadcast(GROUP))
    for first in loop(0, count, GROUP):
        indices = constant(range(GROUP), np.int32) + first.astype(np.int32)
        found.set(minimum(found.get(), select(scores.load(first, GROUP).equals(largest), indices, count)))
    index = as_index(simd.reduce(found.get(), minimum))
    scores[index] = -np.inf
    return index


def _write_probabilities(probabilities: Pointer, logits: Pointer, routing: Router) -> None:
    experts = routing.experts
    if routing.given:
        for first in loop(0, experts, GROUP):
            probabilities[first] = logits.load(first, GROUP)
        return
    if routing.sigmoid:
        for first in loop(0, experts, GROUP):
            probabilities[first] = 1.0 / (simd.exp(-_real(logits.load(first, GROUP), first, experts)) + 1.0)
        return
    largest, sums = _largest(logits, experts), Variable(simd.zeros(GROUP))
    for first in loop(0, experts, GROUP):
        powers = probabilities[first] = simd.exp(_real(logits.load(first, GROUP), first, experts) - largest)
        sums.set(sums.get() + powers)
    total = simd.total(sums.get())
    for first in loop(0, experts, GROUP):
        probabilities[first] = probabilities.load(first, GROUP) / total


def _in_best_groups(scores: Pointer, allowed: Pointer, merits: Pointer, routing: Router) -> Pointer:
    """Give the scores with minus infinity outside the best groups."""
    size, nothing = routing.experts // routing.groups, constant(-np.inf, np.float32)
    for number in loop(0, routing.groups):
        best, second = Variable(nothing), Variable(nothing)
        for expert in loop(number * size, (number + 1) * size):
            second.set(maximum(second.get(), minimum(best.get(), scores[expert])))
            best.set(maximum(best.get(), scores[expert]))
        merits[number] = best.get() + second.get() if size > 1 and not routing.groups_by_best else best.get()
    for first in loop(0, routing.experts, GROUP):
        allowed[first] = nothing.broadcast(GROUP)
    for _ in loop(0, routing.groups_used):
        first = _take_best(merits, routing.groups) * size
        allowed[first] = scores.load(first, size)
    return allowed


@kernel("choices", "batches", "batch_count", "sources", "owners", "starts")
def group(
    job: Job,
    choices: Rows,
    batches: Rows,
    batch_count: Pointer,
    sources: Pointer,
    owners: Pointer,
    starts: Pointer,
    tokens: Pointer,
    *,
    routing: Router,
) -> None:
    """One job sorts all pairs, unless `route` has."""
    _group(choices, batches, batch_count, sources, owners, starts, tokens[0], routing)


@kernel("weights", "pair_count", "choices", "batches", "batch_count", "sources", "owners", "starts")
def take(
    job: Job,
    weights: Rows,
    chosen: Rows,
    pair_count: Pointer,
    choices: Rows,
    batches: Rows,
    batch_count: Pointer,
    sources: Pointer,
    owners: Pointer,
    starts: Pointer,
    tokens: Pointer,
    *,
    routing: Router,
) -> None:
    """In place of `route` and `group`, one job takes the rows of a `graph.offload.ChosenExperts`."""
    for token in loop(0, tokens[0]):
        for rank in loop(0, routing.used):
            expert = as_index(chosen[token].view(np.int32)[rank])
            choices[token][rank] = select(expert < routing.experts, expert, -1)
            weights[token][rank] = chosen[token][rank + routing.used]
    pair_count[0] = _group(choices, batches, batch_count, sources, owners, starts, tokens[0], routing)


def _group(
    choices: Rows,
    batches: Rows,
    batch_count: Pointer,
    sources: Pointer,
    owners: Pointer,
    starts: Pointer,
    tokens: Index,
    routing: Router,
) -> Value:
    """Gives the count of pairs."""
    for expert in loop(0, routing.experts):
        starts[expert] = 0
    for token in loop(0, tokens):
        for rank in loop(0, routing.used):
            with when(choices[token][rank] >= 0):
                starts[choices[token][rank]] += 1
    pairs, count = Variable(0), Variable(0)
    for expert in loop(0, routing.experts):
        start, stop = pairs.get(), pairs.get() + starts[expert]
        for first in loop(start, stop, BATCH_TOKENS):
            batch = batches[count.get()]
            batch[0], batch[1], batch[2] = expert, first, minimum(stop - first, BATCH_TOKENS)
            count.set(count.get() + 1)
        starts[expert] = start
        pairs.set(stop)
    batch_count[0] = count.get()
    for token in loop(0, tokens):
        for rank in loop(0, routing.used):
            with when((expert := choices[token][rank]) >= 0):
                pair = choices[token][rank] = starts[expert]
                sources[pair], owners[pair], starts[expert] = token, expert, pair + 1
    return pairs.get()


def advice_address() -> int | None:
    """Of the system's `madvise`, if it has one."""
    return None if sys.platform == "win32" else ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value


@kernel("batches")  # not written, but the matmuls must wait
def read_ahead(job: Job, batches: Rows, madvise: Value, *stacks: Rows) -> None:
    """Has the system start reading the chosen experts from the file, and nothing else.

    Left to page faults, it would read one small piece at a time, along with the unchosen experts around it.
    """
    expert = batches[job.index // READERS][0]
    for stack in stacks:
        start, stop = stack[expert].address(), stack[expert + 1].address()
        own = (start & -mmap.PAGESIZE) + job.index % READERS * _ADVICE_BYTES
        for first in loop(own, stop, READERS * _ADVICE_BYTES):
            call(madvise, first, minimum(stop - first, _ADVICE_BYTES), constant(mmap.MADV_WILLNEED, np.int32))


@kernel("out", "quantized")
def activate(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    owners: Pointer,
    *operands: Rows,
    formula: Formula,
    products: int,
    quantize: bool,
) -> None:
    """One job does one pair. So many operands have a row for each pair, and the rest one for each expert."""
    pair = job.index
    rows = [each[pair if index < products else owners[pair]] for index, each in enumerate(operands)]
    factors = {read.operand: rows[read.operand][0] for read in formula.reads if read.is_uniform}

    def activated(column: Value) -> Value:
        values = (factors[n] if n in factors else row.load(column, GROUP) for n, row in enumerate(rows))
        return applied(formula, *values)

    write_row(out[pair], quantized[pair] if quantize else None, width, activated)


@kernel("out", "quantized")
def combine(
    job: Job,
    out: Rows,
    quantized: Rows,
    width: Value,
    addend: Rows,
    results: Rows,
    choices: Rows,
    weights: Rows,
    used: Value,
    owners: Pointer,
    *biases: Rows,
    quantize: bool,
) -> None:
    """One job adds up a piece of one token's weighted results. Each of `biases` has a row for each expert."""

    def combined(row: Value, column: Value) -> Value:
        total = Variable(addend[row].load(column, GROUP))
        for rank in loop(0, used):
            with when((pair := choices[row][rank]) >= 0):
                result = results[pair].load(column, GROUP)
                for bias in biases:
                    result += bias[owners[pair]].load(column, GROUP)
                total.set(simd.multiply_add(result, weights[row][rank], total.get()))
        return total.get()

    write_piece(job, out, quantized if quantize else None, width, lambda row: partial(combined, row))
