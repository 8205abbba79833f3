"""The options that shape a reply, which `run` and `serve` share, and the `Config` that they make."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from quantkit.cli.options import FiniteFloat, together
from quantkit.cli.sampling_options import sampling_options
from quantkit.cli.terminal import printable
from quantkit.files import read_text
from quantkit.serve.config import Config

_FILE = click.Path(path_type=Path)
_PENALTY = FiniteFloat(-1000, 1000)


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


template_options = together(
    click.option(
        "--chat-template", metavar="JINJA", help="A template to use in place of the model's, or chatml."
    ),
    click.option("--chat-template-file", type=_FILE, help="The same, from a file."),
)

reply_options = together(
    click.option("--chat-template-kwargs", default="{}", metavar="JSON", help="Variables for the template."),
    click.option(
        "-rea",
        "--reasoning",
        type=click.Choice(["auto", "on", "off"]),
        default="auto",
        help="Whether the model thinks first, if its template has the choice. auto is on.",
    ),
    click.option("--reasoning-effort", metavar="LEVEL", help="For templates that have levels."),
    click.option(
        "--reasoning-budget",
        type=click.IntRange(min=-1),
        default=-1,
        help="Most tokens of reasoning; -1 for no limit.",
    ),
    click.option("--reasoning-budget-message", metavar="TEXT", help="Ends reasoning that is cut short."),
    click.option(
        "--reasoning-format",
        type=click.Choice(["auto", "deepseek", "deepseek-legacy", "none"]),
        default="auto",
        help="none leaves reasoning in the content.",
    ),
    sampling_options,
    click.option("--presence-penalty", type=_PENALTY, default=0.0, help="0 for none."),
    click.option("--frequency-penalty", type=_PENALTY, default=0.0, help="0 for none."),
    click.option("--ignore-eos", is_flag=True, help="Never choose a token that ends the reply."),
    click.option(
        "-l", "--logit-bias", multiple=True, callback=_biases, metavar="ID+BIAS", help="Favours a token."
    ),
    click.option(
        "-r", "--stop", "--reverse-prompt", "stop", multiple=True, metavar="TEXT", help="A stop string."
    ),
    click.option("--grammar", metavar="GBNF", help="Holds replies to a grammar."),
    click.option("--grammar-file", type=_FILE, help="The same, from a file."),
    click.option("-j", "--json-schema", metavar="JSON", help="Holds replies to a schema."),
    click.option("-jf", "--json-schema-file", type=_FILE, help="The same, from a file."),
)


REPLY_FLAGS = click.command(add_help_option=False)(reply_options(lambda **_: None))
"""A command with just those."""


def take_reply_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of a command's options. Files are read now, since a pipe can be read only once."""
    texts = {name: _text(options, name) for name in ("grammar", "json_schema")}
    return {
        one.name: options.pop(one.name) for one in REPLY_FLAGS.params if one.name and one.name in options
    } | texts


def reply_config(options: Mapping[str, Any], template: str | None = None) -> Config:
    """From what `take_reply_options` gives."""
    return Config(
        defaults=_defaults(options),
        template=template,
        template_variables=_variables(options),
        splits_reasoning=options["reasoning_format"] != "none",
    )


def _text(options: dict[str, Any], name: str) -> str | None:
    """Of an option that has a twin for a file."""
    text, file, flag = options.pop(name), options.pop(f"{name}_file"), "--" + name.replace("_", "-")
    if file and text is not None:
        raise click.UsageError(f"Give {flag} or {flag}-file, not both.")
    if file and not (text := read_text(file)).strip():
        raise click.UsageError(printable(f"{file} is empty. Give {flag}-file another, or leave it out."))
    return str(text) if text else None


def take_template(options: dict[str, Any]) -> str | None:
    is_inline = options["chat_template"] is not None
    if (text := _text(options, "chat_template")) and is_inline and text != "chatml" and "{" not in text:
        raise click.UsageError(
            printable(
                f"quantkit has no built-in template {text[:40]}. Give it as Jinja, or use the model's own."
            )
        )
    return text


def _variables(options: Mapping[str, Any]) -> dict[str, Any]:
    variables = _object(
        options["chat_template_kwargs"], "--chat-template-kwargs", '{"enable_thinking": false}'
    )
    reasoning, effort, budget = (options[f"reasoning{name}"] for name in ("", "_effort", "_budget"))
    if effort not in (None, "default", "none"):
        variables["reasoning_effort"] = effort
    if reasoning != "auto" or budget == 0 or effort == "none":
        variables["enable_thinking"] = reasoning == "on"
    return variables


def _defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    from quantkit.runtime.generate.sampling import OPTIONS, Sampling

    schema, limit = options["json_schema"], options["max_tokens"]
    defaults = {
        **{
            name: options[name]
            for name in ("presence_penalty", "frequency_penalty", "ignore_eos", "logit_bias", *OPTIONS)
        },
        "max_tokens": limit if limit >= 0 else None,
        "reasoning_budget": options["reasoning_budget"] if options["reasoning_budget"] >= 0 else None,
        "reasoning_budget_message": options["reasoning_budget_message"],
        "stop": [text.replace("\\n", "\n") for text in options["stop"] if text] or None,
        "grammar": options["grammar"],
        "json_schema": schema and _object(schema, "--json-schema", '{"type": "object"}'),
    }
    if defaults["grammar"] and schema:
        raise click.UsageError("Give a grammar or a JSON schema, not both.")
    Sampling().but(
        {name: defaults[name] for name in OPTIONS if name != "seed"}
    )  # or every request would fail
    return {name: value for name, value in defaults.items() if value is not None}
