"""A file's vocabulary as tokenizer.json, with tokenizer_config.json and the chat templates."""

import re
from contextlib import suppress
from typing import Any

from quantkit.convert.export.config import unwritable
from quantkit.convert.folder import NAMED_TEMPLATES, TEMPLATE
from quantkit.errors import TemplateError
from quantkit.format import GGUFFile
from quantkit.text.chat import ChatTemplate, token_variables
from quantkit.text.merging import SPACE, ByteLevelBPE, CharacterBPE, SentencePiece
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.vocabulary import HIDDEN_TYPES, SPECIAL_TYPES, TokenType, Vocabulary

Json = dict[str, Any]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def tokenizer_json(file: GGUFFile, tokenizer: Tokenizer) -> Json:
    vocabulary, scheme = tokenizer.vocabulary, tokenizer.scheme
    if not isinstance(scheme, CharacterBPE | SentencePiece):
        raise unwritable(file, "its tokenizer is neither BPE nor SentencePiece")
    is_byte_level = isinstance(scheme, ByteLevelBPE)
    if is_byte_level and tokenizer.space_before_text:
        raise unwritable(file, "its byte-level tokenizer puts a space before a text")
    # What pads the embedding is no token.
    count = 1 + max((n for n, kind in enumerate(vocabulary.types) if kind != TokenType.UNUSED), default=-1)
    ids = {text: token for text, token in vocabulary.ids.items() if token < count}
    unknown = None if is_byte_level else vocabulary.roles.get("unknown")
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": token, "content": text, "normalized": False, "special": kind in HIDDEN_TYPES}
            | tokenizer.special.matching_options(token, text)
            for text, token in ids.items()
            if (kind := vocabulary.types[token]) in SPECIAL_TYPES and text
        ],
        **(_byte_level(tokenizer, scheme) if isinstance(scheme, ByteLevelBPE) else _spelled(tokenizer)),
        "post_processor": _wrapping(tokenizer),
        "model": {
            "type": "BPE",
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "fuse_unk": not is_byte_level,
            "byte_fallback": not is_byte_level,
            "ignore_merges": isinstance(scheme, CharacterBPE) and scheme.rule.whole_words,
            "vocab": ids,
            "merges": [
                (left, right)
                for left, right in _merges(scheme, vocabulary)
                if left in ids and right in ids and left + right in ids
            ],
        },
    }


def _merges(scheme: CharacterBPE | SentencePiece, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ranked = sorted(scheme.ranks, key=scheme.ranks.__getitem__)
    if isinstance(scheme, CharacterBPE):
        return [merge.partition(" ")[::2] for merge in ranked]
    # SentencePiece joins any two tokens that make a third, the best-scored first.
    words = (word for word in ranked if vocabulary.types[vocabulary.ids[word]] == TokenType.NORMAL)
    return [(word[:cut], word[cut:]) for word in words for cut in range(len(word) - 1, 0, -1)]


def _byte_level(tokenizer: Tokenizer, scheme: ByteLevelBPE) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in scheme.rule.splits
    ]
    return {
        "normalizer": {"type": "NFC"} if tokenizer.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
    }


def _spelled(tokenizer: Tokenizer) -> Json:
    """For tokens that spell characters, with a mark for the space."""

    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    each, first = tokenizer.space_before_each_part, tokenizer.space_before_text
    normalizers = [{"type": "NFC"}] * tokenizer.composes + [{"type": "Prepend", "prepend": SPACE}] * each
    strip: Json = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}] + [strip] * (each or first)
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, replacing(" ", SPACE)]},
        "pre_tokenizer": metaspace if first else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _wrapping(tokenizer: Tokenizer) -> Json:
    texts, (before, after) = tokenizer.vocabulary.tokens, tokenizer.around

    def around(name: str, type_id: int) -> list[Json]:
        ends = [
            [{"SpecialToken": {"id": texts[n], "type_id": type_id}} for n in ids] for ids in (before, after)
        ]
        return [*ends[0], {"Sequence": {"id": name, "type_id": type_id}}, *ends[1]]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {
            texts[n]: {"id": texts[n], "ids": [n], "tokens": [texts[n]]} for n in before + after
        },
    }


def tokenizer_config(file: GGUFFile, tokenizer: Tokenizer, context: int) -> Json:
    # transformers cuts a token with a role out of every text, which must not befall llama.cpp's comma.
    roles = {name: text for name, text in token_variables(file, tokenizer).items() if len(text) > 1}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        **roles,
    }


def chat_templates(file: GGUFFile, tokenizer: Tokenizer) -> dict[str, str]:
    """By the names of their files."""
    templates = {}
    for key in file.metadata:
        found = re.fullmatch(r"tokenizer\.chat_template(?:\.default|\.(\w{1,100}))?", key, re.A)
        if found and isinstance(text := file.metadata[key], str) and text.strip():
            templates[f"{NAMED_TEMPLATES}/{found[1]}.jinja" if found[1] else TEMPLATE] = text
    with suppress(TemplateError):  # some files only imply theirs
        templates[TEMPLATE] = ChatTemplate(file, tokenizer).source
    return templates
