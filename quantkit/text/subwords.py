"""WordPiece and Unigram, the schemes of BERT and XLM-RoBERTa. The `tokenizers` library does the work."""

import base64
import json
from collections.abc import Container, Sequence
from typing import Any

from quantkit.format import GGUFFile
from quantkit.text.merging import SPACE
from quantkit.text.vocabulary import KEY_PREFIX, TokenType, Vocabulary, malformed, read_array

CONTINUATION = "##"
LONGEST_WORD = 100
"""In characters. WordPiece takes a longer one for unknown."""


class Subwords:
    """It is given only ordinary tokens and the unknown one, since special tokens are cut out before."""

    def __init__(self, file: GGUFFile, **parts: object) -> None:
        from tokenizers import Tokenizer

        absent = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
        try:
            built: Any = Tokenizer.from_str(
                json.dumps({"version": "1.0", "added_tokens": []} | absent | parts)
            )
            self._tokenizer = built.compile() if hasattr(built, "compile") else built  # 1.0 has that step
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise malformed(file, str(error)[:200].rstrip(".")) from error

    def words(self, text: str) -> list[str]:
        return [text]

    def encode_word(self, word: str, avoid: Container[str]) -> list[int]:
        return list(self._tokenizer.encode(word, add_special_tokens=False).ids)

    def token_bytes(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode("utf-8", "surrogateescape")


def _unknown(file: GGUFFile, vocabulary: Vocabulary) -> int:
    if "unknown" not in vocabulary.roles:
        raise malformed(file, f"it needs {KEY_PREFIX}unknown_token_id, which is missing")
    return vocabulary.roles["unknown"]


class WordPiece(Subwords):
    """GGUF marks the pieces that start a word, where BERT marks the others."""

    def __init__(self, file: GGUFFile, vocabulary: Vocabulary) -> None:
        unknown = _unknown(file, vocabulary)
        ids = {
            token[1:] if token.startswith(SPACE) and token != SPACE else CONTINUATION + token: number
            for number, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
            if kind == TokenType.NORMAL and number != unknown
        }
        lowercase = file.get(KEY_PREFIX + "normalizer.lowercase", bool, True)
        super().__init__(
            file,
            normalizer={
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "lowercase": lowercase,
                "strip_accents": file.get(KEY_PREFIX + "normalizer.strip_accents", bool, lowercase),
            },
            pre_tokenizer={"type": "BertPreTokenizer"},
            model={
                "type": "WordPiece",
                "vocab": ids | {"[UNK]": unknown},
                "unk_token": "[UNK]",
                "continuing_subword_prefix": CONTINUATION,
                "max_input_chars_per_word": LONGEST_WORD,
            },
        )


class Unigram(Subwords):
    def __init__(self, file: GGUFFile, vocabulary: Vocabulary, scores: Sequence[float]) -> None:
        scheme = "always" if file.get(KEY_PREFIX + "add_space_prefix", bool, False) else "never"
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
        normalizers: list[dict[str, object]] = []
        if KEY_PREFIX + "precompiled_charsmap" in file.metadata:
            normalizers += _precompiled(file)
        if file.get(KEY_PREFIX + "remove_extra_whitespaces", bool, False):
            strip = {"type": "Strip", "strip_left": True, "strip_right": True}
            normalizers += [strip, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}]
        # The other tokens keep their places, under spellings that no text has once its spaces are replaced.
        entries = [
            (token, score) if kind == TokenType.NORMAL else (f" {number}", 0.0)
            for number, (token, kind, score) in enumerate(
                zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
            )
        ]
        super().__init__(
            file,
            normalizer={"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            pre_tokenizer=metaspace,
            model={"type": "Unigram", "vocab": entries, "unk_id": _unknown(file, vocabulary)},
        )


def _precompiled(file: GGUFFile) -> list[dict[str, object]]:
    """SentencePiece's rules: the size of a trie, the trie, and the texts that it points to."""
    rules = bytes(value & 255 for value in read_array(file, "precompiled_charsmap", {int}))
    if not rules:
        return []
    if not 0 < int.from_bytes(rules[:4], "little") <= len(rules) - 4:
        raise malformed(file, f"{KEY_PREFIX}precompiled_charsmap is cut short")
    return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules).decode()}]
