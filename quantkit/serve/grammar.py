"""What a chat reply may be, as a grammar in llguidance's Lark: reasoning, then an answer or tool calls."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantkit.serve.call_formats import (
    CALL_ID,
    CALL_ID_PATTERN,
    PARAMETER_END,
    PARAMETER_START,
    PARAMETERS_END,
    CallFormat,
)
from quantkit.serve.json_rules import JsonRules
from quantkit.serve.schemas import Schema, check_limits

THINK, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class Form:
    reasoning: Literal["none", "possible", "begun"] = "none"
    answer: Schema | None = None
    """None for any text."""
    format: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    must_call: bool = False
    parallel: bool = True


def lark_of(form: Form) -> str | None:
    """None if it may be anything."""
    if not (form.tools or form.answer):
        return None
    check_limits([*form.tools.values(), *filter(None, [form.answer])])
    grammar = _Grammar(form)
    return "\n".join([f"start: {grammar.start()}", *grammar.rules, *grammar.json.lines])


class _Grammar:
    def __init__(self, form: Form) -> None:
        self._form, self.json = form, JsonRules()
        # What starts like reasoning is no answer, so that a call cannot begin inside it.
        thought = rf" & ~(/\s*/ {_text(THINK)} ANY)" if form.reasoning == "possible" else ""
        self.rules = ["ANY: /(?s:.*)/", f"FREE: ANY{thought}", f"TEXT: /(?s:.+)/{thought}", r"GAP: /\n{1,2}/"]

    def start(self) -> str:
        form = self._form
        is_free = not (form.must_call or form.answer)
        choices = self._calls(is_free) if form.tools else []
        if not form.must_call:
            choices.append(self.json.rule(form.answer, form.answer.body) if form.answer else "TEXT?")
        body, gap = f"({' | '.join(choices)})", "" if is_free else "GAP?"
        if form.reasoning == "begun":
            return f"{self._until(_text(THINK_END))} {gap} {body}"
        if form.reasoning == "possible":
            thought = self._until(_text(THINK_END), rf"/\s{{0,2}}/ {_text(THINK)} ANY")
            return f"({thought} {gap})? {body}"
        return body

    def _rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"{(name := f'rule{len(self.rules)}')}{attributes}: {body}")
        return name

    def _until(self, end: str, before: str = "ANY") -> str:
        return self._rule(f"{before} {end}", "[lazy]")

    def _calls(self, after_text: bool) -> list[str]:
        form, known = self._form, self._form.format
        assert known
        arguments = {name: self._arguments(schema, known) for name, schema in form.tools.items()}

        def opening(triggers: Iterable[str]) -> str:
            return self._until(_any_of(triggers), "FREE") if after_text else _any_of(triggers)

        if not known.openers:
            return [
                f"{opening(known.triggers([name]))} {rule} {_text(known.last)}"
                for name, rule in arguments.items()
            ]
        call = self._rule(
            " | ".join(f"{_text(name + known.middle)} {rule}" for name, rule in arguments.items())
        )
        more = f"({_text(known.between)} {call})*" if known.between and form.parallel else ""
        return [f"{opening(known.openers)} {_text(known.first)} {call} {more} {_text(known.last)}"]

    def _arguments(self, schema: Schema, known: CallFormat) -> str:
        if not known.tagged:
            return self.json.rule(schema, schema.body)
        required, parts = schema.body.get("required"), []
        for name, own in schema.properties.items():
            if not schema.takes_text(name):
                value = f"{self.json.rule(schema, own)} {_text(PARAMETER_END)}"
            elif isinstance(own.get("enum"), list):
                value = _any_of(f"{choice}{PARAMETER_END}" for choice in own["enum"])
            else:
                value = self._until(_text(PARAMETER_END))
            repeats = "" if isinstance(required, list) and name in required else "?"
            parts.append(f"({_text(PARAMETER_START.format(name))} {value}){repeats}")
        return self._rule(" ".join([*parts, _text(PARAMETERS_END)]))


def _text(text: str) -> str:
    literals = (json.dumps(part, ensure_ascii=False) if part else "" for part in text.split(CALL_ID))
    return f" /{CALL_ID_PATTERN}/ ".join(literals)


def _any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(_text, texts))})"
