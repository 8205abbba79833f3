"""How closely quantkit's logits follow llama.cpp's on the same file."""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

import quantkit
from bench.common import COUNT, FILE, print_table, threads_option
from bench.standard_models import granite_models, smollm
from quantkit.files import read_text
from tests.llama_cpp import find_llama_cpp


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))


def divergence(theirs: NDArray[np.float32], ours: NDArray[np.float32]) -> float:
    """KL(llama.cpp || quantkit) at one position, in nats."""
    expected, found = log_softmax(theirs), log_softmax(ours)
    return float(np.sum(np.exp(expected) * (expected - found)))


def compare(path: Path, text: str, count: int, kv_type: str, threads: int) -> list[object]:
    click.echo(f"Comparing {path.stem}", err=True)
    model = quantkit.load(path, device="cpu", context=count, threads=threads)
    tokens = model.tokenizer.encode(text)[:count]
    if len(tokens) < count:
        raise click.UsageError(f"The text has only {len(tokens):,} tokens. Give more, or lower --tokens.")
    ours = model.logits(tokens)
    theirs = find_llama_cpp().logits(path, tokens, kv_type=kv_type, threads=threads)
    same = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    divergences = [divergence(*rows) for rows in zip(theirs, ours, strict=True)]
    return [path.stem, f"{100 * same:.2f} %", f"{np.mean(divergences):.1e}", f"{np.max(divergences):.1e}"]


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-f", "text_file", type=FILE, required=True, help="The text; its start is used.")
@click.option("--tokens", type=COUNT, default=2000)
@click.option("--kv-type", type=click.Choice(["F16", "F32"], False), default="F16", help="llama.cpp's cache.")
@threads_option
def main(models: Sequence[Path], text_file: Path, tokens: int, kv_type: str, threads: int) -> None:
    """Compare logits with libllama's on MODELS, by default SmolLM2 and granite in several types.

    llama.cpp is found as the tests find it: set QUANTKIT_LLAMA_CPP, or have micromamba installed.
    """
    text = read_text(text_file)
    paths = models or [*map(smollm, ("F16", "Q8_0", "Q4_0", "Q4_K_M")), *granite_models()]
    rows = [compare(path, text, tokens, kv_type, threads) for path in paths]
    click.echo(f"The first {tokens:,} tokens of {text_file.name}; llama.cpp has an {kv_type} KV cache.\n")
    print_table(["Model", "Same top token", "Mean KL, nats", "Largest KL"], rows)


if __name__ == "__main__":
    main()
