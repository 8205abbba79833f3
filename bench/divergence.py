"""How far each program's logits on a quantized file are from its own on the F16 model."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from bench.common import COUNT, FILE, QUANTKIT, output_of, print_table, threads_option
from bench.peer import Peer, programs_option, results_option, shown


@click.command(context_settings={"show_default": True})
@click.argument("base", type=FILE)
@click.argument("models", nargs=-1, required=True, type=FILE)
@click.option("-f", "text", type=FILE, required=True, help="The text; its start is used.")
@click.option("--chunks", type=COUNT, default=16, help="Of 512 tokens.")
@programs_option
@results_option
@threads_option
def main(
    base: Path, models: Sequence[Path], text: Path, chunks: int, programs: Path, results: Path, threads: int
) -> None:
    """Give the mean KL divergence of MODELS from BASE, by `quantkit perplexity` and by llama-perplexity."""
    results.mkdir(parents=True, exist_ok=True)
    peer, rows = Peer(programs, results, threads), []
    options = ["--base", base, "-f", text, "--chunks", chunks, "-t", threads, "--device", "cpu", "--json"]
    for model in models:
        score = json.loads(output_of(*QUANTKIT, "perplexity", model, *options))
        ours = {"kl": score["kl_mean"], "error": score["kl_mean_error"]}
        if not (theirs := peer.divergence(model, base, text, chunks)):
            raise click.ClickException(f"llama-perplexity cannot score {model}.")
        verdict = "yes" if ours["kl"] <= theirs["kl"] + theirs["error"] else "NO"
        rows.append([model.stem, shown(ours), shown(theirs), f"{ours['kl'] / theirs['kl']:.3f}", verdict])
        click.echo("  ".join(rows[-1]), err=True)
    click.echo(f"The first {chunks} chunks of {text.name}.\n")
    print_table(["Model", "quantkit", "llama.cpp", "Ratio", "No higher, within its error"], rows)


if __name__ == "__main__":
    main()
