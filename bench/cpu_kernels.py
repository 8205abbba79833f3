"""The CPU matmul of every type beside ggml's, and beside the machine's limits."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from statistics import median

import click
import numpy as np
from numpy.typing import NDArray

from bench.common import COUNT, median_and_spread, plot_option, print_table, threads_option
from bench.ggml import Ggml
from bench.limits import COLD_BYTES, Limits
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler.memory import aligned_zeros, tiled_bytes
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import Product
from quantkit.kernels.cpu.recoding import wants_recoding
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import QUANTIZED_TYPES, GGMLType, type_named

TYPES = [*(ggml_type.name for ggml_type in QUANTIZED_TYPES), "F8_E4M3", "F16", "BF16", "F32"]

_DISTINCT_ROWS = 251
_SAMPLE_SECONDS = 0.03
_MEMORY_BOUND_TOKENS = 4
_Calls = Iterator[Callable[[], object]]


def _sample(calls: _Calls) -> float:
    """Seconds for a call. The pause lets the other program's threads stop spinning."""
    time.sleep(0.01)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS:
        next(calls)()
        count += 1
    return elapsed / count


def _check(got: NDArray[np.float32], want: NDArray[np.float32], whose: str) -> None:
    if not np.sum((got[:, : want.shape[1]] - want) ** 2) < 1e-3 * np.sum(want**2):
        raise click.ClickException(f"The product of {whose} is wrong.")


def _times(
    ggml: Ggml, ggml_type: GGMLType, shape: tuple[int, int], counts: Sequence[int], threads: int, rounds: int
) -> Iterator[tuple[list[float], list[float]]]:
    """For each count of tokens, our samples, and those of ggml's faster layout if it has any."""
    (rows, columns), random = shape, np.random.default_rng(0)
    distinct = random_blocks(ggml_type, min(rows, _DISTINCT_ROWS), columns, random, deviation=1)
    data = distinct[np.arange(rows) % len(distinct)]
    copies = COLD_BYTES // data.size + 1
    stored = RECODED_TYPES.get(ggml_type.name, ggml_type) if wants_recoding() else ggml_type
    slabs = aligned_zeros((copies, tiled_bytes(stored, rows, columns)), np.uint8)
    matrices = [
        Matrix.of(data, ggml_type).repacked(threads, slab, recode=stored != ggml_type) for slab in slabs
    ]
    with ggml.tensors() as tensors:
        kinds = ggml.buffer_kinds() if ggml.multiplies(ggml_type) else []
        layouts = [weights for kind in kinds if (weights := tensors.weights(data, ggml_type, kind, copies))]
        for count in counts:
            x = random.standard_normal((count, columns), dtype=np.float32)
            want, product = x @ decode(distinct, ggml_type).T, Product(matrices, count, threads)
            _check(product.of(x), want, "quantkit")
            contenders: list[_Calls] = [cycle([product.replay(index) for index in range(copies)])]
            for weights in layouts:
                calls, got = tensors.products(weights, x, rows)
                _check(got, want, "ggml")
                contenders.append(cycle(calls))
            samples = [[_sample(calls) for calls in contenders] for _ in range(rounds)]
            ours, *theirs = map(list, zip(*samples, strict=True))
            yield ours, min(theirs, key=median, default=[])


def _plot(ratios: dict[str, list[list[float]]], counts: Sequence[int], path: Path) -> None:
    """`ratios` has the samples of each type, for each count of tokens."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.3 * len(counts) + 1, 0.2 * len(ratios) + 1), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for axes, count, samples in zip(panels, counts, zip(*ratios.values(), strict=True), strict=True):
        axes.hlines(list(ratios), list(map(min, samples)), list(map(max, samples)), alpha=0.5)
        axes.plot(list(map(median, samples)), list(ratios), "o", markersize=4)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=f"{count} token{'s' * (count > 1)}", ylim=(len(ratios), -1))
        axes.grid(alpha=0.3)
    figure.supxlabel("Speed as a ratio to ggml's: median and range", fontsize="medium")
    figure.savefig(path)


@click.command(context_settings={"show_default": True})
@click.argument("types", nargs=-1, type=click.Choice(TYPES, case_sensitive=False))
@click.option(
    "--llama-cpp",
    "folder",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of a natively built libggml-cpu.",
)
@click.option("--tokens", "counts", type=COUNT, multiple=True, default=[1, 4, 32, 512], help="Repeatable.")
@click.option("--shape", type=(COUNT, COUNT), default=(4096, 4096), help="Rows and columns.")
@click.option("--rounds", type=COUNT, default=5, help="Samples of each program.")
@plot_option
@threads_option
def main(
    types: Sequence[str],
    folder: Path,
    counts: Sequence[int],
    shape: tuple[int, int],
    rounds: int,
    plot: Path | None,
    threads: int,
) -> None:
    """Time TYPES, by default all, from float32 to float32 and with the weights out of cache."""
    if shape[1] % 256:
        raise click.BadParameter("Give a multiple of 256 columns.", param_hint="--shape")
    ggml, limits, rows, bandwidths, rates = Ggml(folder, threads), Limits(threads), [], [], []
    compared: dict[str, list[list[float]]] = {}
    for name in types or TYPES:
        ggml_type, row = type_named(name), [name]
        bandwidths.append(limits.bytes_per_second() / 1e9)
        rates.append(limits.products_per_second() / 1e9)
        for count, (ours, theirs) in zip(
            counts, _times(ggml, ggml_type, shape, counts, threads, rounds), strict=True
        ):
            work = ggml_type.row_bytes(shape[1]) if count <= _MEMORY_BOUND_TOKENS else count * shape[1]
            ratios = [their / our for their, our in zip(theirs, ours, strict=False)]
            if ratios:
                compared.setdefault(name, []).append(ratios)
            row += [
                f"{shape[0] * work / median(ours) / 1e9:.0f}",
                median_and_spread(ratios, 1) if ratios else "-",
            ]
        click.echo("  ".join(row), err=True)
        rows.append(row)
    click.echo(
        f"{current_target()}, {threads} threads, {shape[0]:,} x {shape[1]:,}. The machine reads "
        f"{median_and_spread(bandwidths, 1)} GB/s, "
        f"and makes {median_and_spread(rates, 0)} G int8 products/s.\n"
    )
    units = [f"{count}: {'GB/s' if count <= _MEMORY_BOUND_TOKENS else 'G products/s'}" for count in counts]
    print_table(["Type", *(heading for unit in units for heading in (unit, "Over ggml"))], rows)
    if plot:
        _plot(compared, counts, plot)


if __name__ == "__main__":
    main()
