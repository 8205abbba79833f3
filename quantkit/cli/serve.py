"""`quantkit serve`: an OpenAI-compatible server."""

import json
import logging
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from quantkit.checks import MAX_SLOTS, MAX_THREADS
from quantkit.cli.llama_flags import LlamaServerCommand
from quantkit.cli.options import (
    FiniteFloat,
    cache_options,
    context_options,
    device_options,
    parse_size,
    placement_options,
    prefix_options,
    rank_split_option,
    sampling_options,
    snapshot_options,
    threads_option,
)
from quantkit.cli.terminal import printable
from quantkit.errors import DeviceError, UnsupportedError
from quantkit.files import read_text
from quantkit.serve.config import Config

_LOG = logging.getLogger("quantkit")
_FILE = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_PENALTY = FiniteFloat(-2, 2)
_SIZE_OF_A_STEP = "The most tokens in a step, which holds 256 at most, or 1,024 on GPUs alone."


def _items(*lists: str) -> tuple[str, ...]:
    return tuple(item.strip() for text in lists for item in text.split(",") if item.strip())


def _origins(context: click.Context, parameter: click.Parameter, value: str) -> tuple[str, ...]:
    origins = tuple(origin.lower().removesuffix("/") for origin in _items(value))
    if strays := [
        origin for origin in origins if not re.fullmatch(r"\*|[a-z][\w+.-]*://[\w.-]+(:\d+)?", origin)
    ]:
        raise click.BadParameter(
            f"{strays[0]!r} is not an origin. Write it like https://example.org:8443, or *."
        )
    return origins


def _variables(context: click.Context, parameter: click.Parameter, value: str) -> dict[str, Any]:
    try:
        if isinstance(variables := json.loads(value), dict):
            return variables
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter('Give a JSON object, such as {"enable_thinking": false}.')


@click.command("serve", cls=LlamaServerCommand, context_settings={"show_default": True})
@click.argument("models", nargs=-1, metavar="[MODEL]")
@click.option(
    "-m", "--model", "-hf", "-hfr", "--hf-repo", "named", multiple=True, metavar="MODEL", help="The same."
)
@click.option("-a", "--alias", default="", metavar="NAME[,...]", help="The model's name in the API.")
@click.option("--host", default=Config.host, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=Config.port, help="0 takes any free one.")
@click.option(
    "--api-key",
    multiple=True,
    envvar=["QUANTKIT_API_KEY", "LLAMA_API_KEY"],
    metavar="KEY[,...]",
    help="Serve only clients that have one. Also read from QUANTKIT_API_KEY.",
)
@click.option("--api-key-file", type=_FILE, help="More keys, one to a line.")
@click.option(
    "--cors-origins", "origins", default="", callback=_origins, help="Other sites whose pages may call."
)
@click.option("--ssl-cert-file", metavar="PATH", help="Serve HTTPS with this PEM certificate.")
@click.option("--ssl-key-file", metavar="PATH", help="Its private key.")
@click.option("--webui/--no-webui", "--ui/--no-ui", "page", default=True, help="Serve the chat page at /.")
@click.option(
    "-np",
    "--parallel",
    "slots",
    type=click.IntRange(-1, MAX_SLOTS),
    default=Config.slots,
    help="Replies generated at once. They share the context.",
)
@click.option(
    "--max-queue", type=click.IntRange(min=0), default=Config.max_queue, help="Replies that may wait."
)
@click.option("--max-body", default="4MiB", metavar="SIZE", help="The largest request.")
@click.option(
    "-to",
    "--timeout",
    type=FiniteFloat(0, 10**9, min_open=True),
    default=Config.timeout,
    help="Seconds that a client may take to send its headers or its body, or to read on.",
)
@click.option("-b", "--batch-size", type=_COUNT, help=_SIZE_OF_A_STEP)
@click.option("-ub", "--ubatch-size", type=_COUNT, help="The same.")
@click.option("--cache-prompt/--no-cache-prompt", default=True, help="Reuse the prefixes of earlier prompts.")
@click.option("--warmup/--no-warmup", "warm_up", default=True, help="Run a step before listening.")
@click.option("--chat-template-file", type=_FILE, help="A Jinja template to use in place of the model's.")
@click.option(
    "--chat-template-kwargs",
    "template_variables",
    default="{}",
    metavar="JSON",
    callback=_variables,
    help="Variables for the template.",
)
@click.option(
    "-rea",
    "--reasoning",
    type=click.Choice(["auto", "on", "off"]),
    default="auto",
    help="Sets enable_thinking.",
)
@click.option(
    "--reasoning-format",
    type=click.Choice(["auto", "deepseek", "none"]),
    default="auto",
    help="none leaves reasoning in the content.",
)
@click.option("-v", "--verbose", "--log-verbose", is_flag=True, help="Print a line for each reply.")
@sampling_options
@click.option("--presence-penalty", type=_PENALTY, default=0.0, help="0 for none.")
@click.option("--frequency-penalty", type=_PENALTY, default=0.0, help="0 for none.")
@click.option("--ignore-eos", is_flag=True, help="Never choose a token that ends the reply.")
@context_options
@click.option("--rope-freq-scale", type=FiniteFloat(1e-6, 1000), help="1 / --rope-scale.")
@cache_options
@snapshot_options
@prefix_options
@threads_option
@click.option("-tb", "--threads-batch", type=click.IntRange(1, MAX_THREADS), help="The same.")
@device_options
@placement_options
@rank_split_option
def command(models: tuple[str, ...], named: tuple[str, ...], **options: Any) -> None:
    """Serve a model through OpenAI's API, with a chat page at /.

    Flags are llama-server's. Those that ask for what is always so, such as --jinja and -fa 1, are accepted.
    Sampling flags set the defaults of requests.
    """
    if len(models := (*models, *named)) != 1:
        raise click.UsageError(
            printable(f"Give one model, as MODEL or with -m, not {list(models) or 'none'}.")
        )
    config = _config(models[0], options)
    _merge_synonyms(options)
    try:
        from quantkit.serve.server import check_address, serve
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'The server needs {error.name}. Install the `serve` extra: pip install ".[serve]" in the clone.'
        ) from error
    from quantkit.cli.engine import engine_for
    from quantkit.runtime.options.settings import Settings

    if os.environ.get("RANK", "0") == "0":  # of a pipeline, only the first listens
        check_address(config)
    _drop_layers_without_gpu(options)
    if not config.cache_prompt:
        options["ctx_checkpoints"] = 0
    settings = Settings(**options, parallel=config.slots)
    serve(engine_for(models[0], settings), config)


