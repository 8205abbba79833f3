"""Collects the rules of one grammar."""

from collections.abc import Collection, Sequence

from quantkit.serve.grammars.patterns import (
    CLOSE,
    GAP,
    MOST_SPACE,
    NAME,
    OPEN,
    OR,
    Markers,
    any_of,
    escaped,
    regex_of,
)

ANY, SPACE, NOTHING = "ANY", "SPACE?", '""'
MOST_UNORDERED = 64  # the bits of a rule's parameter

_SIGNS = {OPEN: f"({NOTHING}", OR: f"| {NOTHING}", CLOSE: ")", GAP: SPACE}


def choice(alternatives: Collection[str]) -> str:
    return f"({' | '.join(alternatives)})"


def exactly(text: str) -> str:
    return f"/{escaped(text)}/" if text else NOTHING


class Rules:
    """llguidance's lexer is greedy and never goes back, so no lexeme here reaches over white space."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.lines = ["ANY: /(?s:.*)/", rf"SPACE: /[ \t\r\n]{{1,{MOST_SPACE}}}/"]
        self._names: dict[tuple[str, str, str], str] = {}

    def define(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        """A prefix in capitals makes a terminal."""
        if (key := (body, prefix, attributes)) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]

    def sequence(self, pattern: str, name: str = "", other_than: Collection[str] | None = None) -> str:
        """With `name` for NAME, or any name `other_than` some."""
        return self._sequence(self.markers.atoms(pattern), name, other_than)

    def _sequence(self, atoms: Sequence[str], name: str, other_than: Collection[str] | None = None) -> str:
        def item(atom: str) -> str:
            if atom in self.markers.ids:
                return f"<[{self.markers.ids[atom]}]>"
            if other_than is None or NAME not in atom:
                return _SIGNS.get(atom) or f"/{regex_of(atom, escaped(name))}/"
            taken = f" & ~/{regex_of(atom, any_of(other_than))}/" if other_than else ""
            return self.define("/" + regex_of(atom, r'[^<>"\n]+') + "/" + taken, "NAME")

        return " ".join(map(item, atoms)) or NOTHING

    def until(self, pattern: str, before: str = ANY, name: str = "") -> str:
        """Text that the terminal `before` allows, and then the pattern where it first occurs."""
        atoms = self.markers.atoms(pattern)
        first = next((index for index, atom in enumerate(atoms) if atom in self.markers.ids), len(atoms))
        text = f"({before}) /{regex_of(atoms[:first], escaped(name))}/" if first else before
        if first == len(atoms):
            return self.define(text, attributes="[lazy]")
        return f"{self.define(text, 'TEXT')} {self._sequence(atoms[first:], name)}"

    def without(self, terminal: str, pattern: str) -> str:
        """For `until`, which would else pass over the pattern while the terminal is not yet met."""
        if terminal == ANY or self.markers.has_token(pattern):
            return terminal
        return f"({terminal}) & ~(ANY /{self.markers.regex(pattern)}/ ANY)"

    def members(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        other: str,
        separator: str,
        ordered: bool = False,
        other_waits: bool = False,
    ) -> str:
        """Each at most once, in any order, and `other` any number of times.

        `ordered` binds the required to their order, and `other_waits` for all of them.
        Past MOST_UNORDERED, the required keep their order and the optional can be repeated.
        """
        listed = [*required, *optional]
        if not 0 < len(listed) <= MOST_UNORDERED:
            if not (loose := [*optional, *filter(None, [other])]):
                return f" {separator} ".join(required) or NOTHING
            one = self.define(" | ".join(loose))
            more = self.define(f"({separator} {one})*")
            if not required:
                return f"({one} {more})?"
            early = optional if other_waits else loose
            before = self.define(f"({choice(early)} {separator})*") if early else ""
            return f" {separator} ".join(f"{before} {own}" for own in required) + f" {more}"
        # The parameter has a bit for each member that has been written.
        step, rest = f"step{len(self.lines)}", f"rest{len(self.lines)}"
        has_required = f" %if is_ones([0:{len(required)}])" if required else ""
        steps = [f"{other} {rest}::_{has_required * other_waits}"] if other else []
        for bit, member in enumerate(listed):
            is_due = f"bit_clear({bit})"
            if ordered and 0 < bit < len(required):
                is_due = f"and({is_due}, bit_set({bit - 1}))"
            steps.append(f"{member} {rest}::set_bit({bit}) %if {is_due}")
        may_go_on = "" if other else f" %if not(is_ones([0:{len(listed)}]))"
        self.lines.append(f"{step}::_: " + "\n | ".join(steps))
        self.lines.append(f"{rest}::_: {NOTHING}{has_required}\n | {separator} {step}::_{may_go_on}")
        return self.define(f"{step}::0x0") + ("" if required else "?")
