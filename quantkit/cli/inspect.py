"""`quantkit inspect`"""

import json

import click

from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable


@click.command()
@click.argument("model")
@click.option("--tensors", is_flag=True, help="List every tensor.")
@click.option(
    "--check", is_flag=True, help="Exit 1 if the data has NaN or Inf, or if a cached model has changed."
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON, with every tensor and all metadata in full."
)
def command(model: str, tensors: bool, check: bool, as_json: bool) -> None:
    """Describe a model: its size, types, metadata and tensors."""
    from quantkit.format import open_gguf
    from quantkit.format.report import report
    from quantkit.format.scan import require_clean, scan, scan_report
    from quantkit.format.summary import summarize
    from quantkit.sources.cache import check_cached
    from quantkit.sources.resolve import resolve_model

    with progress_bar("Preparing") as advance:
        path = resolve_model(model, advance, repairs=not check)
    if check:
        with progress_bar("Comparing") as advance:
            check_cached(path, advance)
    with open_gguf(path) as file:
        if not as_json:
            click.echo("\n".join(map(printable, report(file, with_tensors=tensors))))
        with progress_bar("Checking") as advance:
            result = scan(file, advance) if check else None
        if as_json:
            click.echo(json.dumps(summarize(file, result), allow_nan=False))
        elif result:
            click.echo("\n".join(map(printable, ["", *scan_report(file, result)])))
        if result:
            require_clean(file, result)
