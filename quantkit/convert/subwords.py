"""The settings of WordPiece and Unigram vocabularies. `text/subwords.py` reads them."""

import base64
from typing import Any

from gguf import GGUFWriter, TokenType

from quantkit.models.mapping.settings import Settings
from quantkit.text.merging import SPACE
from quantkit.text.subwords import CONTINUATION, LONGEST_WORD

_NEVER_CHOSEN = -10000.0


def add_word_piece(
    tokenizer: Settings,
    steps: list[dict[str, Any]],
    writer: GGUFWriter,
    tokens: list[str],
    kinds: list[TokenType],
) -> list[str]:
    """Gives the tokens as GGUF spells them."""
    tokenizer.section("model").require_neutral(
        {"continuing_subword_prefix": (CONTINUATION,), "max_input_chars_per_word": (LONGEST_WORD,)}
    )
    if [step.get("type") for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise tokenizer.unsupported(f"the text rules {steps!r:.200} before WordPiece")
    normalizer = Settings(tokenizer.path, steps[0])
    normalizer.require_neutral({"clean_text": (True,), "handle_chinese_chars": (True,)})
    lowercase = normalizer.get("lowercase", bool, True)
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", normalizer.get("strip_accents", bool, lowercase)
    )

    def respelled(token: str) -> str:
        is_inner = token.startswith(CONTINUATION) and token != CONTINUATION
        return token.removeprefix(CONTINUATION) if is_inner else SPACE + token

    return [respelled(t) if kind is TokenType.NORMAL else t for t, kind in zip(tokens, kinds, strict=True)]


def scored_tokens(model: Settings) -> list[tuple[str, float]]:
    found = []
    for entry in model.get("vocab", list):
        match entry:
            case [str(text), int(score) | float(score)] if abs(score) < 1e38:
                found.append((text, float(score)))
            case _:
                raise model.damaged(f"the Unigram entry {entry!r:.60} is not a token and its score")
    return found


def add_unigram(
    tokenizer: Settings, steps: list[dict[str, Any]], writer: GGUFWriter, kinds: list[TokenType]
) -> None:
    model = tokenizer.section("model")
    model.require_neutral({"byte_fallback": (False,)})
    scores, unknown = [score for _, score in scored_tokens(model)], model.values.get("unk_id")
    if type(unknown) is not int or not 0 <= unknown < len(scores):
        raise model.unsupported("a Unigram vocabulary without an unknown token")
    kinds[unknown] = TokenType.UNKNOWN
    prefixes, collapses = None, False
    for index, step in enumerate(steps):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(rules)} if not index:
                writer.add_precompiled_charsmap(_decoded(tokenizer, rules))
            case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "\u2581"}:
                collapses = True
            case {"type": "WhitespaceSplit" | "Strip"}:
                collapses = True
            case {"type": "Metaspace", "replacement": "\u2581"}:
                scheme = step.get("prepend", step.get("prepend_scheme"))
                prefixes = scheme != "never" and step.get("add_prefix_space") is not False
                collapses |= step.get("whitespace_match") == "any_unicode"
            case {"type": "Split", "pattern": {"String": "\u2581"}, "behavior": "MergedWithNext"}:
                pass
            case _:
                raise tokenizer.unsupported(f"the text rule {step!r:.200} before Unigram")
    if prefixes is None:
        raise tokenizer.unsupported("a Unigram vocabulary without Metaspace")
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores(scores + [_NEVER_CHOSEN] * (len(kinds) - len(scores)))
    writer.add_add_space_prefix(prefixes)
    writer.add_remove_extra_whitespaces(collapses)


def _decoded(tokenizer: Settings, rules: str) -> bytes:
    try:
        return base64.b64decode(rules, validate=True)
    except ValueError as error:
        raise tokenizer.damaged("its precompiled_charsmap is not base64") from error
