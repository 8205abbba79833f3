"""A file's values under the names that conversion gives them, however the file fuses its matrices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.format import GGUFFile, Tensor
from quantkit.format.decoding import Decoding
from quantkit.format.floats import Floats
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.fused import fusions_of


@dataclass(frozen=True)
class Stored:
    """Runs of values, each in one of the file's tensors. End to end, they are a tensor of the layout."""

    spans: list[tuple[Tensor, range]]

    def read(self, start: int, stop: int, decoding: Decoding) -> Floats:
        parts = []
        for tensor, span in self.spans:
            if wanted := span[max(start, 0) : max(stop, 0)]:
                parts.append(_values(tensor, wanted, decoding))
            start, stop = start - len(span), stop - len(span)
        return np.concatenate(parts)


def stored_tensors(file: GGUFFile, decoder: Decoder) -> dict[str, Stored]:
    found = {name: Stored([(tensor, range(tensor.size))]) for name, tensor in file.tensors.items()}
    for index in range(decoder.layer_count):
        for fused, parts in fusions_of(decoder, index).items():
            for suffix in ("weight", "bias"):
                whole, *names = (f"blk.{index}.{stem}.{suffix}" for stem in (fused, *parts))
                if tensor := file.tensors.get(whole):
                    for name, rows in zip(names, parts.values(), strict=True):
                        found.setdefault(name, Stored(list(_spans(tensor, rows))))
                elif all(name in file.tensors for name in names):
                    matrices = zip(*(_spans(file.tensors[name], slice(None)) for name in names), strict=True)
                    found[whole] = Stored([span for spans in matrices for span in spans])
    return found


def _spans(tensor: Tensor, rows: slice) -> Iterator[tuple[Tensor, range]]:
    """Those rows of each matrix. A vector's rows are its values."""
    height, width = tensor.shape[-2:] if len(tensor.shape) > 1 else (tensor.size, 1)
    taken = range(height)[rows]
    for first in range(0, tensor.size, height * width):
        yield tensor, range(first + taken.start * width, first + taken.stop * width)


def _values(tensor: Tensor, wanted: range, decoding: Decoding) -> Floats:
    size, nbytes = tensor.ggml_type.block_size, tensor.ggml_type.block_bytes
    first, last = wanted.start // size, math.ceil(wanted.stop / size)
    values = decoding.values(tensor, tensor.data.reshape(-1)[first * nbytes : last * nbytes])
    tensor.release(first * nbytes, last * nbytes)
    return values[wanted.start - first * size :][: len(wanted)]
