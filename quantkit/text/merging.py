"""The two schemes that turn ordinary text into tokens: BPE and SentencePiece.

Both cut the text into words, start each word as single characters and keep joining the best-ranked pair of
neighbours. BPE ranks a pair by its place in a list, SentencePiece by the score of the token that it makes.
"""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from heapq import heappop, heappush

import regex

from quantkit.text.pretokenizers import PreTokenizer
from quantkit.text.vocabulary import Vocabulary
from quantkit.text.watching import WATCHER

logger = logging.getLogger("quantkit")

SPACE = "▁"
_LONG_WORD = 4096

# Byte-level tokens spell a visible Latin-1 byte as itself, and the others as U+0100 and up.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}
_LETTER_TO_BYTE = {chr(_BYTE_TO_LETTER.get(byte, byte)): bytes([byte]) for byte in range(256)}


def merge(word: str, ranks: Mapping[str, float], separator: str) -> list[str]:
    """Join neighbours, lowest `ranks[left + separator + right]` first and leftmost among equals."""
    size = len(word)
    watcher = WATCHER.get() if size > _LONG_WORD else None
    end_of = list(range(1, size + 1))  # of the piece that starts here; 0 once it has joined its left
    start_before = list(range(-1, size))
    pairs: list[tuple[float, int, int, int]] = []

    def offer(start: int, middle: int, end: int) -> None:
        if watcher:
            watcher(0, "")
        rank = ranks.get(word[start:middle] + separator + word[middle:end])
        if rank is not None:
            heappush(pairs, (rank, start, middle, end))

    for start in range(size - 1):
        offer(start, start + 1, start + 2)
    while pairs:
        _, start, middle, end = heappop(pairs)
        if end_of[start] != middle or end_of[middle] != end:
            continue  # one side has changed since the pair was offered
        end_of[start], end_of[middle], start_before[end] = end, 0, start
        if start > 0:
            offer(start_before[start], start, end)
        if end < size:
            offer(start, end, end_of[end])
    return [word[start:end] for start, end in enumerate(end_of) if end]


class Scheme(ABC):
    """What the schemes share. Unless a subclass says otherwise, tokens spell a space as "▁"."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._warned = False

    @abstractmethod
    def words(self, text: str) -> list[str]:
        """Cut the text into parts that are merged apart from each other."""

    @abstractmethod
    def _pieces(self, word: str) -> list[str]: ...

    def encode_word(self, word: str, avoid: Container[str]) -> list[int]:
        """A piece in `avoid` is spelled out character by character."""
        known, ids = self._vocabulary.ids, []
        pieces = [part for piece in self._pieces(word) for part in (piece if piece in avoid else [piece])]
        for piece in pieces:
            if piece in known and piece not in avoid:
                ids.append(known[piece])
                continue
            found = [token for byte in piece.encode() if (token := self._byte_token(byte)) is not None]
            if not found and not self._warned:
                self._warned = True
                logger.warning(f"The vocabulary cannot spell all of {word[:40]!a}; the rest is left out.")
            ids += found
        return ids

    def token_bytes(self, spelling: str) -> bytes:
        return spelling.replace(SPACE, " ").encode("utf-8", "surrogateescape")

    def _byte_token(self, byte: int) -> int | None:
        return self._vocabulary.ids.get(f"<0x{byte:02X}>")

    @cached_property
    def _safe_cuts(self) -> re.Pattern[str]:
        """Spaces that no token joins to what precedes them. Cutting there lets repeated words merge once."""
        joined = {part[-1] for part in SPACE.join(self._spaced_tokens()).split(SPACE) if part}
        return re.compile(f"(?<![{re.escape(''.join(joined))}{SPACE}])(?={SPACE})")

    def _spaced_tokens(self) -> list[str]:
        """Each token that has a space after its start, up to its last space."""
        return [token[:last] for token in self._vocabulary.tokens if (last := token.rfind(SPACE)) > 0]


class SentencePiece(Scheme):
    def __init__(self, vocabulary: Vocabulary, scores: Sequence[float]) -> None:
        super().__init__(vocabulary)
        self.ranks = {token: -score for token, score in zip(vocabulary.tokens, scores, strict=True)}

    def words(self, text: str) -> list[str]:
        return self._safe_cuts.split(text.replace(" ", SPACE))

    def _pieces(self, word: str) -> list[str]:
        return merge(word, self.ranks, "")

    def _byte_token(self, byte: int) -> int | None:
        token = super()._byte_token(byte)
        if token is None and byte < 0x80:
            token = self._vocabulary.ids.get(chr(byte))
        return self._vocabulary.roles.get("unknown") if token is None else token


class CharacterBPE(Scheme):
    def __init__(self, vocabulary: Vocabulary, merges: Sequence[str], rule: PreTokenizer) -> None:
        super().__init__(vocabulary)
        # Backwards, so that a merge listed twice keeps its first rank.
        self.ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))
        self.rule = rule
        self._splits = [regex.compile(f"({split})").split for split in rule.splits]

    def words(self, text: str) -> list[str]:
        lines = self._pre_tokenize(text.replace(" ", SPACE))
        return [word for line in lines for word in self._safe_cuts.split(line)]

    def _pre_tokenize(self, text: str) -> list[str]:
        words = [text]
        for split in self._splits:
            words = [part for word in words for part in split(word) if part]
        return words

    def _pieces(self, word: str) -> list[str]:
        whole = self.rule.whole_words or (self.rule.whole_line_breaks and not word.strip("\n"))
        return [word] if whole and word in self._vocabulary.ids else merge(word, self.ranks, " ")


class ByteLevelBPE(CharacterBPE):
    def words(self, text: str) -> list[str]:
        return self._pre_tokenize(text)

    def token_bytes(self, spelling: str) -> bytes:
        if all(letter in _LETTER_TO_BYTE for letter in spelling):
            return b"".join(_LETTER_TO_BYTE[letter] for letter in spelling)
        return spelling.encode("utf-8", "surrogateescape")  # an added token that is not marked as one

    def _pieces(self, word: str) -> list[str]:
        return super()._pieces(word.encode().decode("latin-1").translate(_BYTE_TO_LETTER))

    def _byte_token(self, byte: int) -> int | None:
        return self._vocabulary.ids.get(chr(byte)) if byte < 0x80 else None
