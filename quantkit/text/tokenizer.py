"""Text to token ids and back, from a GGUF file's metadata. The ids are llama.cpp's."""

import codecs
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import unhonoured
from quantkit.text.keys import OWN_PREFIX, refuse_unknown
from quantkit.text.merging import SPACE, ByteLevelBPE, CharacterBPE, Scheme, SentencePiece
from quantkit.text.ollama import is_ollamas_gemma
from quantkit.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from quantkit.text.special import Span, SpecialTokens
from quantkit.text.subwords import Subwords, Unigram, WordPiece
from quantkit.text.vocabulary import (
    KEY_PREFIX,
    SPECIAL_TYPES,
    TokenType,
    Vocabulary,
    malformed,
    read_array,
)
from quantkit.text.watching import WATCHER

logger = logging.getLogger("quantkit")

# For each supported `tokenizer.ggml.model`, the ids that hold where a file names none.
_DEFAULT_ROLES: dict[str, dict[str, int]] = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "gemma4": {},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
# Early files name no pre-tokenizer. These families are known by where one of their tokens is.
_LANDMARKS = {"llama-bpe": ("<|begin_of_text|>", 128_000), "qwen2": ("<|im_start|>", 151_644)}
_PREPEND_KEY = KEY_PREFIX + "metaspace.prepend_scheme"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """`stop_ids` end a reply. `adds_bos` and `adds_eos` say what the model wants around a text."""

    def __init__(self, file: GGUFFile) -> None:
        model = _read_model(file)
        refuse_unknown(file, model)
        self.vocabulary = Vocabulary(file, _DEFAULT_ROLES[model])
        self.vocab_size = len(self.vocabulary.tokens)
        self.bos_id = self.vocabulary.roles.get("bos")
        self.eos_id = self.vocabulary.roles.get("eos")
        self.stop_ids = self.vocabulary.stop_ids

        self.scheme: Scheme | Subwords
        self.space_before_each_part = self.space_before_text = self._scheme_adds_space = False
        self.adds_eos = file.get(KEY_PREFIX + "add_eos_token", bool, model == "t5")
        if model == "bert":  # [CLS] and [SEP] stand around every text, whatever the flags say
            self.scheme, self._scheme_adds_space = WordPiece(file, self.vocabulary), True
            self.eos_id, self.adds_bos, self.adds_eos = self.vocabulary.roles.get("seperator"), True, True
        elif model == "t5":
            self.scheme = Unigram(file, self.vocabulary, _read_scores(file, self.vocab_size))
            self._scheme_adds_space = file.get(KEY_PREFIX + "add_space_prefix", bool, False)
            self.adds_bos = file.get(KEY_PREFIX + "add_bos_token", bool, False)
        elif model == "llama":
            self.scheme = SentencePiece(self.vocabulary, _read_scores(file, self.vocab_size))
            usual = not is_ollamas_gemma(file)
            self.space_before_each_part = file.get(KEY_PREFIX + "add_space_prefix", bool, usual)
            self.adds_bos = file.get(KEY_PREFIX + "add_bos_token", bool, True)
        else:
            rule = _read_pre_tokenizer(file, model, self.vocabulary)
            rule = replace(rule, whole_words=file.get(OWN_PREFIX + "ignore_merges", bool, rule.whole_words))
            kind = ByteLevelBPE if rule.byte_level else CharacterBPE
            self.scheme = kind(self.vocabulary, read_array(file, "merges", {str}), rule)
            prepending = file.get(_PREPEND_KEY, str, "never")
            if prepending not in ("never", "first"):
                raise unhonoured(file, _PREPEND_KEY)
            self.space_before_text = prepending == "first"
            self.adds_bos = file.get(KEY_PREFIX + "add_bos_token", bool, rule.add_bos) or rule.needs_bos
        self.composes = file.get(KEY_PREFIX + "normalizer.nfc", bool, False)
        for name, wanted, token in (("bos", self.adds_bos, self.bos_id), ("eos", self.adds_eos, self.eos_id)):
            if wanted and token is None:
                raise malformed(file, f"it needs {KEY_PREFIX}{name}_token_id, which is missing")
        before = [self.bos_id] if self.adds_bos and self.bos_id is not None else []
        after = [self.eos_id] if self.adds_eos and self.eos_id is not None else []
        self.around = before, after
        """The ids before and after a text."""
        separates = model != "bert" and file.get(KEY_PREFIX + "add_sep_token", bool, model == "t5")
        separator = self.vocabulary.roles.get("seperator", self.eos_id)
        self.between = [*after, separator] if separates and separator is not None else after
        """The ids between the two texts of a pair."""

        is_phi3 = re.search("phi-?3", str(file.metadata.get("general.name", "")), re.IGNORECASE)
        flagged = (
            _read_ids(file, f"{OWN_PREFIX}{flag}_tokens") for flag in ("lstrip", "rstrip", "single_word")
        )
        self.special = SpecialTokens(self.vocabulary, bool(is_phi3), *flagged)

    def encode(
        self, text: str, add_bos: bool = True, parse_special: bool = True, *, literal: Sequence[Span] = ()
    ) -> list[int]:
        """The ids of `text`.

        `add_bos` adds BOS, and for a few models EOS, if the model wants it. Without `parse_special` the
        spelling of a control token is ordinary text, as is that of any token inside a `literal` span.
        """
        _check_text(text)
        if watcher := WATCHER.get():
            watcher(0, text)
        # In some vocabularies merges alone can rebuild a control token from its spelling.
        avoid = frozenset(self.special.markers if literal else ())
        encode_word = cache(partial(self.scheme.encode_word, avoid=avoid))
        ids = list(self.around[0]) if add_bos else []
        for index, part in enumerate(self.special.partition(text, parse_special, literal)):
            if isinstance(part, int):
                ids.append(part)
                continue
            if self.composes:
                part = unicodedata.normalize("NFC", part)
            needs_space = self.space_before_text and index == 0 and not part.startswith((" ", SPACE))
            for word in self.scheme.words(" " + part if self.space_before_each_part or needs_space else part):
                if watcher:
                    watcher(len(ids), word)
                ids += encode_word(word)
        if add_bos:
            ids += self.around[1]
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Control tokens such as BOS are left out unless `special` is set."""
        pieces = [piece for token in ids if (piece := self.token_bytes(token, special))]
        text = b"".join(pieces).decode("utf-8", "replace")
        return text.removeprefix(" ") if self._prefixes_space else text

    def stream_decoder(self, continuing: bool = False, shown: Collection[int] = ()) -> "StreamDecoder":
        """Decode token by token. `continuing` says that text came before, so a leading space is real.

        Control tokens are left out, but for those in `shown`.
        """
        return StreamDecoder(self, self._prefixes_space and not continuing, shown)

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        if not 0 <= token < self.vocab_size:
            raise ArgumentError(f"There is no token {token}. Use ids from 0 to {self.vocab_size - 1:,}.")
        spelling, token_type = self.vocabulary.tokens[token], self.vocabulary.types[token]
        if token_type == TokenType.NORMAL:
            return self.scheme.token_bytes(spelling)
        if token_type in SPECIAL_TYPES and (special or not self.vocabulary.is_hidden(token)):
            return spelling.encode("utf-8", "surrogateescape")
        if token_type == TokenType.BYTE and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        return b""

    @property
    def _prefixes_space(self) -> bool:
        return self.space_before_each_part or self.space_before_text or self._scheme_adds_space


class StreamDecoder:
    """Holds back the bytes of a character until its last token arrives."""

    def __init__(self, tokenizer: Tokenizer, drop_space: bool, shown: Collection[int] = ()) -> None:
        self._tokenizer, self._shown = tokenizer, shown
        self._drop_space = drop_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        piece = self._tokenizer.token_bytes(token, token in self._shown)
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """End the text. A character that was cut off by a token limit is dropped, not shown as U+FFFD."""
        self._utf8.reset()
        return ""


def _read_model(file: GGUFFile) -> str:
    model = file.get(KEY_PREFIX + "model", str, "none")
    if model in ("none", "no_vocab"):
        raise UnsupportedError(
            f"{file.path} has no tokenizer, so it is not a language model. "
            "Use `quantkit inspect` or `quantkit dequant` to look inside it."
        )
    if model not in _DEFAULT_ROLES:
        raise UnsupportedError(
            f"{file.path} has a tokenizer of the kind {model[:80]!r}, which is not supported. "
            "Use a model with a BPE, SentencePiece, WordPiece or Unigram tokenizer."
        )
    is_ollamas_gemma4 = model == "llama" and file.metadata.get(KEY_PREFIX + "pre") == "gemma4"
    return "gemma4" if is_ollamas_gemma4 else model


def _read_pre_tokenizer(file: GGUFFile, model: str, vocabulary: Vocabulary) -> PreTokenizer:
    name = model if model == "gemma4" else file.get(KEY_PREFIX + "pre", str, "")
    if name in ("", "default"):  # Ollama writes that for a rule that it does not know
        known = (known for known, (mark, token) in _LANDMARKS.items() if vocabulary.ids.get(mark) == token)
        name = next(known, name)
    if not name:
        logger.warning(
            f"{file.path} lacks {KEY_PREFIX}pre, so text is split by the 'default' rule and replies may be "
            "worse. Download or convert the model again."
        )
        return PRE_TOKENIZERS["default"]
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"{file.path} needs the pre-tokenizer {name[:80]!r} ({KEY_PREFIX}pre), which is not supported. "
            "Update quantkit or use another model."
        )
    return PRE_TOKENIZERS[name]


def _read_ids(file: GGUFFile, key: str) -> frozenset[int]:
    ids: list[int] = file.get(key, list, [])
    if not all(type(token) is int for token in ids):
        raise malformed(file, f"{key} holds values of the wrong type")
    return frozenset(ids)


def _read_scores(file: GGUFFile, count: int) -> list[float]:
    if KEY_PREFIX + "scores" not in file.metadata:
        return [0.0] * count
    scores = read_array(file, "scores", {float, int}, count)
    if any(map(math.isnan, scores)):
        raise malformed(file, f"{KEY_PREFIX}scores holds NaN")
    return scores


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"Cannot tokenize a value of type {type(text).__name__}. Give a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"The text is not valid Unicode: it holds {text[error.start]!a}. Give it as UTF-8."
        ) from error
