"""`quantkit compare`: a table and a plot of several files beside the model that they were made from."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantkit.checks import CHUNK_SIZE, MAX_CONTEXT
from quantkit.cli.options import cache_options, device_options, placement_options, threads_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.files import check_not_in_use

if TYPE_CHECKING:
    from quantkit.format import GGUFFile
    from quantkit.runtime.options.settings import Settings

_USUAL_CHUNKS = 16


@click.command("compare", context_settings={"show_default": True})
@click.argument("base")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "-f",
    "--file",
    "sources",
    multiple=True,
    default=["auto"],
    metavar="TEXT",
    help="A text, a chat log, or auto: text that BASE writes, not the calibration's. Repeatable.",
)
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(5, MAX_CONTEXT),
    default=CHUNK_SIZE,
    help="Tokens in a chunk.",
)
@click.option(
    "--chunks",
    type=click.IntRange(min=-1),
    help=f"Score the first so many; -1 for all.  [default: at most {_USUAL_CHUNKS}, spread over the text]",
)
@click.option("-r", "--repetitions", type=click.IntRange(min=0), default=3, help="Timed runs; 0 skips speed.")
@click.option("--plot", "plot_path", metavar="IMAGE", help="Also draw the figures, as .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@cache_options
@threads_option
@device_options
@placement_options
def command(
    base: str,
    files: tuple[str, ...],
    sources: tuple[str, ...],
    chunks: int | None,
    repetitions: int,
    plot_path: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Print a Markdown table of each FILE's size, KL divergence from BASE and speed, for a model card.

    A checkpoint or repository as BASE is used unquantized.
    """
    if chunks == 0:
        raise click.BadParameter("Give 1 or more, or -1 for all.", param_hint="--chunks")

    from importlib.metadata import version

    from quantkit.evaluate.card import Report, markdown
    from quantkit.evaluate.comparison import compare
    from quantkit.evaluate.plot import Plot
    from quantkit.notices import each_notice_once
    from quantkit.quantizer.texts import Texts
    from quantkit.runtime.options.settings import Settings

    plot = None if plot_path is None else Plot(Path(os.path.expanduser(plot_path)))
    settings, texts = Settings(**options, ctx_checkpoints=0), Texts(sources, held_out=True)
    names = _names([base, *files])
    limit, most = (None, _USUAL_CHUNKS) if chunks is None else (chunks if chunks > 0 else None, None)
    with each_notice_once():
        models = _opened(base, files, settings)
        if plot:
            shards = [shard for model in models for shard in model.shards]
            check_not_in_use([plot.path], [*texts.files, *shards], "--plot")
        tokens = texts.chunks(models[0], settings, options["context"], limit, progress_bar, most)
        rows = compare(list(zip(names, models, strict=True)), tokens, settings, repetitions, progress_bar)
    caches = {"-ctk": settings.cache_type_k, "-ctv": settings.cache_type_v}
    report = Report(
        rows,
        texts=[printable(path.name) for path in texts.files],
        model_written=texts.is_written_by_model,
        chunks=len(tokens),
        context=options["context"],
        repetitions=repetitions,
        options=[f"{flag} {name}" for flag, name in caches.items() if name],
        version=version("quantkit"),
    )
    # The table comes first, so that it outlives a plot that cannot be written.
    click.echo(json.dumps(asdict(report)) if as_json else markdown(report, plot.path.name if plot else None))
    if plot:
        plot.draw(report)


def _names(specs: Sequence[str]) -> list[str]:
    """They have no folders, as the table is for others to read."""
    from quantkit.sources.spec import parse_spec

    names, seen = [], Counter[str]()
    for model in map(parse_spec, specs):
        name = model.location
        if not isinstance(name, str):
            name = re.sub(r"-\d{5}-of-\d{5}(?=\.gguf$)", "", Path(os.path.abspath(name)).name)
        name = printable(f"{name}:{model.quant}" if model.quant else name)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _opened(base: str, specs: Sequence[str], settings: "Settings") -> list["GGUFFile"]:
    """The base is the first in the list. It is opened last, as it may take long to download or convert."""
    from quantkit.evaluate.perplexity import check_vocabulary
    from quantkit.format import open_gguf
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.precheck import precheck
    from quantkit.sources.origin import open_base
    from quantkit.sources.resolve import resolve_model
    from quantkit.text.tokenizer import Tokenizer

    files: list[GGUFFile] = []

    def check(file: "GGUFFile") -> None:
        precheck(settings, file)
        (engine := Engine(file, settings)).check_generates()
        if files:
            check_vocabulary(Engine(files[0], settings), Tokenizer(files[0]), engine)

    for spec in specs:
        with progress_bar("Preparing") as advance:
            check(file := open_gguf(resolve_model(spec, advance, check)))
        files.append(file)
    with progress_bar("Preparing") as advance:
        check(file := open_base(base, advance, check))
    return [file, *files]
