"""A text file as equal runs of tokens, cut as llama-perplexity and llama-imatrix cut it."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, FormatError
from quantkit.files import read_text
from quantkit.text.tokenizer import Tokenizer

Chunks = NDArray[np.int32]
"""[chunks, size]"""

_LOG = logging.getLogger("quantkit")
_SPARE_TOKENS = 1024
"""Cutting a text changes its last few tokens, so this many more are made than are used."""


class Corpus:
    """Construction reads the text, and refuses what no model could use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = read_text(path).removesuffix("\n")
        if "\0" in self.text:
            raise FormatError(f"{path} holds zero bytes, so it is not UTF-8 text. Give a plain text file.")
        if not self.text or self.text.isspace():
            raise FormatError(f"{path} is empty. Give a file with some pages of text.")

    def chunks(
        self, tokenizer: Tokenizer, size: int, limit: int | None = None, *, parse_special: bool = False
    ) -> Chunks:
        """At most `limit`."""
        length = len(self.text) if limit is None else 5 * (limit * size + _SPARE_TOKENS)
        while True:
            tokens = tokenizer.encode(self.text[:length], parse_special=parse_special)
            if limit is None or length >= len(self.text) or len(tokens) >= limit * size + _SPARE_TOKENS:
                break
            length *= 2
        if not (count := len(tokens) // size):
            raise too_short(self.path, len(tokens), size)
        if limit is not None and count < limit:
            _LOG.warning("%s fills only %d of the %d chunks asked for.", self.path, count, limit)
        return cut(tokens, tokenizer, size)[:limit]


def cut(tokens: list[int], tokenizer: Tokenizer, size: int) -> Chunks:
    """BOS and EOS, if the model wants them, replace a chunk's ends. A last partial chunk is dropped."""
    chunks = np.array(tokens[: len(tokens) // size * size], np.int32).reshape(-1, size)
    if tokenizer.adds_bos and tokenizer.bos_id is not None:
        chunks[:, 0] = tokenizer.bos_id
    if tokenizer.adds_eos and tokenizer.eos_id is not None:  # an encoder attends to it most of all
        chunks[:, -1] = tokenizer.eos_id
    return chunks


def too_short(path: Path, tokens: int, size: int) -> ArgumentError:
    return ArgumentError(
        f"{path} is too short: it has {tokens:,} tokens, and a chunk takes {size:,}. "
        "Give a longer text, or a smaller context (-c)."
    )
