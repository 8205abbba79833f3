"""Patterns: the text that a template writes around names and values, for both grammars and parsers.

A pattern is that text itself, with the placeholders below and with `either`. Its white space is free to vary.
"""

import re
from collections.abc import Collection, Iterable, Mapping

NAME, ID, INDEX = "\1\2\3"
"""A tool's or a parameter's name; an id that the model makes up; a call's number."""
OPEN, OR, CLOSE, GAP = "\4\5\6\7"
MOST_SPACE = 24  # bounded, or a model that is lost fills the context with it

_MARK = "[\ud800-\udfff]"
_GAPS = re.compile(
    rf"""(?!(?<=\w)\ \w)\s+ | (?<={_MARK}) | (?<=>)(?=<)
    | (?<=[{{\[,])(?=["{{]) | (?<=["}}])(?=[}}\],:]) | (?<=":)""",
    re.VERBOSE,
)
_ATOM = re.compile(f"({_MARK}|[{OPEN}-{GAP}])")
_REGEXES = {
    **{OPEN: "(?:", OR: "|", CLOSE: ")", GAP: rf"[ \t\r\n]{{0,{MOST_SPACE}}}"},
    **{ID: "[0-9A-Za-z_-]{1,64}", INDEX: "[0-9]{1,6}"},
}


def either(*patterns: str) -> str:
    return OPEN + OR.join(patterns) + CLOSE


def optional(pattern: str) -> str:
    return either(pattern, "")


def spaced(*patterns: str) -> str:
    """One after the other, with any white space between."""
    return "\n".join(filter(None, patterns))


def escaped(text: str) -> str:
    """As a regex that both Python and llguidance read."""
    return re.sub(r"[\0-/:-@\[-^`{-\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(escaped, sorted(texts, key=len, reverse=True)))})"


def regex_of(atoms: Iterable[str], name: str = "") -> str:
    """`name` is the regex that stands for NAME."""
    return "".join(name if one == NAME else _REGEXES.get(one) or escaped(one) for one in "".join(atoms))


class Markers:
    """The control tokens in some patterns. Each has a mark that no other tokens spell: a lone surrogate.

    Replies leave out those that are `hidden`.
    """

    def __init__(self, ids: Mapping[str, int] | None = None, hidden: Collection[str] = ()) -> None:
        spellings = sorted(ids or (), key=len, reverse=True)
        self._marks = {spelling: chr(0xD800 + index) for index, spelling in enumerate(spellings)}
        self.ids = {self._marks[spelling]: token for spelling, token in (ids or {}).items()}
        """By mark."""
        self._spellings = {ord(mark): spelling for spelling, mark in self._marks.items()}
        self._shown = {mark: "" if text in hidden else text for mark, text in self._spellings.items()}

    def atoms(self, pattern: str) -> list[str]:
        """Marks, gaps, the signs of `either`, and the stretches of text between them."""
        for spelling, mark in self._marks.items():
            pattern = pattern.replace(spelling, mark)
        return [
            atom for atom in _ATOM.split(re.sub(f"{GAP}+", GAP, _GAPS.sub(GAP, pattern)).strip(GAP)) if atom
        ]

    def regex(self, pattern: str, name: str = "") -> str:
        return regex_of(self.atoms(pattern), name)

    def has_token(self, pattern: str) -> bool:
        return any(spelling in pattern for spelling in self._marks)

    def spelled(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def shown(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._shown)
