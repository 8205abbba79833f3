"""Finds the special tokens in a text. They are cut out before anything is merged."""

import re
import string
from collections.abc import Container, Iterator, Sequence

import regex

from quantkit.text.vocabulary import HIDDEN_TYPES, SPECIAL_TYPES, Vocabulary

Span = tuple[int, int]

# Some files mark role markers as user-defined, and the channel markers always are.
_MARKER = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")
_WORD, _SPACE = regex.compile(r"\w"), regex.compile(r"\p{White_Space}")
_KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class SpecialTokens:
    """With `eat_spaces`, as in Phi-3, most special tokens swallow the white space after them.

    As in tokenizer.json, `lstrip` tokens swallow that before them, `rstrip` ones that after them, and
    `single_word` ones are not recognised next to a word character.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        eat_spaces: bool,
        lstrip: Container[int] = (),
        rstrip: Container[int] = (),
        single_word: Container[int] = (),
    ) -> None:
        self._lstrip, self._rstrip, self._single_word = lstrip, rstrip, single_word
        tokens, types = vocabulary.tokens, vocabulary.types
        special = [token for token, kind in enumerate(types) if kind in SPECIAL_TYPES and tokens[token]]
        # Where two overlap the longer wins, even if the shorter starts first.
        special.sort(key=lambda token: -len(tokens[token].encode("utf-8", "surrogateescape")))
        self._all = [(tokens[token], token) for token in special]
        self._user_defined = [(text, token) for text, token in self._all if types[token] not in HIDDEN_TYPES]
        self._eat_spaces = eat_spaces
        self.markers = tuple(
            text for text, token in self._all if vocabulary.is_hidden(token) or _MARKER.fullmatch(text)
        )
        """The spellings that give a prompt its structure, longest first."""

    def matching_options(self, token: int, spelling: str) -> dict[str, bool]:
        """As tokenizer.json states them."""
        eats = self._eat_spaces and spelling not in _KEEP_SPACE_AFTER
        return {
            "single_word": token in self._single_word,
            "lstrip": token in self._lstrip,
            "rstrip": token in self._rstrip or eats,
        }

    def partition(self, text: str, parse_special: bool, literal: Sequence[Span]) -> Iterator[str | int]:
        """Yield ids and the text between them. No token that overlaps a `literal` span is recognised."""
        taken = bytearray(len(text))
        for start, end in literal:
            taken[start:end] = b"\1" * (end - start)
        found = []
        for spelling, token in self._all if parse_special else self._user_defined:
            start = text.find(spelling)
            while start >= 0:
                end = start + len(spelling)
                if taken.find(1, start, end) >= 0 or (
                    token in self._single_word
                    and _WORD.search(text[max(start - 1, 0) : start] + text[end : end + 1])
                ):
                    start = text.find(spelling, start + 1)
                    continue
                if self._eat_spaces and spelling not in _KEEP_SPACE_AFTER:
                    while end < len(text) and text[end] in string.whitespace and not taken[end]:
                        end += 1
                while (
                    token in self._lstrip and start and _SPACE.match(text, start - 1) and not taken[start - 1]
                ):
                    start -= 1
                while token in self._rstrip and _SPACE.match(text, end) and not taken[end]:
                    end += 1
                taken[start:end] = b"\1" * (end - start)
                found.append((start, end, token))
                start = text.find(spelling, end)

        done = 0
        for start, end, token in sorted(found):
            if done < start:
                yield text[done:start]
            yield token
            done = end
        if done < len(text):
            yield text[done:]
