"""F8_E4M3 spans too few magnitudes to hold weights as they are, so each matrix gets a `.scale` beside it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from quantkit.format import GGUFFile, Tensor
from quantkit.format.floats import finite_peak
from quantkit.format.tensor import MadeTensor
from quantkit.quantizer.encoders import Floats, floats_of
from quantkit.quantizer.source import Piece, Source, Stored, as_stored
from quantkit.reference.plain import E4M3_LARGEST
from quantkit.reference.types import type_named

F8 = type_named("F8_E4M3")
# llama.cpp looks for a scale beside these alone.
_SCALABLE = re.compile(
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"|ssm_(in|out|alpha|beta)))\.weight"
)


def takes_scale(name: str) -> bool:
    return bool(_SCALABLE.fullmatch(name))


def scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def new_scales(file: GGUFFile, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Those that the file lacks, as ones."""
    counts = {scale_name(tensor.name): math.prod(tensor.shape[:-2]) for tensor in matrices}
    return [
        MadeTensor(name, (count,), partial(np.ones, count, np.float32))
        for name, count in counts.items()
        if name not in file.tensors
    ]


def stored_scales(source: Source, name: str) -> Floats:
    """For each expert of that tensor, or for its only matrix."""
    if scale_name(name) not in source.header.tensors:
        return np.ones(math.prod(source.header.tensors[name].shape[:-2]), np.float32)
    return np.concatenate([floats_of(*piece.read()).ravel() for piece in source.pieces(scale_name(name))])


def rescaled(source: Source, names: Sequence[str]) -> Source:
    """With those matrices stretched to fill F8_E4M3's range, and their scales shrunk to match."""
    divisors, matrix_of = cache(partial(_divisors, source)), {scale_name(name): name for name in names}

    def pieces(name: str) -> Iterator[Piece]:
        if matrix := matrix_of.get(name):
            scales = (stored_scales(source, matrix) * divisors(matrix))[None]
            yield Piece(range(1), partial(as_stored, scales), name)
            return
        for piece in source.pieces(name):
            if name in names:
                divisor = divisors(name)[piece.rows.start // source.header.tensors[name].shape[-2]]
                piece = replace(piece, read=partial(_divided, piece, divisor))
            yield piece

    scales = new_scales(source.header, [source.header.tensors[name] for name in names])
    return replace(source, header=source.header.with_tensors(scales), pieces=pieces)


def _divided(piece: Piece, divisor: np.float32) -> Stored:
    return as_stored(floats_of(*piece.read()) / divisor)


def _divisors(source: Source, name: str) -> Floats:
    shape = source.header.tensors[name].shape
    peaks = np.zeros(math.prod(shape[:-2]), np.float32)
    for piece in source.pieces(name):
        matrix = piece.rows.start // shape[-2]
        peaks[matrix] = max(peaks[matrix], finite_peak(floats_of(*piece.read())))
    return np.where(peaks > 1e-30, peaks / np.float32(E4M3_LARGEST), np.float32(1))
