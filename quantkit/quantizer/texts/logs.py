"""JSON Lines files of conversations and documents: each line has `messages`, with any `tools`, or `text`."""

import json
import random
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from quantkit.errors import ArgumentError, FormatError, TemplateError
from quantkit.format import GGUFFile
from quantkit.quantizer.texts.conversations import Conversation, Conversations, Json
from quantkit.text.chunks import Chunks, cut, too_short
from quantkit.text.messages import normalize_messages
from quantkit.text.tokenizer import Tokenizer

_SUFFIXES = (".jsonl", ".ndjson")
_FORM = 'Give each line as {"messages": [{"role": "user", "content": "Hi"}, ...]} or {"text": "..."}.'


def is_log(path: Path, text: str) -> bool:
    with suppress(ValueError, RecursionError):
        first = json.loads(text.lstrip().partition("\n")[0])
        if isinstance(first, dict) and first.keys() & {"messages", "text"}:
            return True
    return path.suffix.lower() in _SUFFIXES


class Log:
    """Construction checks every line."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._records: list[tuple[int, Conversation | str]] = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if line := line.lstrip("\ufeff").strip():  # files that were joined have marks within
                    self._records.append((number, _record(json.loads(line))))
            except ArgumentError as error:
                raise FormatError(f"{path}, line {number:,}: {error}") from error
            except (ValueError, RecursionError) as error:
                fault = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                raise FormatError(f"{path}, line {number:,}: {fault}. {_FORM}") from error
        random.Random(0).shuffle(self._records)  # logs are often sorted by topic

    def chunks(
        self, file: GGUFFile, tokenizer: Tokenizer, size: int, limit: int | None, parse_special: bool
    ) -> Chunks:
        """The records end to end. Only a chunk's start has BOS, as only a sequence's has in use."""
        tokens: list[int] = []
        conversations = cache(lambda: Conversations(file, tokenizer))
        for number, record in self._records:
            if limit is not None and len(tokens) >= limit * size:
                break
            if isinstance(record, str):
                tokens += tokenizer.encode(f"{record}\n\n", add_bos=False, parse_special=parse_special)
                continue
            try:
                own = conversations().encode(record)
            except TemplateError as error:
                raise TemplateError(f"{self.path}, line {number:,}: {error}") from error
            tokens += own[1:] if tokens and own[:1] == [tokenizer.bos_id] and tokenizer.adds_bos else own
        if len(tokens) < size:
            raise too_short(self.path, len(tokens), size)
        return cut(tokens, tokenizer, size)[:limit]


def _record(line: Any) -> Conversation | str:
    json.dumps(line, ensure_ascii=False).encode()  # JSON can spell half of a character
    if isinstance(line, dict) and line.get("messages") is not None:
        messages = normalize_messages(_parsed(line["messages"]))
        for message in messages:
            message.setdefault("content", "")  # beside calls
            if calls := message.pop("tool_calls", None):
                message["tool_calls"] = [_call(call) for call in _functions(calls, "tool_calls")]
        return Conversation(messages, _functions(line.get("tools") or [], "tools"))
    if isinstance(line, dict) and isinstance(text := line.get("text"), str):
        return text
    raise ValueError("it has neither `messages` nor a `text`")


def _parsed(value: Any) -> Any:
    """Data sets often hold JSON within strings."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _functions(given: Any, key: str) -> list[Json]:
    """In OpenAI's form, with or without the wrapping."""
    items = _parsed(given)
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        items = [
            {"type": "function"} | (item if "function" in item else {"function": item}) for item in items
        ]
        if all(isinstance(item["function"], dict) and "name" in item["function"] for item in items):
            return items
    raise ValueError(f"`{key}` is not a list of functions with names")


def _call(call: Json) -> Json:
    return call | {
        "function": call["function"] | {"arguments": _parsed(call["function"].get("arguments", {}))}
    }
