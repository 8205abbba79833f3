"""Error and speed of every encoder, beside ggml's, on rows of a real model."""

import ctypes
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import quantkit
from bench.common import COUNT, FILE, print_table
from quantkit.quantizer.encoders import encode
from quantkit.reference.decode import decode
from quantkit.reference.types import QUANTIZED_TYPES, GGMLType, type_named

Floats = NDArray[np.float32]
Encode = Callable[[Floats, GGMLType, Floats | None], NDArray[np.uint8]]

_ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_LEAST_SECONDS = 0.05


@dataclass(frozen=True)
class Sample:
    values: Floats
    importance: Floats


class Ggml:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))
        self._library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool

    def has(self, ggml_type: GGMLType) -> bool:
        """Asking an older library for a recent type would abort the process."""
        is_recent = ggml_type.name in ("NVFP4", "Q1_0", "Q2_0")
        return not is_recent or hasattr(self._library, f"quantize_{ggml_type.name.lower()}")

    def encode(self, values: Floats, ggml_type: GGMLType, importance: Floats | None) -> NDArray[np.uint8]:
        rows, columns = values.shape
        out = np.empty((rows, ggml_type.row_bytes(columns)), np.uint8)
        source, target = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(out.ctypes.data)
        if ggml_type.name in ("Q8_1", "Q8_K"):  # meant for activations, so ggml_quantize_chunk lacks them
            function = getattr(self._library, f"quantize_row_q{ggml_type.name[1:]}_ref")
            function(source, target, ctypes.c_int64(values.size))
            return out
        if importance is None and self._library.ggml_quantize_requires_imatrix(ggml_type.id):
            importance = np.ones(columns, np.float32)
        weights = ctypes.c_void_p(None if importance is None else importance.ctypes.data)
        self._library.ggml_quantize_chunk(
            ggml_type.id, source, target, *map(ctypes.c_int64, (0, rows, columns)), weights
        )
        return out


def samples(model: Path, importance: Path, count: int) -> Iterator[Sample]:
    """Evenly spaced rows of each role's matrix in an early, a middle and a late block."""
    with quantkit.open(model) as weights, quantkit.open(importance) as measured:
        for role in _ROLES:
            names = [name for name in weights.tensors if name.startswith("blk.") and f".{role}" in name]
            names = [name for name in names if f"{name}.in_sum2" in measured.tensors and "_inp" not in name]
            names.sort(key=lambda name: int(name.split(".")[1]))
            for name in names[len(names) // 8 :: max(1, len(names) * 3 // 8)]:
                tensor, sums = weights.tensors[name], measured.tensors[f"{name}.in_sum2"]
                columns = tensor.shape[-1]
                if columns % 256:
                    continue
                per_expert = quantkit.dequantize(sums.data, sums.type).reshape(-1, columns)
                expert = int(np.argsort(per_expert.sum(axis=1))[len(per_expert) // 2])
                matrix = tensor.data.reshape(len(per_expert), tensor.shape[-2], -1)[expert]
                rows = np.linspace(0, len(matrix) - 1, max(1, count // columns)).astype(int)
                yield Sample(quantkit.dequantize(matrix[rows], tensor.type), per_expert[expert])


def measure(
    function: Encode, ggml_type: GGMLType, cases: list[Sample], weighted: bool
) -> tuple[NDArray[np.float64], float]:
    """Each sample's squared error, and the CPU seconds for one value."""
    calls = [partial(function, s.values, ggml_type, s.importance if weighted else None) for s in cases]
    calls[0]()  # compiles, or builds ggml's tables
    times: list[float] = []
    while sum(times) < _LEAST_SECONDS:
        start = time.thread_time()
        encoded = [call() for call in calls]
        times.append(time.thread_time() - start)
    errors = [
        (
            np.square(decode(data, ggml_type) - s.values, dtype=np.float64)
            * (s.importance if weighted else 1)
        ).sum()
        for data, s in zip(encoded, cases, strict=True)
    ]
    return np.array(errors), min(times) / sum(s.values.size for s in cases)


def compare(ggml: Ggml, ggml_type: GGMLType, cases: list[Sample]) -> Iterator[str]:
    for weighted in (False, True):
        ours, our_time = measure(encode, ggml_type, cases, weighted)
        theirs, their_time = measure(ggml.encode, ggml_type, cases, weighted)
        ratios = ours / theirs
        yield f"{ratios.mean():.3f} ({ratios.max():.3f})"
        yield f"{1e-6 / our_time:.0f}"
        yield f"{their_time / our_time:.1f}x"


@click.command(help=__doc__)
@click.argument("model", type=FILE)
@click.argument("importance", type=FILE)
@click.argument("libggml_base", type=FILE)
@click.option("--type", "names", multiple=True, help="Only this type. May be repeated.")
@click.option("--values", type=COUNT, default=1 << 17, show_default=True, help="From each matrix.")
def main(model: Path, importance: Path, libggml_base: Path, names: tuple[str, ...], values: int) -> None:
    try:
        types = [type_named(name) for name in names] or QUANTIZED_TYPES
        cases = list(samples(model, importance, values))
    except quantkit.Error as error:
        raise click.ClickException(str(error)) from error
    if not cases:
        raise click.ClickException(f"{importance} covers no matrix of {model} whose rows divide by 256.")
    click.echo(f"{len(cases)} matrices, {sum(s.values.size for s in cases):,} values, one thread", err=True)
    ggml = Ggml(libggml_base)
    headings = ["Error", "M values/s", "Speed", "Error, with importance", "M values/s", "Speed"]
    print_table(["Type", *headings], [(t.name, *compare(ggml, t, cases)) for t in types if ggml.has(t)])


if __name__ == "__main__":
    main()
