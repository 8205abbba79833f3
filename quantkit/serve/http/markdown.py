"""Parses a reply's Markdown for the chat page, which gets a tree of plain data and never any HTML."""

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pydantic import Field

from quantkit.serve.reading import Json, Lenient

_PARSER = MarkdownIt("js-default", {"html": False})  # CommonMark, tables and strikethrough
_MOST_DEPTH = 64
_OPEN_BLOCKS = 2  # "2" after a list is a paragraph, until its dot comes and it joins that list


class Source(Lenient):
    text: str = Field(max_length=200_000)


def parsed(text: str) -> Json:
    """More text leaves the first `settled` blocks as they are, so only `rest` need be sent again with it."""
    tokens = _PARSER.parse(text)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    settled = max(len(starts) - _OPEN_BLOCKS, 0)
    rest = re.split(r"\r\n?|\n", text, maxsplit=starts[settled])[-1] if settled else text
    return {"blocks": _nodes(tokens), "settled": settled, "rest": rest}


def _nodes(tokens: Iterable[Token]) -> list[Json | str]:
    stack: list[list[Json | str]] = [[]]
    for token in (one for block in tokens for one in _unwrapped(block) if not one.hidden):
        if token.nesting < 0:
            stack.pop()
        elif token.nesting == 0:
            stack[-1].append(_leaf(token))
        elif len(stack) > _MOST_DEPTH:
            stack.append(stack[-1])
        else:
            children: list[Json | str] = []
            stack[-1].append({**token.attrs, "tag": token.tag, "children": children})
            stack.append(children)
    return stack[0]


def _unwrapped(token: Token) -> list[Token]:
    return token.children or [] if token.type == "inline" else [token]


def _leaf(token: Token) -> Json | str:
    if token.type in ("fence", "code_block"):
        return {"tag": "pre", "language": "".join(token.info.split()[:1]), "children": [token.content]}
    if token.type == "image":  # showing it would load it
        return {"tag": "a", "href": token.attrs["src"], "children": [token.content or "image"]}
    return {"tag": token.tag, "children": [token.content]} if token.tag else token.content
