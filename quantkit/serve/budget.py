"""Closes a reply's reasoning once it has had its tokens, so that the answer follows."""

from collections import deque
from collections.abc import Sequence

from quantkit.serve.calls.parsing import ReplyParser
from quantkit.text.tokenizer import Tokenizer

_GRACE = 16  # tokens, in which to finish a character or a marker


class Budget:
    def __init__(
        self, tokens: int, closing: Sequence[int], parser: ReplyParser, tokenizer: Tokenizer
    ) -> None:
        self._left, self._closing, self._parser, self._tokenizer = tokens, closing, parser, tokenizer
        self._owed: deque[int] = deque()

    def forced(self, tokens: Sequence[int]) -> int | None:
        """The token that must follow these, if any. It is to be asked once for each."""
        if not self._owed and self._parser.is_reasoning:
            self._left -= 1
            if self._left < -_GRACE or (self._left < 0 and self._is_between_things(tokens)):
                self._owed.extend(self._closing)
        return self._owed.popleft() if self._owed else None

    def _is_between_things(self, tokens: Sequence[int]) -> bool:
        ending = b"".join(self._tokenizer.token_bytes(token, True) for token in tokens[-4:] if token >= 0)
        return not (self._parser.may_be_in_marker or ending.decode(errors="replace").endswith("\ufffd"))
