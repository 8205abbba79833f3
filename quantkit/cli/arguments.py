"""Refuses the command lines that click would misread.

It reads an unknown `-hf` as `-h -f` and `-file` as `-f ile`, and keeps only the last of an option's values.
"""

import re
from collections.abc import Iterator, Sequence

import click

from quantkit.cli.llama_flags import LlamaServerCommand
from quantkit.cli.terminal import printable

_FLAG = re.compile(r"-[A-Za-z_-]+")
_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")


def check_arguments(ctx: click.Context, args: Sequence[str]) -> None:
    """`args` are those of the context's command. What else is wrong with them is left to click."""
    if ctx.resilient_parsing:  # the shell is completing a word
        return
    if isinstance(ctx.command, LlamaServerCommand):  # which knows more flags, and more values
        args, _ = ctx.command.sorted_out(ctx, args)
    first: dict[click.Option, tuple[str, object]] = {}
    for option, spelling, value in _options_given(ctx, args):
        if not option.multiple:
            earlier, earlier_value = first.setdefault(option, (spelling, value))
            if value != earlier_value:
                raise _refusal(f"{earlier[:60]} and {spelling[:60]} set the same option. Drop one.", ctx)


def _options_given(ctx: click.Context, args: Sequence[str]) -> Iterator[tuple[click.Option, str, object]]:
    """Each with its words and its value."""
    options = [param for param in ctx.command.get_params(ctx) if isinstance(param, click.Option)]
    own = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
    words = iter(args)
    for word in words:
        is_positional = word == "-" or not word.startswith("-")
        if word == "--" or (is_positional and not ctx.allow_interspersed_args):
            return
        if is_positional:
            continue
        flag, equals, rest = word.partition("=")
        if equals and len(flag) == 2 and flag in own:
            raise _refusal(f"{word[:60]} would make the = part of the value. Put a space in its place.", ctx)
        if (option := own.get(flag)) and option.is_flag:
            yield option, word, flag in option.opts
        elif option:
            if (text := rest if equals else next(words, None)) is not None:
                yield option, f"{flag} {text}", option.type(text, option, ctx)
        elif (option := own.get(word[:2])) and not option.is_flag and not _FLAG.fullmatch(flag):  # -t4
            yield option, word, option.type(word[2:], option, ctx)
        elif flag in _MODEL_FLAGS:
            usage = "quantkit run" if ctx.parent is None else ctx.command_path
            raise _refusal(f"No such option: {flag}. A model needs no flag, as in `{usage} owner/repo`.", ctx)
        elif not flag.startswith("--"):
            raise click.NoSuchOption(printable(flag[:60]), possibilities=own, ctx=ctx)


def _refusal(message: str, ctx: click.Context) -> click.UsageError:
    return click.UsageError(printable(message), ctx)
