"""Embeds short passages with `quantkit embed` and with llama-embedding, on the same file.

python -m bench.embedding sentence-transformers/all-MiniLM-L6-v2 --text wiki.test.raw --llama-cpp build/bin

Each run reads, tokenizes, computes and prints. A run of one passage tells how long starting takes.
llama.cpp gets the batch size and the kind of attention with which it is quickest on a sample.
"""

import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import quantkit
from bench.common import COUNT, FILE, QUANTKIT, median_and_spread, output_of, print_table, threads_option
from quantkit.sources.resolve import resolve_model

_BATCHES = (128, 256, 512, 2048)
_SAMPLE = 200


def passages_of(text: str, count: int) -> list[str]:
    """Sentences of 8 to 60 words. llama.cpp would take WikiText's <unk> for a control token."""
    sentences = re.split(r"(?<=\.) |\n", text.replace("<unk>", "unknown"))
    found = [one.strip() for one in sentences if 8 <= len(one.split()) <= 60 and "\\" not in one][:count]
    if len(found) < count:
        raise click.UsageError(f"The text has only {len(found):,} passages. Give a longer one.")
    return found


def timed(command: Sequence[object], texts: Path) -> tuple[float, str]:
    start = time.perf_counter()
    printed = output_of(*command, "-f", texts, "--embd-output-format", "raw")
    return time.perf_counter() - start, printed


def least_cosine(ours: str, theirs: str) -> float:
    """llama-embedding may lose the end of its output."""
    rows = ([np.array(line.split(), float) for line in text.splitlines()] for text in (ours, theirs))
    return min((float(a @ b) for a, b in zip(*rows, strict=False) if len(a) == len(b)), default=np.nan)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--text", required=True, type=FILE, help="Prose to take the passages from.")
@click.option(
    "--llama-cpp",
    "programs",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of natively built llama-embedding.",
)
@click.option("--passages", "count", type=COUNT, default=1000, show_default=True)
@click.option("-r", "--repetitions", type=COUNT, default=3, show_default=True)
@threads_option
def main(model: str, text: Path, programs: Path, count: int, repetitions: int, threads: int) -> None:
    path, passages = resolve_model(model), passages_of(text.read_text(encoding="utf-8"), count)
    lengths = list(map(len, map(quantkit.load(path, device="cpu").tokenizer.encode, passages)))
    with tempfile.TemporaryDirectory() as folder:
        one, sample, every = (Path(folder, name) for name in ("one", "sample", "every"))
        for file, size in ((one, 1), (sample, _SAMPLE), (every, count)):
            file.write_text("\n".join(passages[:size]), encoding="utf-8")
        peer = (programs / "llama-embedding", "-m", path, "-t", threads, "-ngl", 0)
        # With -np 1 it makes room for 256 sequences, which a smaller batch cannot hold.
        tried = [
            (*peer, "-c", size, "-b", size, "-ub", size, "-fa", flash, "-np", 1 if size >= 256 else 32)
            for size, flash in itertools.product(_BATCHES, ("on", "off"))
            if size >= max(lengths)
        ]
        best = min(tried, key=lambda command: timed(command, sample)[0] - timed(command, one)[0])
        commands = {
            "quantkit": (*QUANTKIT, "embed", path, "-t", threads, "--device", "cpu"),
            "llama.cpp": best,
        }
        timed(commands["quantkit"], sample)  # compiles the kernels
        wholes, starts = ({name: list[float]() for name in commands} for _ in range(2))
        vectors = {}
        for _, (name, command) in itertools.product(range(repetitions), commands.items()):
            seconds, vectors[name] = timed(command, every)
            wholes[name].append(seconds)
            starts[name].append(timed(command, one)[0])
    works = {name: [each - min(starts[name]) for each in wholes[name]] for name in commands}
    click.echo(f"{count:,} passages, {sum(lengths):,} tokens, {threads} thread(s).")
    click.echo(f"llama.cpp has {' '.join(map(str, best[len(peer) :]))}.")
    click.echo(f"The least cosine between the two: {least_cosine(*vectors.values()):.5f}")
    rows = []
    for label, times in (("Without starting", works), ("Launch to exit", wholes)):
        ours, theirs = map(statistics.median, times.values())
        rows.append(
            [label, *(median_and_spread(each, 2) for each in times.values()), f"{theirs / ours:.2f}x"]
        )
    print_table(["Seconds", *commands, "Ratio"], rows)


if __name__ == "__main__":
    main()
