"""`quantkit tokenize`: the ids of a text or of a chat prompt."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.files import read_text

if TYPE_CHECKING:
    from quantkit.text.tokenizer import Tokenizer


@click.command("tokenize")
@click.argument("model")
@click.option("-p", "--prompt", metavar="TEXT", help="The text to tokenize.")
@click.option(
    "-f", "--file", "text_file", type=click.Path(path_type=Path), metavar="FILE", help="Read it from a file."
)
@click.option("--no-bos", is_flag=True, help="Leave out the BOS token that the model would get.")
@click.option("--no-parse-special", is_flag=True, help="Treat the spelling of control tokens as text.")
@click.option("--chat", is_flag=True, help="Send the text as a user's message and show the rendered prompt.")
@click.option("--json", "as_json", is_flag=True, help='Print {"ids": [...]}, and "prompt" with --chat.')
def command(
    model: str,
    prompt: str | None,
    text_file: Path | None,
    no_bos: bool,
    no_parse_special: bool,
    chat: bool,
    as_json: bool,
) -> None:
    """Show the tokens of a text, one to a line."""
    if (prompt is None) == (text_file is None):
        raise click.UsageError("Give the text with either -p TEXT or -f FILE.")
    if chat and no_parse_special:
        raise click.UsageError("--chat needs the template's control tokens. Drop --no-parse-special.")
    text = read_text(text_file) if text_file else prompt or ""

    from quantkit.format import open_gguf
    from quantkit.sources.resolve import resolve_model
    from quantkit.text.tokenizer import Tokenizer

    with progress_bar("Preparing") as advance:
        path = resolve_model(model, advance)
    with open_gguf(path) as file:
        tokenizer = Tokenizer(file)
        if not chat:
            ids = tokenizer.encode(text, add_bos=not no_bos, parse_special=not no_parse_special)
            click.echo(json.dumps({"ids": ids}) + "\n" if as_json else _listing(tokenizer, ids), nl=False)
            return

        from quantkit.text.chat import ChatTemplate

        template = ChatTemplate(file, tokenizer)
    messages = [{"role": "user", "content": text}]
    rendered, ids = template.render(messages), template.encode(messages)
    if no_bos and tokenizer.adds_bos and ids[0] == tokenizer.bos_id:
        rendered, ids = rendered.removeprefix(tokenizer.vocabulary.tokens[ids[0]]), ids[1:]
    if as_json:
        click.echo(json.dumps({"ids": ids, "prompt": rendered}))
    elif sys.stdout.isatty():
        click.echo(printable(rendered, keep="\n\t"), nl=not rendered.endswith("\n"))
    else:
        click.echo(rendered, nl=False, color=True)  # a pipe gets the exact prompt


def _listing(tokenizer: "Tokenizer", ids: list[int]) -> str:
    lines = {}
    for token in set(ids):
        piece = tokenizer.token_bytes(token, special=True).replace(b"\\", b"\\\\")
        lines[token] = f"{token:>6} '{printable(piece.decode('utf-8', 'backslashreplace'))}'\n"
    return "".join(lines[token] for token in ids)
