"""Gives llama.cpp's tools the texts and chats of a JSON Lines file, in a model's own chat template."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf

from quantkit.format import open_gguf
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer


def has_chats(text: Path) -> bool:
    return text.suffix == ".jsonl"


def rendered(text: Path, model: Path) -> str:
    """Each line has `text` or `messages`."""
    lines = [json.loads(line) for line in text.read_bytes().splitlines()]
    with open_gguf(model) as file:
        template = ChatTemplate(file, Tokenizer(file))
        return "\n".join(line.get("text") or template.render(line["messages"], False) for line in lines)


@contextmanager
def parsing_special_tokens(model: Path, copy: Path) -> Iterator[Path]:
    """llama-perplexity has no --parse-special. It does parse them in a copy that calls them user-defined."""
    shutil.copyfile(model, copy)
    try:
        field = gguf.GGUFReader(copy, "r+").fields[gguf.Keys.Tokenizer.TOKEN_TYPE]
        for index in field.data:
            if field.parts[index][0] == gguf.TokenType.CONTROL:
                field.parts[index][0] = gguf.TokenType.USER_DEFINED
        del field
        yield copy
    finally:
        copy.unlink()
