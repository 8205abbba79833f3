"""Translates llama.cpp's GBNF to llguidance's Lark.

Each character becomes a lexeme of its own. llguidance's converter makes longer ones, which its lexer matches
greedily, so that `[a-z]+ "ing"` there refuses `sinking`.
"""

import re
from collections.abc import Mapping

from quantkit.serve.refusals import RequestError

_MOST_CHARACTERS = 1 << 18
_ITEM = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+) | (?P<sign>[()|*+?.])
    | "(?P<text>(?:\\.|[^"\\])*)" | \[(?P<set>(?:\\.|[^\]\\])*)\] | (?P<token>!?<[^>]*>)
    | (?P<count>\{\s*[0-9]{1,6}\s*(?:,\s*[0-9]{0,6}\s*)?\})""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", **{"\\" + sign: sign for sign in '\\"[]-'}}


def lark_of_gbnf(source: str, token_ids: Mapping[str, int]) -> str:
    if len(source) > _MOST_CHARACTERS:
        raise _fault(f"it has over {_MOST_CHARACTERS:,} characters")
    source, position = source.removeprefix("\ufeff"), 0
    names = {"root": "rule0"}
    rules: dict[str, list[str]] = {}
    words: list[str] | None = None
    while position < len(source):
        item = _ITEM.match(source, position)
        if not item or (words is None and item.lastgroup not in ("space", "head")):
            raise _fault(f"line {source.count(chr(10), 0, position) + 1} has {source[position:][:20]!r}")
        position, kind = item.end(), str(item.lastgroup)
        if kind == "head":
            words = rules[item[kind]] = [names.setdefault(item[kind], f"rule{len(names)}") + ":"]
        elif words is not None and kind == "name":
            words.append(names.setdefault(item[kind], f"rule{len(names)}"))
        elif words is not None and kind != "space":
            words.append(_translated(kind, item[kind], token_ids))
    if missing := [name for name in names if name not in rules]:
        raise _fault(f"it lacks the rule {missing[0][:60]}")
    return "\n".join(["start: rule0", *map(" ".join, rules.values())])


def _translated(kind: str, text: str, token_ids: Mapping[str, int]) -> str:
    if kind == "text":
        letters = [f"/{_spelled(one)}/" for one in _CHARACTER.findall(text)]
        return f"({' '.join(letters)})" if letters else '""'
    if kind == "set":
        return _set(text)
    if kind == "token":
        negation, spelling = "^" * text.startswith("!"), text.removeprefix("!")
        number = re.fullmatch(r"<\[([0-9]{1,9})\]>", spelling)
        if not number and spelling not in token_ids:
            raise _fault(f"the model has no token {spelling[:60]}")
        return f"<[{negation}{number[1] if number else token_ids[spelling]}]>"
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _set(text: str) -> str:
    rest, members = _CHARACTER.findall(text.removeprefix("^"))[::-1], ""
    while rest:
        members += _spelled(rest.pop())
        if len(rest) > 1 and rest[-1] == "-":
            members += rest.pop() + _spelled(rest.pop())
    return f"/[{'^' * text.startswith('^')}{members}]/" if text != "^" else "/(?s:.)/"


def _spelled(character: str) -> str:
    if len(character) == 2 and character not in _ESCAPES:
        raise _fault(f"{character!r} is not an escape")
    code = int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character, character))
    return f"\\x{{{code:x}}}"


def _fault(cause: str) -> RequestError:
    return RequestError(f"The grammar cannot be read: {cause}. Give it in llama.cpp's GBNF.", "grammar")
