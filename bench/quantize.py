"""`quantkit quantize` beside llama-quantize: time, memory, size, and KL divergence by llama-perplexity."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from bench.common import COUNT, FILE, MODEL_FOLDER, QUANTKIT, output_of, print_table, threads_option
from quantkit.convert.editing import copied_tensors
from quantkit.format import open_gguf, write_gguf
from quantkit.format.values import Field
from quantkit.quantizer.importance_files import read_importance, write_importance
from quantkit.quantizer.recipes import RECIPES, recipe_named
from quantkit.quantizer.roles import block_of

Figures = dict[str, Any]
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


def measured(command: Sequence[object], folder: Path) -> Figures:
    """Launch to exit. The system keeps no peak of anonymous memory, so it is read every 5 ms."""
    words, peak, start = [str(word) for word in command], 0, time.perf_counter()
    # An installed package has its bytecode ready, which a checkout may be forbidden to write.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log, env=env) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, 1024 * int(status.split("RssAnon:")[1].split()[0]))
            time.sleep(0.005)
        wall, (_, exit_status, usage) = time.perf_counter() - start, ended
        log.seek(0)
        said = log.read().decode(errors="replace")
    if exit_status:
        raise click.ClickException(f"{' '.join(words)} failed:\n{said[-2000:]}")
    cpu = usage.ru_utime + usage.ru_stime
    return {"wall": wall, "cpu": cpu, "memory": peak, "compiled": "Compiling kernels" in said}


def _state(*things: object) -> str:
    """Changes when any of the files or values does."""
    states = [(str(t), t.stat().st_size, t.stat().st_mtime_ns) if isinstance(t, Path) else t for t in things]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Comparison:
    model: Path
    programs: Path
    folder: Path
    text: Path | None
    chunks: int
    threads: int
    repetitions: int
    retime: bool

    def row(self, recipe: str, importance: Path | None) -> list[object]:
        click.echo(f"{recipe}{' with importance' if importance else ''}", err=True)
        peer, ours = self._peer(recipe, importance), self._ours(recipe, importance)
        row: list[object] = [
            recipe,
            "yes" if importance else "no",
            f"{ours['wall']:.2f}",
            f"{peer['wall']:.2f}",
        ]
        row += [f"{peer[kind] / ours[kind]:.2f}" for kind in ("wall", "cpu")]
        row += [round(side["memory"] / 2**20) for side in (ours, peer)]
        sizes = dict.fromkeys(f"{side['bytes'] / 1e6:,.1f}" for side in (ours, peer))
        row += [" against ".join(sizes), "yes" if ours["types"] == peer["types"] else "NO"]
        row += [side.get("divergence", "-") for side in (ours, peer)]
        row.append(f"{ours['kl'] / peer['kl']:.3f}" if "kl" in ours and peer.get("kl", 0) > 1e-6 else "-")
        click.echo("  " + "  ".join(map(str, row[2:])), err=True)
        return row

    def _ours(self, recipe: str, importance: Path | None) -> Figures:
        options = ["--type", recipe, "-t", self.threads, *(["--imatrix", importance] if importance else [])]
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            target = Path(name, "ours.gguf")
            figures = self._best([*QUANTKIT, "quantize", self.model, "-o", target, *options], target)
            return figures | self._divergence(target)

    def _peer(self, recipe: str, importance: Path | None) -> Figures:
        program = self.programs / "llama-quantize"
        stem = f"{recipe}-{_state(program, self.model, importance)}"
        target = self.folder / f"{stem}.gguf"
        command = [program, *(["--imatrix", importance] if importance else []), self.model, target, recipe]
        timing = f"{stem}-{self.threads}-threads"
        figures = self._kept(timing, lambda: self._best([*command, self.threads], target), self.retime)

        def divergence() -> Figures:
            if not target.exists():
                output_of(*command, self.threads)
            return self._divergence(target)

        if self.text:
            figures |= self._kept(f"{stem}-kl-{_state(self.text, self.chunks)}", divergence)
        if figures["cpu"] < 10:  # quicker to make again than it is worth in room
            target.unlink(missing_ok=True)
        return figures

    def _kept(self, name: str, measure: Callable[[], Figures], afresh: bool = False) -> Figures:
        path = self.folder / f"{name}.json"
        if afresh or not path.exists():
            path.write_text(json.dumps(measure()), encoding="utf-8")
        figures: Figures = json.loads(path.read_text(encoding="utf-8"))
        return figures

    def _best(self, command: Sequence[object], target: Path) -> Figures:
        runs: list[Figures] = []
        has_compiled = False
        while len(runs) < self.repetitions:
            target.unlink(missing_ok=True)
            if hasattr(os, "sync"):
                os.sync()  # or this run would wait for what the peer left unwritten
            is_first = not (self.folder / "bytecode").exists() and command[0] == QUANTKIT[0]
            run = measured(command, self.folder)
            if (
                not (run.pop("compiled") or is_first) or has_compiled
            ):  # the first use of a type does not count
                runs.append(run)
            has_compiled = True
        figures = {key: min(run[key] for run in runs) for key in runs[0]}
        with open_gguf(target) as file:
            types = sorted((name, tensor.type) for name, tensor in file.tensors.items())
            return figures | {"types": _state(types), "bytes": sum(t.nbytes for t in file.tensors.values())}

    def _divergence(self, model: Path) -> Figures:
        if self.text is None:
            return {}
        base = self.folder / f"logits-{_state(self.model, self.text, self.chunks)}"
        run = [self.programs / "llama-perplexity", "-c", 512, "-b", 512, "--chunks", self.chunks]
        run += ["-t", self.threads, "--no-warmup", "--kl-divergence-base"]
        if not base.exists():
            output_of(*run, partial := base.with_suffix(".partial"), "-m", self.model, "-f", self.text)
            partial.replace(base)
        words = [str(word) for word in (*run, base, "--kl-divergence", "-m", model)]
        done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
        found = re.search(r"Mean +KLD: +(-?[\d.]+) +± +([\d.]+)", done.stdout + done.stderr)
        if done.returncode or not found:
            return {"divergence": "FAILS in llama.cpp"}
        return {"kl": float(found[1]), "divergence": f"{found[1]} ± {found[2]}"}


@click.command(context_settings={"show_default": True})
@click.argument("model", type=FILE)
@click.argument("recipes", nargs=-1)
@click.option(
    "--llama-cpp",
    "programs",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of natively built llama-quantize and llama-perplexity.",
)
@click.option("--imatrix", type=FILE, help="For the recipes that need importance.")
@click.option("--imatrix-for-all", is_flag=True, help="Give it to every quantized recipe.")
@click.option("-f", "text", type=FILE, help="WikiText-2's test split. Without it, files are not run.")
@click.option("--chunks", type=COUNT, default=16, help="Of 512 tokens, for the KL divergence.")
@click.option("--layers", type=COUNT, help="Cut the model to so many blocks, or repeat its blocks.")
@click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default=MODEL_FOLDER / "quantize",
    help="Keeps the peer's files and figures, so that it runs only once.",
)
@click.option("--retime", is_flag=True, help="Time the peer again.")
@click.option("-r", "repetitions", type=COUNT, default=1, help="Runs of each; the best counts.")
@threads_option
def main(
    model: Path,
    recipes: Sequence[str],
    imatrix: Path | None,
    imatrix_for_all: bool,
    layers: int | None,
    results: Path,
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
        target = results.resolve() / f"{path.stem}-{layers}-layers-{_state(path.resolve())}.gguf"
        if not target.exists():
            write(path, layers, target)
        return target

    comparison = Comparison(shortened(model, with_layers), folder=results, **options)
    importance = shortened(imatrix, importance_with_layers) if imatrix else None
    rows = []
    for recipe in chosen:
        is_quantized = recipe.base is not None and recipe.base.is_quantized
        is_weighted = recipe.needs_importance or (imatrix_for_all and is_quantized)
        rows.append(comparison.row(recipe.name, importance if is_weighted else None))
    print_table(_HEADINGS, rows)


if __name__ == "__main__":
    main()
