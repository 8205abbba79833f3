"""Tells a chat's commands from its messages, and reads the arguments of /set as the flags are read."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import click

from quantkit.cli.reply_options import REPLY_FLAGS, take_reply_options

COMMANDS = {
    "/set": "NAME VALUE  Change an option, as in /set temp 0.2. Alone, list the options",
    "/system": 'TEXT     Set the system message; "" removes it. Alone, show it',
    "/retry": "          Answer the last message again",
    "/trim": "           Forget the older half of the chat, to make room",
    "/clear": "          Start again, with the same system message and options",
    "/save": "FILE       Write the chat to a file",
    "/load": "FILE       Go on with a saved chat, in place of this one",
    "/help": "           Show this",
    "/bye": "            Leave, as Ctrl-D does",
}
HELP = "".join(f"{name} {text}\n" for name, text in COMMANDS.items()) + (
    '\nFor a new line, press Alt-Enter, end the line with \\, or put the message between """ and """.\n'
    "Ctrl-C stops a reply. Up and Ctrl-R recall what you typed. To send /word to the model, type //word."
)
SLASHED = re.compile(r"(/+)([A-Za-z][\w-]*|\?)(?:\s+|$)")
"""The start of a command, or with more slashes of a text that only looks like one. A path is neither."""

_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}
_OLLAMAS = {"think": "reasoning on", "nothink": "reasoning off", "num-predict": "n-predict"}
_OPTIONS = [option for option in REPLY_FLAGS.params if isinstance(option, click.Option)]
SETTINGS = {next(flag[2:] for flag in one.opts if flag[:2] == "--"): one for one in _OPTIONS}


def command_in(line: str) -> tuple[str, str] | None:
    """A known command's name and its argument."""
    if match := SLASHED.match(line := line.rstrip()):
        name = (match[1] + match[2]).lower()
        if (name := _ALIASES.get(name, name)) in COMMANDS:
            return name, line[match.end() :]
    return None


def unquoted(text: str) -> str:
    return match[2] if (match := re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text, re.DOTALL)) else text


def with_setting(options: Mapping[str, Any], argument: str) -> dict[str, Any]:
    """From NAME VALUE. A name is spelled as its flag, or as in a request."""
    name, value = _name_and_value(argument)
    if name == "parameter":
        name, value = _name_and_value(value)
    name, value = _name_and_value(f"{_OLLAMAS.get(name, name)} {value}")
    named = (one for one in _OPTIONS if f"--{name}" in one.opts or name.replace("-", "_") == one.name)
    if not (option := next(named, None) or next((one for one in _OPTIONS if f"-{name}" in one.opts), None)):
        raise click.UsageError(
            f"/set has no option {name[:40]}. /set alone lists them. Give others, such as -c, at the start."
        )
    flag = max(option.opts, key=len)
    if value == "default":
        words = []
    elif option.is_flag:
        words = [flag] * click.BOOL(value or "on")
    elif not value:
        raise click.UsageError(f"/set {name} needs a value, or default.")
    else:
        words = [
            word for one in (_split(value) if option.multiple else [unquoted(value)]) for word in (flag, one)
        ]
    key = str(option.name).removesuffix("_file")
    return {**options, key: take_reply_options(REPLY_FLAGS.make_context("/set", words).params)[key]}


def settings_text(options: Mapping[str, Any]) -> str:
    usual = REPLY_FLAGS.make_context("/set", []).params
    given = [
        f"{name} {options[one.name]}\n"
        for name, one in SETTINGS.items()
        if one.name in options and options[one.name] != usual[one.name]
    ]
    return "".join(given) + f"/set NAME VALUE and /set NAME default take: {', '.join(SETTINGS)}."


def _name_and_value(text: str) -> tuple[str, str]:
    name, value = [*re.split(r"\s*=\s*|\s+", text.strip(), maxsplit=1), ""][:2]
    return name.lstrip("-").lower().replace("_", "-"), value


def _split(text: str) -> list[str]:
    """A backslash stays, as in the stop string \\n."""
    try:
        return [unquoted(word) for word in shlex.split(text, posix=False)]
    except ValueError:
        raise click.UsageError("A quotation mark is left open. Close it.") from None
