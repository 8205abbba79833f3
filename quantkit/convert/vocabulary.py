"""The tokens of tokenizer.json. The BPE kinds are here, and WordPiece and Unigram in `subwords.py`."""

import logging
import re
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType

from quantkit.convert.subwords import add_unigram, add_word_piece, scored_tokens
from quantkit.errors import UnsupportedError
from quantkit.models.mapping.settings import Settings
from quantkit.text.pretokenizers import PRE_TOKENIZERS, identify_pre_tokenizer

_MAX_TOKENS = 1 << 21
_SPACE = "\u2581"
# Format 2.0 of tokenizer.json moved Metaspace from the last of these to the second.
_STAGES = ("normalizer", "piece_normalizer", "pre_tokenizer")
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# Publishers forget to mark these as special; llama.cpp's converter makes up for it too.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>", re.S)
_GEMMA4_MARKER = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)
_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")
_OWN_KEYS = "quantkit.tokenizer."  # for what llama.cpp has no key

_log = logging.getLogger("quantkit")


def add_vocabulary(
    tokenizer: Settings, config: Settings, writer: GGUFWriter, size: int, families: tuple[str, ...]
) -> dict[str, int]:
    """Add `size` tokens, padding if there are fewer, and return the ids of the real ones.

    `config` is tokenizer_config.json. One of `families` names the splitting rule, if it has the one found.
    """
    if size > _MAX_TOKENS:
        raise tokenizer.unsupported(f"a vocabulary of {size:,} tokens")
    model = tokenizer.section("model")
    scheme = _scheme_of(model)
    added = _added_tokens(tokenizer, config)
    entries = _entries(tokenizer, added, size)
    # The other schemes drop the spaces beside a token anyway, and no text may hold their special ones.
    flagged = {
        token_id: token
        for token_id, token in added
        if token_id in entries and (scheme == "BPE" or entries[token_id][1] is not TokenType.CONTROL)
    }
    _add_matching_flags(tokenizer, writer, flagged)
    ids = {text: token_id for token_id, (text, _) in entries.items()}
    padded = [entries.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    tokens, kinds = [text for text, _ in padded], [kind for _, kind in padded]
    merges = [_merge(model, merge) for merge in model.get("merges", list)] if scheme == "BPE" else []

    steps = [step for stage in _STAGES for step in _steps(tokenizer.values.get(stage))]
    is_byte_level = model.get("byte_level", bool, any(step.get("type") == "ByteLevel" for step in steps))
    if scheme == "WordPiece":
        tokens = add_word_piece(tokenizer, steps, writer, tokens, kinds)
    elif scheme == "Unigram":
        add_unigram(tokenizer, steps, writer, kinds)
    elif model.get("byte_fallback", bool, False) and not is_byte_level:
        if not ids.keys() >= _BYTE_TOKENS:
            raise tokenizer.unsupported("byte fallback without all 256 byte tokens")
        if "gemma4" in families:
            _add_gemma4(writer, merges, kinds, ids)
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
        prefixes = _prefixes_a_space(tokenizer, steps, tokens)
        writer.add_add_space_prefix(config.get("add_prefix_space", bool, prefixes))
        writer.add_token_scores(_scores(tokens, merges))
        for text in _BYTE_TOKENS:
            kinds[ids[text]] = TokenType.BYTE
        if (unknown := ids.get(model.get("unk_token", str, ""))) is not None:
            kinds[unknown] = TokenType.UNKNOWN
        # Added tokens are matched against the text before its spaces are respelled.
        for index, kind in enumerate(kinds):
            if kind is TokenType.USER_DEFINED:
                tokens[index] = tokens[index].replace(_SPACE, " ")
    else:
        tokenizer.require_neutral({"piece_normalizer": ()})
        if not merges:
            raise tokenizer.unsupported("a BPE vocabulary without merges")
        writer.add_tokenizer_model("gpt2")
        found = _pre_tokenizer_name(tokenizer)
        same = (name for name in families if PRE_TOKENIZERS[name] == PRE_TOKENIZERS[found])
        writer.add_tokenizer_pre(next(same, found))
        if (whole_words := model.get("ignore_merges", bool, False)) != PRE_TOKENIZERS[found].whole_words:
            writer.add_bool(f"{_OWN_KEYS}ignore_merges", whole_words)
        if any(step.get("type") == "NFC" for step in steps):
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    # Unless told, llama.cpp decides by the pre-tokenizer's name whether to drop spaces before punctuation.
    writer.add_bool("tokenizer.ggml.clean_spaces", config.get("clean_up_tokenization_spaces", bool, False))
    return ids


def _add_gemma4(
    writer: GGUFWriter, merges: list[tuple[str, str]], kinds: list[TokenType], ids: dict[str, int]
) -> None:
    """It ranks pairs by the list of merges. The markers of its thoughts and calls must show in a reply."""
    writer.add_tokenizer_model("gemma4")
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for text in filter(_GEMMA4_MARKER.fullmatch, ids):
        kinds[ids[text]] = TokenType.USER_DEFINED


def _scheme_of(model: Settings) -> str:
    """Early files do not name it."""
    usual = "WordPiece" if "max_input_chars_per_word" in model.values else "BPE"
    scheme = model.get("type", str, "Unigram" if isinstance(model.values.get("vocab"), list) else usual)
    if scheme not in ("WordPiece", "Unigram"):
        model.require_neutral(
            {
                "type": ("BPE",),
                "dropout": (0,),
                "continuing_subword_prefix": ("",),
                "end_of_word_suffix": ("",),
            }
        )
    return scheme


def _pre_tokenizer_name(tokenizer: Settings) -> str:
    # Format 2.0 leaves out a Split's behaviour when it is the usual one.
    steps = [
        {"behavior": "Isolated"} | step if step.get("type") == "Split" else step
        for step in _steps(tokenizer.values.get("pre_tokenizer"))
    ]
    try:
        return identify_pre_tokenizer(
            tokenizer.values | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        )
    except UnsupportedError as error:
        raise UnsupportedError(f"{tokenizer.path.parent}: {error}") from error


def _added_tokens(tokenizer: Settings, config: Settings) -> list[tuple[Any, Any]]:
    # Fine-tunes rename reserved tokens, at times only in tokenizer_config.json, so that has the last word.
    return [
        *((_field(token, "id"), token) for token in tokenizer.get("added_tokens", list, [])),
        *(
            (int(key) if re.fullmatch("[0-9]{1,9}", key) else key, token)
            for key, token in config.get("added_tokens_decoder", dict, {}).items()
        ),
    ]


def _add_matching_flags(tokenizer: Settings, writer: GGUFWriter, added: dict[int, Any]) -> None:
    for flag in _MATCHING_FLAGS:
        if ids := [token_id for token_id, token in added.items() if _field(token, flag)]:
            writer.add_key_value(f"{_OWN_KEYS}{flag}_tokens", ids, GGUFValueType.ARRAY, GGUFValueType.INT32)
    if fussy := [token for token in added.values() if any(_field(token, flag) for flag in _MATCHING_FLAGS)]:
        _log.warning(
            f"{tokenizer.path}: llama.cpp does not read the {', '.join(_MATCHING_FLAGS)} options of added "
            f"tokens such as {fussy[0].get('content')!r:.60}, so there text beside them may get other tokens."
        )


def _entries(
    tokenizer: Settings, added: list[tuple[Any, Any]], size: int
) -> dict[int, tuple[str, TokenType]]:
    model = tokenizer.section("model")
    if _scheme_of(model) == "Unigram":
        vocab = [(text, token_id) for token_id, (text, _) in enumerate(scored_tokens(model))]
    else:
        vocab = list(model.get("vocab", dict).items())
    listed = [(token_id, text, TokenType.NORMAL) for text, token_id in vocab]
    for token_id, token in added:
        text = _field(token, "content")
        is_special = (
            _field(token, "special") or _field(token, "control") or _LOOKS_SPECIAL.fullmatch(str(text))
        )
        listed.append((token_id, text, TokenType.CONTROL if is_special else TokenType.USER_DEFINED))

    entries = {}
    for token_id, text, kind in listed:
        if type(token_id) is not int or token_id < 0 or not isinstance(text, str):
            raise tokenizer.damaged(f"token {text!r:.60} with id {token_id!r:.20} is malformed")
        if token_id < size:
            entries[token_id] = (text, kind)
        elif kind is TokenType.NORMAL:
            raise tokenizer.damaged(f"it has token id {token_id:,}, but the model has only {size:,} tokens")
        else:
            _log.warning(
                f"{tokenizer.path}: added token {text[:60]!r} has no embedding in the model; it is left out."
            )
    if len({text for text, _ in entries.values()}) < len(entries):  # llama.cpp aborts on such a file
        raise tokenizer.damaged("two of its ids have the same token")
    return entries


def _field(token: object, key: str) -> Any:
    return token.get(key) if isinstance(token, dict) else None


def _merge(model: Settings, merge: object) -> tuple[str, str]:
    match merge.split(" ") if isinstance(merge, str) else merge:
        case [str(left), str(right)] if " " not in left + right:
            return left, right
    raise model.damaged(f"the merge {merge!r:.60} is not two tokens without spaces")


def _scores(tokens: list[str], merges: list[tuple[str, str]]) -> list[float]:
    """SentencePiece joins the pair that makes the best-scored token, so earlier merges score higher."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _steps(component: object) -> list[dict[str, Any]]:
    match component:
        case None:
            return []
        case {"normalizers": list(inner)} | {"pretokenizers": list(inner)}:
            return [step for child in inner for step in _steps(child)]
    return [component if isinstance(component, dict) else {}]


def _prefixes_a_space(tokenizer: Settings, steps: list[dict[str, Any]], tokens: list[str]) -> bool:
    prefixes = splits = respelled = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixes = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                respelled = True
            case {"type": "Split", "pattern": {"String": " "}} if respelled and not step.get("invert"):
                pass  # Gemma's, which finds no space left to split at
            case {"type": "Metaspace", "replacement": "\u2581", "whitespace_match": "only_space"}:
                prefixes |= step.get("prepend") != "never"
            case {"type": "Metaspace", "replacement": "\u2581"} if "whitespace_match" not in step:
                splits |= step.get("split") is not False
                prefixes |= (
                    step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
                )
            case {"type": "Split", "pattern": {"String": "\u2581"}, "behavior": "MergedWithNext"}:
                splits = True
            case _:
                raise tokenizer.unsupported(f"the text rule {step!r:.200} before SentencePiece")
    if splits and any(_SPACE in token[1:] for token in tokens):  # or else splitting changes nothing
        raise tokenizer.unsupported("a SentencePiece vocabulary that splits at spaces")
    return prefixes
