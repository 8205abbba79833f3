"""Checks a conversation and brings it into the plain form that templates expect."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from quantkit.errors import ArgumentError
from quantkit.text.images import ImagePart

Message = Mapping[str, Any]

_EXAMPLE = 'Give a list such as [{"role": "user", "content": "Hi"}].'
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy made of JSON types and image parts only."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise ArgumentError(f"{reprlib.repr(messages)} is not a conversation. {_EXAMPLE}")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize(given: Message, name: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{name} is {reprlib.repr(given)}, not a mapping. {_EXAMPLE}")
    parts = given["content"] if isinstance(given.get("content"), list | tuple) else ()
    images = {index: part for index, part in enumerate(parts) if isinstance(part, ImagePart)}
    if images:
        given = {**given, "content": [part for part in parts if not isinstance(part, ImagePart)]}
    try:
        # As in Transformers, a None counts as absent: templates would print it.
        present = {key: value for key, value in given.items() if value is not None}
        message: dict[str, Any] = json.loads(json.dumps(present, ensure_ascii=False).encode())
    except UnicodeEncodeError as error:
        stray = error.object[error.start]
        raise ArgumentError(
            f"The text is not valid Unicode: it holds {stray!a}. Give it as UTF-8."
        ) from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not valid JSON data: {error}. {_EXAMPLE}") from error

    if not isinstance(message.get("role"), str) or not message["role"]:
        raise ArgumentError(f'{name} needs a "role" that is a string. {_EXAMPLE}')
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        for index, image in images.items():
            content.insert(index, image)
        # Most templates take only a string, and would print a list with its brackets.
        message["content"] = _with_texts_joined(content) if images else _joined(content)
    elif not isinstance(content, str):
        raise ArgumentError(
            f'{name} needs a "content" that is text, but has {reprlib.repr(content)}. {_EXAMPLE}'
        )
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _joined(parts: Iterable[dict[str, str]]) -> str:
    return "\n".join(part["text"] for part in parts)


def _with_texts_joined(parts: list[Any]) -> list[Any]:
    """Side by side, two texts could spell a control token that neither has."""
    joined: list[Any] = []
    for is_text, run in groupby(parts, _is_text_part):
        alike = list(run)
        joined += [{"type": "text", "text": _joined(alike)}] if is_text else alike
    return joined


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
