"""The `quantkit` command. Each subcommand is the `command` of the module with its name."""

import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from quantkit.cli.arguments import check_arguments
from quantkit.cli.completion import completing_models
from quantkit.cli.terminal import printable
from quantkit.errors import Error

_COMMANDS = (
    "run",
    "serve",
    "list",
    "pull",
    "rm",
    "embed",
    "plan",
    "inspect",
    "convert",
    "quantize",
    "edit",
    "dequant",
    "imatrix",
    "perplexity",
    "compare",
    "tokenize",
    "bench",
    "tune",
    "doctor",
    "matrix",
    "completion",
)


class _LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]  # here, `list` may be the command's module

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"quantkit.cli.{cmd_name}").command
        return completing_models(command)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        check_arguments(ctx, args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            check_arguments(click.Context(command, ctx, name, resilient_parsing=ctx.resilient_parsing), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable(str(error))) from error
        except MemoryError as error:
            raise click.ClickException("Out of memory. Use a smaller model or context.") from error
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            where = f" on {error.filename}" if error.filename else ""
            cause = f"Input or output failed{where}: {error.strerror or error}."
            raise click.ClickException(printable(f"{cause} Check the path and the free space.")) from error


class _Notices(logging.Handler):
    """Shows what the library logs on stderr, one line each."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # A progress bar replaces sys.stderr to keep lines above itself, and click.echo would get around that.
        try:
            if sys.stderr:
                print(prefix + printable(record.getMessage()), file=sys.stderr)
        except OSError:  # its reader is gone, which must fail neither the work nor the flush at exit
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


_NOTICES = _Notices()


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantkit")
def cli() -> None:
    """Inspect, convert and run GGUF models.

    MODEL is a .gguf file, any shard of one, a folder of shards, a safetensors checkpoint folder, or
    owner/repo[:QUANT] on the Hugging Face hub.
    """
    logger = logging.getLogger("quantkit")
    logger.setLevel(logging.INFO)
    logger.addHandler(_NOTICES)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Unwind as on Ctrl-C, which removes partial files, and only then die of the signal."""
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        received.append(number)
        raise SystemExit(128 + number)  # a chat would outlive KeyboardInterrupt

    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, unwind)
    try:
        yield
    finally:
        if received:
            signal.raise_signal(received[0])


def main() -> None:
    # No command multiplies through BLAS for speed, and its idle threads would spin beside ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    with _cleaning_up_on_signals():
        # On Windows click would expand *, ~ and %NAME% in every argument, prompts and patterns included.
        cli(prog_name="quantkit", windows_expand_args=False)
