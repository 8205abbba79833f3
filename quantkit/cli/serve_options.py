"""The options of `serve` that concern the server and not its models, and the `Config` that they make."""

import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from quantkit.checks import MAX_SLOTS
from quantkit.cli.options import FiniteFloat, parse_size, together
from quantkit.cli.reply_options import reply_config, take_reply_options, take_template
from quantkit.files import read_text
from quantkit.serve.config import Config

_FILE = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_SECONDS = FiniteFloat(-1, 10**9)
_SIZE_OF_A_STEP = "The most tokens in a step, which holds 256 at most, or 1,024 on GPUs alone."


def items(*lists: str) -> tuple[str, ...]:
    return tuple(item.strip() for text in lists for item in text.split(",") if item.strip())


def _origins(context: click.Context, parameter: click.Parameter, value: str) -> tuple[str, ...]:
    origins = tuple(origin.lower().removesuffix("/") for origin in items(value) if origin != "localhost")
    if strays := [
        origin for origin in origins if not re.fullmatch(r"\*|[a-z][\w+.-]*://[\w.-]+(:\d+)?", origin)
    ]:
        raise click.BadParameter(
            f"{strays[0]!r} is not an origin. Write it like https://example.org:8443, or *."
        )
    return origins


access_options = together(
    click.option("--host", default=Config.host, help="The address to listen on."),
    click.option("--port", type=click.IntRange(0, 65535), default=Config.port, help="0 takes any free one."),
    click.option(
        "--api-key",
        multiple=True,
        envvar=["QUANTKIT_API_KEY", "LLAMA_API_KEY"],
        metavar="KEY[,...]",
        help="Serve only clients that have one. Also read from QUANTKIT_API_KEY.",
    ),
    click.option("--api-key-file", type=_FILE, help="More keys, one to a line."),
    click.option(
        "--cors-origins", "origins", default="", callback=_origins, help="Other sites whose pages may call."
    ),
    click.option("--ssl-cert-file", metavar="PATH", help="Serve HTTPS with this PEM certificate."),
    click.option("--ssl-key-file", metavar="PATH", help="Its private key."),
    click.option(
        "--webui/--no-webui", "--ui/--no-ui", "page", default=True, help="Serve the chat page at /."
    ),
    click.option(
        "--max-queue", type=click.IntRange(min=0), default=Config.max_queue, help="Replies that may wait."
    ),
    click.option(
        "--max-body", metavar="SIZE", help="The largest request.  [default: 4MiB, or 64MiB with images]"
    ),
    click.option(
        "-to",
        "--timeout",
        type=FiniteFloat(0, 10**9, min_open=True),
        default=Config.timeout,
        help="Seconds that a client may take to send its headers or its body, or to read on.",
    ),
    click.option(
        "--sse-ping-interval",
        "ping_seconds",
        type=_SECONDS,
        default=Config.ping_seconds,
        help="The longest silence in a stream, in seconds; -1 for no keep-alives.",
    ),
)

batching_options = together(
    click.option(
        "--models-max",
        "max_models",
        type=click.IntRange(min=0),
        default=Config.max_models,
        help="Models loaded at once; 0 for no limit.",
    ),
    click.option(
        "--sleep-idle-seconds",
        "idle_seconds",
        type=_SECONDS,
        help="Unload a model after so long unused; -1 for never.  [default: 300; a lone model stays]",
    ),
    click.option(
        "-np",
        "--parallel",
        "slots",
        type=click.IntRange(-1, MAX_SLOTS),
        default=Config.slots,
        help="Replies generated at once. They share the context.",
    ),
    click.option("-b", "--batch-size", type=_COUNT, help=_SIZE_OF_A_STEP),
    click.option("-ub", "--ubatch-size", type=_COUNT, help="The same."),
    click.option(
        "--cache-prompt/--no-cache-prompt", default=True, help="Reuse the prefixes of earlier prompts."
    ),
    click.option("--warmup/--no-warmup", "warm_up", default=True, help="Run a step before listening."),
    click.option("-v", "--verbose", "--log-verbose", is_flag=True, help="Print a line for each reply."),
)

continuing_options = together(
    click.option(
        "--prefill-assistant/--no-prefill-assistant",
        "prefill",
        default=True,
        help="Go on with a last message that is the assistant's.",
    ),
    click.option("--spm-infill", "suffix_first", is_flag=True, help="To fill a gap, put the suffix first."),
)


def config_of(options: dict[str, Any]) -> Config:
    """Takes the server's options out, and leaves the models'."""
    if not options["slots"]:
        raise click.UsageError("-np is 0. Give 1 or more, or -1 for the default.")
    if options["ssl_key_file"] and not options["ssl_cert_file"]:
        raise click.UsageError("--ssl-key-file needs --ssl-cert-file.")
    if not options["host"].strip():
        raise click.UsageError("--host is empty. Give an address, or 0.0.0.0 for all.")
    options["slots"] = Config.slots if options["slots"] < 0 else options["slots"]
    if (size := options.pop("max_body")) is not None:
        options["max_body"] = options["max_text"] = parse_size(size)
    return replace(
        reply_config(take_reply_options(options), take_template(options)),
        api_keys=_keys(options.pop("api_key"), options.pop("api_key_file")),
        step_rows=min(filter(None, [options.pop("batch_size"), options.pop("ubatch_size")]), default=None),
        **{field.name: options.pop(field.name) for field in fields(Config) if field.name in options},
    )


def _keys(lists: tuple[str, ...], file: Path | None) -> tuple[str, ...]:
    lines = map(str.strip, read_text(file).splitlines() if file else ())
    keys = (*items(*lists), *(line for line in lines if line and not line.startswith("#")))
    if (lists or file) and not keys:
        raise click.UsageError(
            "The API key is empty, which would let everyone in. Give one, or leave it out."
        )
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.UsageError("An API key travels in a header. Use only printable ASCII in it.")
    return keys
