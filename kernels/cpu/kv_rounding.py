"""The Hadamard transform and the 4-bit codes of `reference/kv_cache.py`, with the same bits."""

import numpy as np

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.flow import Variable, loop
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Pointer, Value, constant, maximum, minimum, select
from quantkit.kernels.cpu.hadamard import butterflies
from quantkit.reference.operations import HALF_MAX


def transformed(head: Value, block: int, scratch: Pointer) -> Value:
    """Each block of a head, through scratch."""
    if block == 1:
        return head
    floats, run = scratch.view(np.float32), max(block, GROUP) if head.lanes % GROUP == 0 else block
    floats[0] = head * block**-0.5
    for first in loop(0, head.lanes, run):
        floats[first] = butterflies(floats.load(first, run), block)
    return floats.load(0, head.lanes)


def to_nibbles(values: Value, peaks: range) -> tuple[Value, Value]:
    """A group as the four words of `kv_cache.py`, and its scale."""
    values = minimum(maximum(values, -HALF_MAX), HALF_MAX)
    bits = values.view(np.uint32)
    largest = simd.reduce(bits << 1 | bits >> 31, maximum)
    peak = (largest >> 1 | largest << 31).view(np.float32)
    is_usable = (largest >> 1).view(np.float32) > 1e-30
    fine = simd.nearest_integers(values * select(is_usable, -2048.0 / peak, 0.0))

    def codes_at(eighths: Value) -> Value:
        return minimum(maximum((fine * eighths.astype(np.int32) + (1 << 13)) >> 14, -8), 7)

    best = [Variable(64), Variable(constant(256, np.float32)), Variable(constant(1, np.float32))]
    for eighths in loop(peaks.start, peaks.stop, peaks.step):
        codes, (_, best_products, best_squares) = codes_at(eighths), (each.get() for each in best)
        products, squares = (simd.total(codes * x).astype(np.float32) for x in (fine, codes))
        wins = products * products * best_squares > best_products * best_products * squares
        for kept, own in zip(best, (eighths, products, squares), strict=True):
            kept.set(select(wins, own, kept.get()))
    eighths, products, squares = (each.get() for each in best)
    nibbles = (codes_at(eighths) & 15) << constant([i % 16 // 2 * 4 for i in range(GROUP)], np.int32)
    words = [nibbles.shuffle([i, i + 1, i + 16, i + 17]) for i in range(0, 16, 2)]
    return sum(words[1:], words[0]), peak * (-1 / 2048) * (products / squares)
