"""`quantkit list`."""

import click

from quantkit.cli.terminal import printable


@click.command()
def command() -> None:
    """Show the models on this machine, and what they take on disk.

    They are in quantkit's cache, in Hugging Face's or in Ollama's store. The network is not used.
    """
    from quantkit.files import cache_folder
    from quantkit.format.report import readable_size
    from quantkit.sources.inventory import OURS, inventory, size_of, work_files

    items, work = inventory(), work_files()
    models, others = [("MODEL", "SIZE", "WHERE")], [("ALSO ON DISK", "SIZE", "WHERE")]
    for item in items:
        whose = item.place if item.place == OURS or item.foreign else f"{item.place}, put there by quantkit"
        if item.kind == "model":
            models.append((printable(item.name), readable_size(size_of(item.files)), whose))
        else:
            others.append(
                (printable(f"{item.name} ({item.kind})"), readable_size(size_of(item.files)), whose)
            )
    if work:
        others.append(("Kernels, texts and measurements", readable_size(size_of(work)), OURS))

    if len(models) == 1:
        click.echo("There are no models yet. Get one with `quantkit pull owner/repo`.")
    rows = [*(models if models[1:] else []), *([("", "", ""), *others] if others[1:] else [])]
    if rows:
        total = readable_size(size_of([*work, *(file for item in items for file in item.files)]))
        width = max(len(name) for name, _, _ in rows)
        for name, size, place in rows:
            click.echo(f"{name:{width}}  {size:>11}  {place}".rstrip())
        click.echo(printable(f"\nTotal: {total}. quantkit's cache is {cache_folder()}", keep="\n"))
        click.echo(
            "To free space: `quantkit rm MODEL`, `quantkit rm MODEL --checkpoint`, `quantkit rm --caches`."
        )
