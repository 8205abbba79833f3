"""quantkit's perplexity and importance against llama.cpp's, on the same files."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from bench.common import COUNT, FILE, QUANTKIT, output_of, print_table, threads_option
from bench.standard_models import granite_models, smollm
from quantkit.format import open_gguf
from quantkit.quantizer.importance_files import read_importance
from tests.llama_cpp import find_llama_cpp

_LIMIT = 0.005


def perplexities(path: Path, options: Sequence[object]) -> tuple[list[str], float]:
    """Ours and theirs with their standard errors, and how far ours lies above."""
    ours = json.loads(output_of(*QUANTKIT, "perplexity", path, *options, "--device", "cpu", "--json"))
    log = find_llama_cpp().run("llama-perplexity", "-m", path, *options)
    if not (found := re.search(r"PPL = (\S+) \+/- (\S+)", log.stdout + log.stderr)):
        raise click.ClickException(f"llama-perplexity gave no figure:\n{log.stderr[-2000:]}")
    pairs = (ours["perplexity"], ours["perplexity_error"]), (float(found[1]), float(found[2]))
    return [f"{value:.4f} ± {error:.4f}" for value, error in pairs], pairs[0][0] / pairs[1][0] - 1


def importance_gaps(path: Path, options: Sequence[object]) -> list[str]:
    """The median and the largest, over the tensors, of the relative distance between the weights."""
    with tempfile.TemporaryDirectory() as folder:
        own, other = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
        output_of(*QUANTKIT, "imatrix", path, *options, "--device", "cpu", "-o", own)
        find_llama_cpp().run("llama-imatrix", "-m", path, *options, "--no-ppl", "-o", other)
        ours, theirs, tensors = read_importance(own), read_importance(other), open_gguf(path).tensors
        gaps = []
        for name in ours.entries.keys() | theirs.entries.keys():
            got, want = (each.weights(name, tensors[name].shape) for each in (ours, theirs))
            if got is None or want is None:
                raise click.ClickException(f"Only one of the programs measured {name}.")
            gaps.append(float(np.abs(got - want).sum() / want.sum()))
        del ours, theirs  # Windows cannot remove a mapped file
    return [f"{np.median(gaps):.2%}", f"{max(gaps):.2%}"]


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-f", "text_file", type=FILE, required=True, help="The text; its start is used.")
@click.option("--chunks", type=COUNT, default=16, help="Of 512 tokens.")
@click.option("--importance", is_flag=True, help="Compare with llama-imatrix too.")
@threads_option
def main(models: Sequence[Path], text_file: Path, chunks: int, importance: bool, threads: int) -> None:
    """Compare on MODELS, by default SmolLM2 and granite. Fails if a perplexity is more than 0.5 % off.

    llama.cpp is found as the tests find it: set QUANTKIT_LLAMA_CPP, or have micromamba installed.
    """
    options, rows, worst = ("-f", text_file, "--chunks", chunks, "-t", threads), [], 0.0
    for path in models or [*map(smollm, ("F16", "Q8_0", "Q4_0")), *granite_models()]:
        click.echo(f"Comparing {path.stem}", err=True)
        figures, gap = perplexities(path, options)
        rows.append(
            [path.stem, *figures, f"{gap:+.2%}", *(importance_gaps(path, options) if importance else ())]
        )
        worst = max(worst, abs(gap))
    click.echo(f"The first {chunks} chunks of {text_file.name}.\n")
    extra = ["Importance, median gap", "Largest gap"] if importance else []
    print_table(["Model", "quantkit", "llama-perplexity", "Difference", *extra], rows)
    if worst > _LIMIT:
        raise click.ClickException(f"A perplexity differs by {worst:.2%}, more than {_LIMIT:.1%}.")


if __name__ == "__main__":
    main()
