"""`quantkit embed`: a vector for each text, or with a query a score for each."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.options import (
    cache_options,
    context_options,
    device_options,
    placement_options,
    pooling_option,
    rank_split_option,
    threads_option,
)
from quantkit.cli.progress import progress_bar
from quantkit.files import read_text

if TYPE_CHECKING:
    from quantkit.runtime.devices.device import Floats


@click.command("embed")
@click.argument("model")
@click.option("-p", "--prompt", "prompts", multiple=True, metavar="TEXT", help="Texts, one to a line.")
@click.option(
    "-f",
    "--file",
    "text_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Read them from a file.",
)
@click.option(
    "--embd-separator", default="\n", metavar="TEXT", help="What divides texts.  [default: a newline]"
)
@click.option("--query", metavar="TEXT", help="For a reranker: score each text against this.")
@pooling_option
@click.option(
    "--embd-normalize",
    type=click.Choice(["-1", "2"]),
    help="2 gives vectors of length 1, and -1 leaves them as they are.  [default: 2]",
)
@click.option("--dimensions", type=click.IntRange(1), help="Keep only the first so many values.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, instead of refusing it.")
@click.option(
    "--embd-output-format",
    type=click.Choice(["raw", "array", "json"], case_sensitive=False),
    default="raw",
    show_default=True,
    help="A line for each text, a JSON array, or OpenAI's JSON.",
)
@context_options
@cache_options
@threads_option
@adapter_options()
@device_options
@placement_options
@rank_split_option
def command(
    model: str,
    prompts: tuple[str, ...],
    text_file: Path | None,
    embd_separator: str,
    query: str | None,
    embd_normalize: str | None,
    dimensions: int | None,
    truncate: bool,
    embd_output_format: str,
    **options: Any,
) -> None:
    """Turn texts into vectors, or score them against a query."""
    if bool(prompts) == (text_file is not None):
        raise click.UsageError("Give the texts with either -p TEXT or -f FILE.")
    if not embd_separator:
        raise click.UsageError("--embd-separator is empty. Give the text that divides the texts.")
    if query is not None and (dimensions or embd_normalize == "2"):
        raise click.UsageError("--query gives scores, which have no dimensions or length. Drop that option.")
    given = [read_text(text_file)] if text_file else prompts
    texts = [text for part in given for text in _split(part, embd_separator)]
    if not any(map(str.strip, texts)):
        raise click.UsageError(f"{text_file or 'The prompt'} is empty. Give at least one text.")

    from quantkit.cli.engine import engine_for
    from quantkit.runtime.embed.embedder import Embedder
    from quantkit.runtime.options.settings import Settings

    engine = engine_for(model, Settings(**options))
    embedder = Embedder(engine)
    if query is None:
        passages = embedder.tokenize(texts, truncate)
    else:
        passages = embedder.tokenize_pairs(query, texts, truncate)
    with progress_bar("Computing") as advance:
        if query is None:
            results = embedder.vectors(passages, embd_normalize != "-1", dimensions, advance)
        else:
            results = embedder.scores(passages, advance)
    _show(results, embd_output_format)


def _split(text: str, separator: str) -> list[str]:
    """Blank lines stay, so that line n of the output is that of line n."""
    return text.replace("\r\n", "\n").removesuffix("\n").removesuffix(separator).split(separator)


def _show(results: "Floats", form: str) -> None:
    """Nine digits give a float32 back exactly."""
    gap = " " if form == "raw" else ", "
    rows = (gap.join([f"{value:.9g}" for value in row.reshape(-1).tolist()]) for row in results)
    if form == "raw":
        sys.stdout.writelines(f"{row}\n" for row in rows)
        return
    items = (f"[{row}]" for row in rows) if results.ndim == 2 else rows
    if form == "array":
        click.echo("[" + ",\n ".join(items) + "]")
    elif results.ndim == 2:
        data = [
            {"object": "embedding", "index": n, "embedding": json.loads(row)} for n, row in enumerate(items)
        ]
        click.echo(json.dumps({"object": "list", "data": data}))
    else:
        scores = [{"index": n, "relevance_score": float(score)} for n, score in enumerate(items)]
        click.echo(json.dumps({"object": "list", "results": scores}))
