"""The rules for arguments that stand in tags, where a string has no quotes."""

from collections.abc import Iterator

from quantkit.serve.calls.formats import Tags
from quantkit.serve.grammars.json_rules import JsonRules, members_of, objects_of, spellable
from quantkit.serve.grammars.keywords import Node, bounds, listed_values, unenforceable
from quantkit.serve.grammars.number_ranges import range_terminal
from quantkit.serve.grammars.rules import ANY, SPACE, Rules, choice, exactly
from quantkit.serve.grammars.schemas import Schema
from quantkit.serve.grammars.strings import text_terminal

_CONSTANTS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
_BRACKETS = {"array": "[", "object": "{"}


class TagRules:
    def __init__(self, rules: Rules, schema: Schema, tags: Tags) -> None:
        self._rules, self._schema, self._tags = rules, schema, tags
        self._json = JsonRules(rules, schema, tags.notation)

    def whole(self) -> str:
        return choice([self._object(node) for node in objects_of(self._schema)])

    def _object(self, node: Node) -> str:
        *listed, others = members_of(self._schema, node)
        required, optional = ([self._argument(own, name) for name, own in one.items()] for one in listed)
        other = (
            ""
            if others is False
            else self._argument(others, other_than=[*listed[0], *node.get("properties", ())])
        )
        return self._rules.members(required, optional, other, SPACE)

    def _argument(self, node: Node, name: str = "", other_than: list[str] | None = None) -> str:
        rules, tags, schema = self._rules, self._tags, self._schema
        branches = schema.branches(node)
        texts = [
            text_terminal(spellable(schema, one), schema.strict)
            for one in branches
            if one["type"] == "string"
        ]
        values = [one for one in branches if one["type"] != "string"]
        if is_untold := bool(texts) and tags.text_key == tags.value_key:
            # The lexer cannot go back from a string that fails, so no value may begin like one.
            if ANY in texts:
                values = []
            elif brackets := [exactly(_BRACKETS[one["type"]]) for one in values if one["type"] in _BRACKETS]:
                texts = [f"{choice(texts)} & ~({choice(brackets)} ANY)"]
            texts += [terminal for one in values for terminal in self._scalars(one)]
        choices = []
        if texts:
            text = self._text(ANY if ANY in texts else choice(texts))
            choices.append(f"{rules.sequence(tags.text_key, name, other_than)} {text}")
        if values:
            value, (opening, closing) = (
                choice([self._json.rule(one) for one in values]),
                map(exactly, tags.wrapper),
            )
            # What may be a string is read as one, up to a string's end.
            value = (
                choice([f"{opening} {value} {closing}", value]) if is_untold else f"{SPACE} {value} {SPACE}"
            )
            choices.append(
                f"{rules.sequence(tags.value_key, name, other_than)} {value} {rules.sequence(tags.end)}"
            )
        if not choices:
            raise unenforceable("a part of it allows no value")
        return rules.define(" | ".join(choices))

    def _scalars(self, node: Node) -> Iterator[str]:
        kind = node["type"]
        if kind in _BRACKETS or "multipleOf" in node:
            return
        if values := listed_values(node) or _CONSTANTS.get(kind):
            yield from map(self._json.literal, values)
        else:
            yield f"({range_terminal(bounds(node), whole=kind == 'integer')})"

    def _text(self, terminal: str) -> str:
        rules, end = self._rules, self._tags.end
        terminal, (opening, closing) = rules.without(terminal, end), self._tags.wrapper
        if not opening:
            return rules.until(end, terminal)
        # One newline will do for both ends of an empty string.
        wrapped = f"(({terminal}) {exactly(closing)}){'?' * (terminal == ANY and opening.isspace())}"
        return rules.until(end, f"{exactly(opening)} {wrapped} | ({terminal}) & ~({exactly(opening)} ANY)")
