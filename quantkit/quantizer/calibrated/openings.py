"""The tokens that a sequence may start with.

Models turn their first token into a sink for attention, in a few early matrices. If rounding spoils that for
a token, all text that starts with it is garbled. Chunks hold too few first tokens to guard against it.
"""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import TemplateError
from quantkit.format import GGUFFile
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer

_LEAST_CHUNKS = 8
"""Beside fewer, a chunk's worth of first tokens would have too much say."""
_CHAT_SHARE = 32


def openings_of(file: GGUFFile, chunks: NDArray[np.int32]) -> NDArray[np.int32]:
    """[0 or 1, chunk size]: a chat's first token several times, then the text's commonest tokens."""
    tokenizer, size = Tokenizer(file), chunks.shape[1]
    if tokenizer.adds_bos or len(chunks) < _LEAST_CHUNKS:  # with BOS, the chunks start as all text does
        return chunks[:0]
    tokens, counts = np.unique(chunks, return_counts=True)
    openings = np.resize(tokens[np.argsort(-counts, kind="stable")], size)
    with suppress(TemplateError):  # a base model
        first = ChatTemplate(file, tokenizer).encode([{"role": "user", "content": "Hello"}])[:1]
        openings = np.array(first * (size // _CHAT_SHARE) + openings.tolist(), np.int32)[:size]
    return openings[None]
