"""`quantkit quantize` beside llama-quantize: time, memory, size, and KL divergence by llama-perplexity."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from bench.common import COUNT, FILE, QUANTKIT, print_table, threads_option
from bench.peer import Figures, Peer, programs_option, results_option, shown, state
from quantkit.convert.editing import copied_tensors
from quantkit.format import open_gguf, write_gguf
from quantkit.format.values import Field
from quantkit.quantizer.importance_files import read_importance, write_importance
from quantkit.quantizer.recipes import RECIPES, recipe_named
from quantkit.quantizer.roles import block_of

_HEADINGS = [
    "Recipe",
    "Importance",
    "Ours, s",
    "Peer, s",
    "Speed-up",
    "By CPU time",
    "Ours, MiB",
    "Peer, MiB",
]
_HEADINGS += ["Tensors, MB", "Same types", "Our KL", "Peer's KL", "KL ratio"]


def with_layers(model: Path, layers: int, target: Path) -> None:
    """The model's first blocks. If it has too few, they repeat."""
    with open_gguf(model) as file:
        key, tensors = f"{file.architecture}.block_count", copied_tensors(file)
        kept = [tensor for tensor in tensors if block_of(tensor.name) < 0]
        for layer in range(layers):
            block = [tensor for tensor in tensors if block_of(tensor.name) == layer % file.get(key, int)]
            kept += [replace(one, name=f"blk.{layer}.{one.name.split('.', 2)[2]}") for one in block]
        fields = file.metadata.fields
        write_gguf(target, fields | {key: Field(fields[key].type, layers)}, kept)


def importance_with_layers(path: Path, layers: int, target: Path) -> None:
    importance = read_importance(path)
    entries = {name: entry for name, entry in importance.entries.items() if block_of(name) < layers}
    write_importance(target, replace(importance, entries=entries))


def _best(runs: Sequence[Figures]) -> Figures:
    return {key: min(run[key] for run in runs) for key in ("wall", "cpu", "memory")}


@dataclass(frozen=True)
class Comparison:
    model: Path
    peer: Peer
    text: Path | None
    chunks: int
    repetitions: int
    retime: bool

    def row(self, recipe: str, importance: Path | None) -> list[object]:
        click.echo(f"{recipe}{' with importance' if importance else ''}", err=True)
        peer, ours = self._theirs(recipe, importance), self._ours(recipe, importance)
        row: list[object] = [recipe, "yes" if importance else "no"]
        row += [f"{side['wall']:.2f}" for side in (ours, peer)]
        row += [f"{peer[kind] / ours[kind]:.2f}" for kind in ("wall", "cpu")]
        row += [round(side["memory"] / 2**20) for side in (ours, peer)]
        sizes = dict.fromkeys(f"{side['bytes'] / 1e6:,.1f}" for side in (ours, peer))
        row += [" against ".join(sizes), "yes" if ours["types"] == peer["types"] else "NO"]
        own, other = ours["divergence"], peer["divergence"]
        row += [shown(one) if self.text else "-" for one in (own, other)]
        row.append(f"{own['kl'] / other['kl']:.3f}" if own and other.get("kl", 0) > 1e-6 else "-")
        click.echo("  " + "  ".join(map(str, row[2:])), err=True)
        return row

    def _ours(self, recipe: str, importance: Path | None) -> Figures:
        with tempfile.TemporaryDirectory(dir=self.peer.folder) as name:
            target = Path(name, "ours.gguf")
            command = [*QUANTKIT, "quantize", self.model, "-o", target, "--type", recipe]
            command += ["-t", self.peer.threads, *(["--imatrix", importance] if importance else [])]

            def run() -> Figures:
                target.unlink(missing_ok=True)
                return self.peer.measured(command)

            runs = [run() for _ in range(self.repetitions)]
            if "Compiling kernels" in runs[0]["said"]:  # the first use of a type does not count
                runs.append(run())
            return _best(runs) | self._contents(target)

    def _theirs(self, recipe: str, importance: Path | None) -> Figures:
        runs = []
        for index in range(self.repetitions):
            target, figures = self.peer.quantized(self.model, recipe, importance, self.retime or index > 0)
            runs.append(figures)
        figures = _best(runs) | self._contents(target)
        if figures["cpu"] < 10:  # quicker to make again than it is worth in room
            target.unlink()
        return figures

    def _contents(self, target: Path) -> Figures:
        with open_gguf(target) as file:
            types = {name: tensor.type for name, tensor in file.tensors.items()}
            size = sum(tensor.nbytes for tensor in file.tensors.values())
        divergence = self.peer.divergence(target, self.model, self.text, self.chunks) if self.text else {}
        return {"types": types, "bytes": size, "divergence": divergence}


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE)
@click.argument("recipes", nargs=-1)
@programs_option
@click.option("--imatrix", type=FILE, help="For the recipes that need importance.")
@click.option("--imatrix-for-all", is_flag=True, help="Give it to every quantized recipe.")
@click.option("-f", "text", type=FILE, help="WikiText-2's test split. Without it, files are not run.")
@click.option("--chunks", type=COUNT, default=16, help="Of 512 tokens, for the KL divergence.")
@click.option("--layers", type=COUNT, help="Cut the model to so many blocks, or repeat its blocks.")
@results_option
@click.option("--retime", is_flag=True, help="Time the peer again.")
@click.option("-r", "repetitions", type=COUNT, default=1, help="Runs of each; the best counts.")
@threads_option
def main(
    model: Path,
    recipes: Sequence[str],
    imatrix: Path | None,
    imatrix_for_all: bool,
    layers: int | None,
    programs: Path,
    results: Path,
    threads: int,
    **options: Any,
) -> None:
    """Quantize MODEL, a 16-bit GGUF file, to RECIPES: by default, all. Needs Linux."""
    chosen = [recipe_named(name) for name in recipes or RECIPES]
    if not imatrix and (imatrix_for_all or any(recipe.needs_importance for recipe in chosen)):
        raise click.UsageError("These recipes need --imatrix.")
    results.mkdir(parents=True, exist_ok=True)

    def shortened(path: Path, write: Callable[[Path, int, Path], None]) -> Path:
        if layers is None:
            return path.resolve()
        target = results.resolve() / f"{path.stem}-{layers}-layers-{state(path.resolve())}.gguf"
        if not target.exists():
            write(path, layers, target)
        return target

    comparison = Comparison(shortened(model, with_layers), Peer(programs, results, threads), **options)
    importance = shortened(imatrix, importance_with_layers) if imatrix else None
    rows = []
    for recipe in chosen:
        is_quantized = recipe.base is not None and recipe.base.is_quantized
        is_weighted = recipe.needs_importance or (imatrix_for_all and is_quantized)
        rows.append(comparison.row(recipe.name, importance if is_weighted else None))
    print_table(_HEADINGS, rows)


if __name__ == "__main__":
    main()
