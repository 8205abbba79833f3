"""Weights whose rows hold codes beside `weight_scale`: FP8, and all the formats of compressed-tensors."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.convert.quantized import (
    Block,
    DecodedWeight,
    Floats,
    Grid,
    Parts,
    Reader,
    column_groups,
    matrix_shape,
    unpacked,
    word_count,
)
from quantkit.convert.weights import FP8, FP8_EXPONENT, Weight, damaged
from quantkit.reference.codebooks import FP4_LEVELS

# For runtimes that round activations or the KV cache to 8 bits or fewer.
_UNNEEDED = re.compile(
    r".*(\.(input|output|[qkv]|kv|prob)_(scale|scale_ub|global_scale|zero_point)|[._]activation_scale)"
)
_SCALES = ("_scale_inv", "_scale")  # the first's name notwithstanding, values are multiplied by either


@dataclass(frozen=True)
class Scaling:
    """What the checkpoint's matrices may have. Each one's shapes tell which."""

    blocks: Sequence[Block]
    bits: Collection[int] = ()
    """Of packed integers."""
    needs_zeros: bool = False


def with_scales(weights: dict[str, Weight], scaling: Scaling) -> dict[str, Weight]:
    joined = {name: weight for name, weight in weights.items() if not _UNNEEDED.fullmatch(name)}
    for name, weight in list(joined.items()):
        if name.endswith(".weight_packed"):
            parts = Parts(joined, weight, name.removesuffix("_packed"))
            made = _fp4(parts, scaling.blocks) if weight.dtype == "U8" else _packed_integers(parts, scaling)
            joined[made.name] = made
        elif (
            weight.dtype in (FP8, "I8") and len(weight.shape) > 1 and not name.endswith((*_SCALES, "_point"))
        ):
            joined[name] = _one_byte_each(Parts(joined, weight, name), scaling)
    return joined


def _scales(parts: Parts) -> Weight:
    scales = parts.take(*_SCALES)
    return replace(scales, dtype=FP8_EXPONENT) if scales.dtype == "U8" else scales


def _one_byte_each(parts: Parts, scaling: Scaling) -> Weight:
    codes = parts.codes
    codes.check(tuple(max(size, 1) for size in codes.shape), also=codes.dtype)
    grid = _grid(parts, codes.shape, scaling.blocks)
    zeros = _plain_zeros(found, grid) if (found := _zero_points(parts, scaling)) else None
    return DecodedWeight.of(codes.name, codes.shape, codes, grid.reader(codes.read, zeros))


def _grid(parts: Parts, shape: tuple[int, ...], blocks: Sequence[Block]) -> Grid:
    grid, indices = Grid(shape, _scales(parts), blocks), parts.find("_g_idx")
    if indices and (indices.integers(shape[-1:]) != -1).any():  # -1 stands for the usual order
        grid.groups = column_groups(indices, shape[-1], grid.shape[-1])
    return grid


def _zero_points(parts: Parts, scaling: Scaling) -> Weight | None:
    return (parts.take if scaling.needs_zeros else parts.find)("_zero_point")


def _plain_zeros(zeros: Weight, grid: Grid) -> Reader:
    zeros = replace(zeros, shape=grid.shape)
    zeros.check(grid.shape, also=FP8 if zeros.dtype == FP8 else "I8")
    return zeros.read


def _packed_integers(parts: Parts, scaling: Scaling) -> Weight:
    """Codes and zero points are signed, and stored with half their range added."""
    codes, (rows, words) = parts.codes, matrix_shape(parts.codes)
    codes.check_integers((rows, words))
    stated_rows, columns = parts.take("_shape").integers((2,), "I64").tolist()
    bits = next((width for width in scaling.bits if word_count(columns, width) == words), 0)
    if not bits or stated_rows != rows:
        raise damaged(codes.path, f"tensor {codes.name[:100]!r} fits neither its stated shape nor num_bits")
    grid, middle = _grid(parts, (rows, columns), scaling.blocks), np.float32(1 << bits - 1)

    def read_codes(start: int, stop: int) -> Floats:
        return unpacked(codes.read_bytes(start, stop).reshape(stop - start, -1), bits, columns) - middle

    zeros = None
    if points := _zero_points(parts, scaling):
        zeros = _packed_zeros(points, grid, bits) if points.dtype == "I32" else _plain_zeros(points, grid)
    return DecodedWeight.of(parts.stem, (rows, columns), codes, grid.reader(read_codes, zeros))


def _packed_zeros(zeros: Weight, grid: Grid, bits: int) -> Reader:
    """These are packed down the columns."""
    zeros.check_integers((word_count(grid.shape[0], bits), grid.shape[1]))

    def read(start: int, stop: int) -> Floats:
        first = start // 32 * 32  # a row whose fields start a word
        words = zeros.read_bytes(word_count(first, bits), word_count(stop, bits)).view("<u4")
        fields = unpacked(words.reshape(-1, grid.shape[1]).T, bits, stop - first).T
        return fields[start - first :] - np.float32(1 << bits - 1)

    return read


def _fp4(parts: Parts, blocks: Sequence[Block]) -> Weight:
    """MXFP4, or NVFP4, whose scales are divided by one of the whole tensor."""
    codes, (rows, pairs), divisor = parts.codes, matrix_shape(parts.codes), np.float32(2)  # of FP4_LEVELS
    codes.check((rows, pairs), also="U8")
    grid = _grid(parts, (rows, 2 * pairs), blocks)
    if grid.scale_type != FP8_EXPONENT:
        (overall := replace(parts.take("_global_scale"), shape=(1,))).check((1,))
        divisor *= overall.read(0, 1)[0]

    def read_codes(start: int, stop: int) -> Floats:
        nibbles = unpacked(codes.read_bytes(start, stop).reshape(-1, pairs), 4, 2 * pairs)
        return FP4_LEVELS[nibbles].astype(np.float32) / divisor

    return DecodedWeight.of(parts.stem, (rows, 2 * pairs), codes, grid.reader(read_codes))
