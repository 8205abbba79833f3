"""`quantkit edit`."""

from collections import Counter
from pathlib import Path

import click

from quantkit.cli.options import shard_size_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable

_PATH = click.Path(path_type=Path)


@click.command("edit")
@click.argument("model")
@click.option("-o", "--output", required=True, type=_PATH, help="The GGUF file to write.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change or add a key. It keeps its type, unless VALUE is TYPE:VALUE. Repeatable.",
)
@click.option("--remove", "removals", metavar="KEY", multiple=True, help="Remove a key. Repeatable.")
@click.option("--chat-template", type=_PATH, metavar="FILE", help="A Jinja file, or a tokenizer_config.json.")
@shard_size_option
def command(
    model: str,
    output: Path,
    settings: tuple[str, ...],
    removals: tuple[str, ...],
    chat_template: Path | None,
    shard_size: int | None,
) -> None:
    """Change a model's metadata, or split or merge its shards.

    Tensor bytes are copied as they are. Without --shard-size, the output is one file.
    """
    from quantkit.convert.editing import TEMPLATE_KEY, Edits, changes, copied_tensors
    from quantkit.convert.target import output_at
    from quantkit.format import open_gguf
    from quantkit.format.output import described
    from quantkit.format.values import spell_stray_bytes
    from quantkit.sources.resolve import resolve_model

    pairs = [_pair(text) for text in settings]
    named = Counter([*(key for key, _ in pairs), *set(removals), *([TEMPLATE_KEY] if chat_template else [])])
    if twice := [key for key, count in named.items() if count > 1]:
        raise click.UsageError(printable(f"Two options change {twice[0]}. Drop one."))
    template_file = chat_template and chat_template.expanduser()
    edits, target = Edits(dict(pairs), removals, template_file), output_at(output, shard_size)
    with progress_bar("Preparing") as advance:
        path = resolve_model(model, advance, edits.check)
    with open_gguf(path) as file, progress_bar("Copying") as advance:
        fields = edits.apply(file)
        files = target.lay_out(fields, copied_tensors(file))
        target.check(files, [*file.shards, *filter(None, [template_file])])
        target.write(files, advance)
    for line in [*changes(file.metadata.fields, fields), f"Wrote {described(files)}"]:
        click.echo(printable(spell_stray_bytes(line)))


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise click.UsageError(printable(f"--set {text[:60]!r} is not KEY=VALUE."))
    return key.strip(), value
