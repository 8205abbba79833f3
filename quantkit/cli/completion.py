"""`quantkit completion`, and what it completes that click cannot know of."""

import os
from contextlib import suppress

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class, get_completion_class

from quantkit.errors import Error


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def command(shell: str) -> None:
    """Print the script that completes commands, options and models in a shell.

    \b
    In ~/.bashrc:                   eval "$(quantkit completion bash)"
    In ~/.zshrc, after compinit:    eval "$(quantkit completion zsh)"
    In ~/.config/fish/config.fish:  quantkit completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(
        kind(click.get_current_context().find_root().command, {}, "quantkit", "_QUANTKIT_COMPLETE").source()
    )


class _Model(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        """Shells cannot offer both words and paths, so paths come once no model on this machine matches."""
        from quantkit.sources.listing import cached_models

        names: list[str] = []
        with suppress(Error, OSError):
            names += (model.name for model in cached_models())
            names += (name for name in sorted(os.listdir()) if name.lower().endswith(".gguf"))
        matches = [
            name for name in dict.fromkeys(names) if name.startswith(incomplete) and name.isprintable()
        ]
        return list(map(CompletionItem, matches)) or [CompletionItem(incomplete, type="file")]


def completing_models(command: click.Command) -> click.Command:
    for param in command.params:
        is_model = param.name in ("model", "models", "base") or "MODEL" in (param.metavar or "")
        if is_model and param.type is click.STRING:
            param.type = _Model()
    return command


@add_completion_class
class _Bash(BashComplete):
    """bash makes three words of owner/repo:QUANT, and replaces only the last."""

    _kept = 0

    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        *args, incomplete = "\0".join([*args, incomplete]).replace("\0:", ":").replace(":\0", ":").split("\0")
        self._kept = incomplete.rfind(":") + 1
        return args, incomplete

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value[self._kept :]}"