def _config(model: str, options: dict[str, Any]) -> Config:
    """Takes the server's options out, and leaves the model's."""
    from quantkit.runtime.generate.sampling import OPTIONS

    if not options["slots"]:
        raise click.UsageError("-np is 0. Give 1 or more, or -1 for the default.")
    if options["ssl_key_file"] and not options["ssl_cert_file"]:
        raise click.UsageError("--ssl-key-file needs --ssl-cert-file.")
    if not options["host"].strip():
        raise click.UsageError("--host is empty. Give an address, or 0.0.0.0 for all.")
    options["slots"] = Config.slots if options["slots"] < 0 else options["slots"]
    options["max_body"] = parse_size(options["max_body"])
    if (reasoning := options.pop("reasoning")) != "auto":
        options["template_variables"] |= {"enable_thinking": reasoning == "on"}
    requested = ["presence_penalty", "frequency_penalty", "ignore_eos"]
    defaults = {name: value for name in [*requested, *OPTIONS] if (value := options.pop(name)) is not None}
    if (limit := options.pop("max_tokens")) >= 0:
        defaults["max_tokens"] = limit
    template = read_text(file) if (file := options.pop("chat_template_file")) else None
    if template is not None and not template.strip():
        raise click.UsageError(printable(f"{file} is empty. Give a Jinja chat template."))
    names = _items(options.pop("alias")) or (Path(model).name if Path(model).exists() else model,)
    return Config(
        names=tuple(name.encode(errors="replace").decode() for name in names),
        api_keys=_keys(options.pop("api_key"), options.pop("api_key_file")),
        step_rows=min(filter(None, [options.pop("batch_size"), options.pop("ubatch_size")]), default=None),
        defaults=defaults,
        template=template,
        splits_reasoning=options.pop("reasoning_format") != "none",
        **{field.name: options.pop(field.name) for field in fields(Config) if field.name in options},
    )


def _keys(lists: tuple[str, ...], file: Path | None) -> tuple[str, ...]:
    lines = map(str.strip, read_text(file).splitlines() if file else ())
    keys = (*_items(*lists), *(line for line in lines if line and not line.startswith("#")))
    if (lists or file) and not keys:
        raise click.UsageError(
            "The API key is empty, which would let everyone in. Give one, or leave it out."
        )
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise click.UsageError("An API key travels in a header. Use only printable ASCII in it.")
    return keys


def _merge_synonyms(options: dict[str, Any]) -> None:
    shrinking = options.pop("rope_freq_scale")
    for name, value, flags in (
        ("threads", options.pop("threads_batch"), "-t and -tb"),
        ("rope_scale", shrinking and 1 / shrinking, "--rope-scale and --rope-freq-scale"),
    ):
        if value and options[name] not in (None, value):
            raise click.UsageError(f"{flags} set the same thing in quantkit, but differ. Leave one out.")
        options[name] = options[name] or value


def _drop_layers_without_gpu(options: dict[str, Any]) -> None:
    """To llama-server -ngl is an upper limit, so its command lines carry it to machines with no GPU."""
    from quantkit.kernels.backends import Choice, named_choice
    from quantkit.runtime.options.rules import parse_gpu_layers

    layers = options["gpu_layers"]
    if layers is None or not parse_gpu_layers(layers):
        return
    choice = named_choice(options["device"], options["backend"])
    cause = "The device or backend is the CPU's." if choice and choice.ordinal is None else None
    if choice is None:
        try:
            Choice("cuda", 0).open_gpu()
        except DeviceError as error:
            cause = str(error)
    if cause:
        _LOG.warning("-ngl %s has no GPU to use, so the model runs on the CPU. %s", layers, cause)
        options["gpu_layers"] = 0
