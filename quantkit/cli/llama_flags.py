"""Lets `serve` take llama-server's command line: accepts what is always so, and refuses the rest by name."""

import re
from typing import NamedTuple

import click

from quantkit.cli.terminal import printable


class _Fact(NamedTuple):
    """Flags that can only ask for what quantkit does anyway."""

    flags: str
    statement: str
    values: tuple[str, ...] = ()
    """Those that it may have. With none it takes no value."""
    opposites: str = ""


_ON = ("on", "1", "true", "enabled", "auto", "-1")
_OFF = ("off", "0", "false", "disabled")
_FACTS = (
    _Fact("-fa --flash-attn", "attention is always computed in tiles", _ON),
    _Fact("--jinja", "the Jinja chat template is always used", opposites="--no-jinja"),
    _Fact("-cb --cont-batching", "batching is always continuous", opposites="-nocb --no-cont-batching"),
    _Fact("-kvu --kv-unified", "the slots always share one KV cache", opposites="-no-kvu --no-kv-unified"),
    _Fact(
        "-kvo --kv-offload", "a layer's KV cache is always on its device", opposites="-nkvo --no-kv-offload"
    ),
    _Fact("--no-context-shift", "a reply always ends when the context is full", opposites="--context-shift"),
    _Fact("--metrics", "/metrics is always served"),
    _Fact("--no-slots", "there is no /slots"),
    _Fact("--mmap", "the file is always mapped", opposites="--no-mmap"),
    _Fact("--repack", "weights are always reordered where they fit", opposites="-nr --no-repack"),
    _Fact("--no-mmproj --no-mmproj-auto", "only text is read", opposites="-mm --mmproj"),
    _Fact("--no-prefill-assistant", "a reply always starts a new message", opposites="--prefill-assistant"),
    _Fact("-sm --split-mode", "GPUs always share a model by layers", ("layer",)),
    _Fact("-mg --main-gpu", "--device cuda:N chooses a GPU", ("0",)),
    _Fact("-fit --fit", "what is not placed by hand is always fitted to memory", _ON),
    _Fact("--cache-reuse", "only a prefix of a prompt is reused", ("0",)),
    _Fact("--reasoning-budget", "reasoning has no limit of its own; --reasoning off turns it off", ("-1",)),
)
_ACCEPTED = {flag: fact for fact in _FACTS for flag in fact.flags.split()}
_OPPOSED = {flag: fact for fact in _FACTS for flag in fact.opposites.split()}


class LlamaServerCommand(click.Command):
    """click alone would read an unknown `-sm` as `-s m`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        own = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
        kept, rest = [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            flag, has_value, value = word.partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag  # as llama.cpp does
            if flag in own:
                is_apart = not (has_value or own[flag].is_flag) and rest
                kept += [flag, rest.pop(0)] if is_apart else [flag + has_value + value]
            elif flag in _ACCEPTED:
                fact = _ACCEPTED[flag]
                if not has_value and fact.values and rest and _is_value(rest[0], fact):
                    value = rest.pop(0)
                if value and value.lower() not in fact.values:
                    raise _refusal(f"{flag} {value}", fact, ctx)
            elif not word.startswith("-") or (word[:2] in own and re.fullmatch(r"-\w[0-9]+", word)):
                kept.append(word)
            else:
                raise _refusal(flag, _OPPOSED.get(flag), ctx)
        return super().parse_args(ctx, kept + rest)


def _is_value(word: str, fact: _Fact) -> bool:
    """Older command lines have -fa with none."""
    return fact.values != _ON or word.lower() in _ON + _OFF


def _refusal(asked: str, fact: _Fact | None, ctx: click.Context) -> click.UsageError:
    why = f": in quantkit, {fact.statement}" if fact else ""
    return click.UsageError(printable(f"{asked} is not supported{why}. Leave it out."), ctx)
