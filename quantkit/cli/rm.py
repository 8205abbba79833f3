"""`quantkit rm`."""

import sys

import click

from quantkit.cli.terminal import printable


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even for files that another program downloaded.")
@click.option(
    "--checkpoint", is_flag=True, help="Delete only the downloaded checkpoint, and keep its conversions."
)
@click.option(
    "--caches", is_flag=True, help="Delete the kernels, texts and measurements, which are made again."
)
def command(models: tuple[str, ...], yes: bool, checkpoint: bool, caches: bool) -> None:
    """Delete a model that `quantkit list` shows.

    It asks before it deletes several types, or files that quantkit did not download.
    Ollama's store and your own files and folders are never changed.
    """
    from quantkit.files import cache_folder
    from quantkit.format.report import readable_size
    from quantkit.sources.inventory import work_files
    from quantkit.sources.removal import unlink_all

    if not models and (checkpoint or not caches):
        raise click.UsageError("Name a MODEL that `quantkit list` shows, or give --caches.")
    for model in models:
        _remove(model, yes, checkpoint)
    if caches:
        freed = unlink_all(work_files(), cache_folder())
        click.echo(f"Removed the kernels, texts and measurements. Freed {readable_size(freed)}.")


def _remove(model: str, yes: bool, checkpoint: bool) -> None:
    from quantkit.format.report import readable_size
    from quantkit.sources.inventory import OURS, inventory, size_of
    from quantkit.sources.removal import items_named, remove

    items = items_named(model, inventory(), checkpoint_only=checkpoint)
    names = list(dict.fromkeys(item.name for item in items if item.kind == "model"))
    if len(names) > 1 and not (yes or _agrees(f"Delete all of {', '.join(names)}?")):
        raise click.ClickException(
            printable(f"{model} stands for {', '.join(names)}. Name one, or add --yes.")
        )

    foreign = [file for item in items for file in item.foreign]
    folders = ", ".join(dict.fromkeys(str(item.folder) for item in items if item.foreign))
    theirs = (
        f"{readable_size(size_of(foreign))} in {folders}, which you or another program may have put there"
    )
    foreign_too = not foreign or yes or _agrees(f"This includes {theirs}. Delete that?")
    stays = not foreign_too and any(item.kind == "model" and item.place != OURS for item in items)
    if gone := [
        item for item in items if foreign_too or (item.own and not (stays and item.kind == "projector"))
    ]:
        freed = remove(gone, foreign_too=foreign_too)
        shown = (item.name if item.kind == "model" else f"{item.name} ({item.kind})" for item in gone)
        click.echo(printable(f"Removed {', '.join(dict.fromkeys(shown))}. Freed {readable_size(freed)}."))
    if not foreign_too:
        if stays or not gone:
            raise click.ClickException(printable(f"Kept {theirs}. Add --yes to delete it."))
        click.echo(printable(f"Kept {theirs}. `hf cache rm` can delete a repository."), err=True)


def _agrees(question: str) -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and click.confirm(printable(question), err=True)
