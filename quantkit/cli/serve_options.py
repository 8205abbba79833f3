"""The options of `serve` that concern the server and not its models, and the `Config` that they make."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from quantkit.checks import MAX_SLOTS
from quantkit.cli.options import FiniteFloat, _together, parse_size, sampling_options
from quantkit.cli.terminal import printable
from quantkit.files import read_text
from quantkit.serve.config import Config

_FILE = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_PENALTY = FiniteFloat(-1000, 1000)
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


def _object(text: str, flag: str, example: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter(f"Give a JSON object, such as {example}.", param_hint=flag)


def _biases(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    matches = [re.fullmatch(r"([0-9]{1,9})([+-](?:inf|[0-9]+\.?[0-9]*))", value) for value in values]
    if not all(matches):
        raise click.BadParameter("Give a token's id and its bias, such as 15043+1 or 15043-inf.")
    return [(int(match[1]), float(match[2])) for match in matches if match] or None


access_options = _together(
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

batching_options = _together(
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

reply_options = _together(
    click.option(
        "--chat-template", metavar="JINJA", help="A template to use in place of the model's, or chatml."
    ),
    click.option("--chat-template-file", type=_FILE, help="The same, from a file."),
    click.option("--chat-template-kwargs", default="{}", metavar="JSON", help="Variables for the template."),
    click.option(
        "-rea",
        "--reasoning",
        type=click.Choice(["auto", "on", "off"]),
        default="auto",
        help="Sets enable_thinking.",
    ),
    click.option("--reasoning-effort", metavar="LEVEL", help="For templates that have levels."),
    click.option(
        "--reasoning-budget",
        type=click.IntRange(min=-1),
        default=-1,
        help="Its most tokens; -1 for no limit.",
    ),
    click.option("--reasoning-budget-message", metavar="TEXT", help="Ends reasoning that is cut short."),
    click.option(
        "--reasoning-format",
        type=click.Choice(["auto", "deepseek", "deepseek-legacy", "none"]),
        default="auto",
        help="none leaves reasoning in the content.",
    ),
    click.option(
        "--prefill-assistant/--no-prefill-assistant",
        "prefill",
        default=True,
        help="Go on with a last message that is the assistant's.",
    ),
    click.option("--spm-infill", "suffix_first", is_flag=True, help="To fill a gap, put the suffix first."),
    sampling_options,
    click.option("--presence-penalty", type=_PENALTY, default=0.0, help="0 for none."),
    click.option("--frequency-penalty", type=_PENALTY, default=0.0, help="0 for none."),
    click.option("--ignore-eos", is_flag=True, help="Never choose a token that ends the reply."),
    click.option(
        "-l", "--logit-bias", multiple=True, callback=_biases, metavar="ID+BIAS", help="Favours a token."
    ),
    click.option("-r", "--reverse-prompt", "stop", multiple=True, metavar="TEXT", help="A stop string."),
    click.option("--grammar", metavar="GBNF", help="Holds replies to a grammar."),
    click.option("--grammar-file", type=_FILE, help="The same, from a file."),
    click.option("-j", "--json-schema", metavar="JSON", help="Holds replies to a schema."),
    click.option("-jf", "--json-schema-file", type=_FILE, help="The same, from a file."),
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
    return Config(
        api_keys=_keys(options.pop("api_key"), options.pop("api_key_file")),
        step_rows=min(filter(None, [options.pop("batch_size"), options.pop("ubatch_size")]), default=None),
        defaults=_defaults(options),
        template=_template(options),
        template_variables=_variables(options),
        splits_reasoning=options.pop("reasoning_format") != "none",
        **{field.name: options.pop(field.name) for field in fields(Config) if field.name in options},
    )


def _text(options: dict[str, Any], name: str) -> str | None:
    """Of an option that has a twin for a file."""
    text, file, flag = options.pop(name), options.pop(f"{name}_file"), "--" + name.replace("_", "-")
    if file and text is not None:
        raise click.UsageError(f"Give {flag} or {flag}-file, not both.")
    if file and not (text := read_text(file)).strip():
        raise click.UsageError(printable(f"{file} is empty. Give {flag}-file another, or leave it out."))
    return str(text) if text else None


def _template(options: dict[str, Any]) -> str | None:
    is_inline = options["chat_template"] is not None
    if (text := _text(options, "chat_template")) and is_inline and text != "chatml" and "{" not in text:
        raise click.UsageError(
            printable(
                f"quantkit has no built-in template {text[:40]}. Give it as Jinja, or use the model's own."
            )
        )
    return text


def _variables(options: dict[str, Any]) -> dict[str, Any]:
    variables = _object(
        options.pop("chat_template_kwargs"), "--chat-template-kwargs", '{"enable_thinking": false}'
    )
    reasoning, effort, budget = (options.pop(f"reasoning{name}") for name in ("", "_effort", "_budget"))
    if effort not in (None, "default", "none"):
        variables["reasoning_effort"] = effort
    if reasoning != "auto" or budget == 0 or effort == "none":
        variables["enable_thinking"] = reasoning == "on"
    return variables


def _defaults(options: dict[str, Any]) -> dict[str, Any]:
    from quantkit.runtime.generate.sampling import OPTIONS, Sampling

    schema, limit = _text(options, "json_schema"), options.pop("max_tokens")
    defaults = {
        **{
            name: options.pop(name)
            for name in ("presence_penalty", "frequency_penalty", "ignore_eos", "logit_bias", *OPTIONS)
        },
        "max_tokens": limit if limit >= 0 else None,
        "reasoning_budget": options["reasoning_budget"] if options["reasoning_budget"] >= 0 else None,
        "reasoning_budget_message": options.pop("reasoning_budget_message"),
        "stop": [text.replace("\\n", "\n") for text in options.pop("stop") if text] or None,
        "grammar": _text(options, "grammar"),
        "json_schema": schema and _object(schema, "--json-schema", '{"type": "object"}'),
    }
    if defaults["grammar"] and schema:
        raise click.UsageError("Give a grammar or a JSON schema, not both.")
    Sampling().but(
        {name: defaults[name] for name in OPTIONS if name != "seed"}
    )  # or every request would fail
    return {name: value for name, value in defaults.items() if value is not None}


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
