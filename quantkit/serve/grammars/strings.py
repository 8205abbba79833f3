"""A string that is written without JSON's quotes and escapes, as a terminal."""

import re

from llguidance import LLMatcher

from quantkit.serve.grammars.keywords import Node, listed_values, unenforceable
from quantkit.serve.grammars.rules import ANY, choice, exactly
from quantkit.serve.grammars.schemas import MOST_REPEATS

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_LABEL, _HEX = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?", "[0-9A-Fa-f]"
_OCTET, _GROUP = "(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])", f"{_HEX}{{1,4}}"
_WORD, _HOST = "[0-9A-Za-z!#$%&'*+=?^_`{|}~\\x2f-]+", rf"{_LABEL}(\.{_LABEL})*"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,6}})?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": r"P(([0-9]+[YMWD])+|([0-9]+[YMWD])*T([0-9]+(\.[0-9]+)?[HMS])+)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": "[A-Za-z][0-9A-Za-z+.-]*:[!#-;=?-\\[\\]_a-z~]*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# In a JSON schema, these classes have only ASCII.
_RESPELLED = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\x2f", r"\/": r"\x2f", "\n": r"\n"}


def text_terminal(node: Node, strict: bool) -> str:
    if (values := listed_values(node)) is not None:
        return choice([exactly(value) for value in values])
    terms = []
    if node.get("minLength") or "maxLength" in node:
        most = node.get("maxLength", MOST_REPEATS)
        terms.append(f"/(?s:.{{{node.get('minLength', 0)},{most if most < MOST_REPEATS else ''}}})/")
    for key, regex in (("pattern", _searching), ("format", _FORMATS.get)):
        if key in node and (own := regex(node[key])):
            terms.append(f"/{own}/")
        elif key in node and strict:
            raise unenforceable(f"its {key} {node[key][:80]!r} is not supported")
    return f"({' & '.join(terms)})" if terms else ANY


def _searching(pattern: str) -> str | None:
    """A regex for the whole of a text in which the pattern is found."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(re.sub(r"(?s)\\.|.", lambda one: _RESPELLED.get(one[0], one[0]), piece))
    for pieces in branches:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
    regex = f"({'|'.join(map(''.join, branches))})"
    return None if LLMatcher.validate_grammar(f"start: /{regex}/") else regex
