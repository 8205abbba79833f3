"""Turns a call's arguments into JSON as they arrive. The grammar has seen to it that they are well formed."""

import ast
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import regex

from quantkit.serve.calls.formats import Tags
from quantkit.serve.calls.reader import Reader, Step
from quantkit.serve.grammars.json_rules import AFTER_STRING, Notation, objects_of
from quantkit.serve.grammars.keywords import Node, fits, listed_values
from quantkit.serve.grammars.patterns import Markers, escaped
from quantkit.serve.grammars.schemas import Schema

_Sink = Callable[[str], object]

_CONSTANTS = {"None": "null", "True": "true", "False": "false"}
_SIGNS = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "}
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^uxU])"
_IN_STRING = {quote: regex.compile(rf"{_ESCAPE}|{quote}(?=\s*[{AFTER_STRING}])") for quote in "\"'"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ArgumentReader:
    def __init__(self, reader: Reader, markers: Markers, kind: Notation | Tags) -> None:
        self._reader, self._markers, self._tags = reader, markers, kind if isinstance(kind, Tags) else None
        self._notation = notation = kind.notation if isinstance(kind, Tags) else kind
        quote = markers.regex(notation.quote) or "[\"']"
        self._quote = regex.compile(quote)
        self._lexeme = regex.compile(
            rf"\s*(?:(?P<quote>{quote})|(?P<sign>[][{{}}(),:=])|(?P<word>[\w.+-]+)(?=[^\w.+-]))"
        )
        equals = "=" if notation.keywords else ":"
        self._bare_key = regex.compile(rf"\s*+(?!{quote})([^<)}}{equals}][^{equals}]*?)\s*(?={equals})")
        if tags := self._tags:
            text_key, value_key = (
                markers.regex(key, "(?P<name>.+?)") for key in (tags.text_key, tags.value_key)
            )
            self._key = regex.compile(rf"\s*(?:(?P<text>{text_key})|{value_key})")
            self._end, self._opening = (
                regex.compile(markers.regex(tags.end)),
                regex.compile(escaped(tags.wrapper[0])),
            )
            self._wrapped_end = regex.compile(escaped(tags.wrapper[1]) + markers.regex(tags.end))

    def read(self, schema: Schema | None, sink: _Sink) -> Step[None]:
        if self._tags and schema:
            return self._tagged(self._tags, schema, sink)
        return self._value(sink)

    def _value(self, sink: _Sink) -> Step[None]:
        """Numbers are passed on as they are written, for decoding would round them."""
        reader, brackets, sign = self._reader, list[str](), ""
        while True:
            is_bare = sign in ("{", "(", ",") and brackets[-1:] in (
                ["("],
                ["{"] if self._notation.quote else ["("],
            )
            if is_bare and (key := (yield from reader.take(self._bare_key))):
                sink(_quoted(self._markers.spelled(key[1])))
            if not (lexeme := (yield from reader.take(self._lexeme))):
                return
            if sign := lexeme["sign"]:
                sink(_SIGNS.get(sign, sign))
                brackets = (
                    [*brackets, sign] if sign in "{[(" else brackets[:-1] if sign in "}])" else brackets
                )
            elif lexeme["word"]:
                sink(_CONSTANTS.get(lexeme["word"], lexeme["word"]))
            else:
                yield from self._string(lexeme["quote"], sink)
            if not brackets:
                return

    def _string(self, quote: str, sink: _Sink) -> Step[None]:
        sink('"')
        pattern = self._quote if self._notation.quote else _IN_STRING[quote]
        while (found := (yield from self._reader.until(pattern, self._in_string(sink)))[0]).startswith("\\"):
            if found[1] in '"\\/bfnrtu':
                sink(found)
            else:
                self._in_string(sink)(chr(int(found[2:], 16)) if found[2:] else found.replace("\\'", "'"))
        sink('"')

    def _in_string(self, sink: _Sink) -> _Sink:
        return lambda text: sink(_quoted(self._markers.spelled(text))[1:-1])

    def _tagged(self, tags: Tags, schema: Schema, sink: _Sink) -> Step[None]:
        reader, before, objects = self._reader, "", objects_of(schema)
        sink("{")
        while key := (yield from reader.take(self._key)):
            name = self._markers.spelled(key["name"])
            sink(f"{before}{_quoted(name)}: ")
            before = ", "
            listed = [one["properties"][name] for one in objects if name in one.get("properties", ())]
            nodes = listed or [one["additionalProperties"] for one in objects]
            branches = [branch for node in nodes for branch in schema.branches(node)]
            are_text = {branch["type"] == "string" for branch in branches}
            if tags.text_key != tags.value_key:
                are_text = {bool(key["text"])}
            if are_text == {True}:
                sink('"')
                yield from self._text(tags, self._in_string(sink))
                sink('"')
            elif are_text == {False}:
                yield from self._value(sink)
                yield from reader.until(self._end, len)
            else:
                pieces: list[str] = []
                yield from self._text(tags, pieces.append)
                sink(_typed(self._markers.spelled("".join(pieces)), branches, tags.notation))
        sink("}")

    def _text(self, tags: Tags, sink: _Sink) -> Step[None]:
        reader, opening = self._reader, tags.wrapper[0]
        if not (opening and (yield from reader.take(self._opening))):
            yield from reader.until(self._end, sink)
        elif not (opening.isspace() and (yield from reader.take(self._end))):
            yield from reader.until(self._wrapped_end, sink)


def _typed(text: str, branches: list[Node], notation: Notation) -> str:
    """The JSON of an argument that may be a string or something else. It is a string only if it must be."""
    if any(text in (listed_values(branch) or ()) for branch in branches):
        return _quoted(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        try:
            value, written = json.loads(text), text.strip()
            json.dumps(value, allow_nan=False)
        except ValueError:
            if not (notation.python and (text in _CONSTANTS or text.startswith(("[", "{")))):
                raise
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        if not isinstance(value, str) and any(_is_of(value, branch) for branch in branches):
            return written
    return _quoted(text)


def _is_of(value: Any, branch: Node) -> bool:
    """By all but what is nested in it."""
    listed, required = listed_values(branch), branch.get("required", ()) if isinstance(value, dict) else ()
    return (
        fits(value, branch)
        and (listed is None or value in listed)
        and all(name in value for name in required)
    )
