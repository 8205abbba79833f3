"""How each family of BPE tokenizers cuts text into words before merging.

A GGUF file holds only the family's name, in `tokenizer.ggml.pre`. `PRE_TOKENIZERS` gives the rules as
llama.cpp applies them, which for a few families is coarser than what their authors published.
`identify_pre_tokenizer` goes the other way, from a published `tokenizer.json` to the name.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantkit.errors import UnsupportedError


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...]  # each cuts every piece so far at both ends of each of its matches
    whole_words: bool = False  # a word that is itself a token skips the merges
    add_bos: bool = False  # for files that do not say
    needs_bos: bool = False  # even in files that say otherwise
    byte_level: bool = True  # False: tokens spell characters, with "▁" for a space and <0xNN> for the rest
    whole_line_breaks: bool = False  # like `whole_words`, for runs of line breaks only


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# Unlike (?i), this does not take the long s, U+017F, for an s.
_ASCII_CONTRACTION = r"'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|" + _BLANKS
_DIGIT = r"\p{N}"
_NUMBER = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
# Groups of three, counted from the right. Only the first group has to look as far as the number's end.
_THOUSANDS = r"(?:(?<=\p{N})\p{N}{3}|\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N})))"
# Text stays joined to a number's first group. The look-behind keeps text without numbers from a rescan.
_TEXT_AND_THOUSANDS = r"(?<!\P{N})\P{N}*+" + _THOUSANDS
# Where a number's first whole group starts. The look-behind keeps its later digits from a rescan.
_BEFORE_THOUSANDS = r"(?<![0-9]{3})(?=(?:[0-9]{3})++(?![0-9]))"
_LINES = r"[^\n]+|\n+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_ASCII_SIGN_WORD = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
_DEEPSEEK_WORD = _ASCII_SIGN_WORD + r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
# U+0800 to U+9FA5 without the white space in it, and Hangul.
_DEEPSEEK_SCRIPTS = (
    "[\u0800-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e\u2060-\u2fff\u3001-\u9fa5"
    "\uac00-\ud7ff]+"
)
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    "\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107"
    "\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    "\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_ASIAN_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af"
    "\u1100-\u11ff"
)
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
)


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _llama3_like(word: str = _WORD, digits: str = _DIGIT, signs: str = _SIGNS, spaces: str = _SPACES) -> str:
    return _either(_ASCII_CONTRACTION, word, digits, signs, spaces)


def _camel_case(upper: str, lower: str, ending: str = "") -> str:
    return _either(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


def _rule(*splits: str, **flags: bool) -> PreTokenizer:
    return PreTokenizer(splits, **flags)


_ENDING = f"(?:{_ASCII_CONTRACTION})?"
# llama.cpp knows the case of ASCII letters only in some families, and of no letters in others.
_ASCII_CASES = r"(?:[^\P{L}a-z]|\p{M})", r"(?:[^\P{L}A-Z]|\p{M})"
_CASELESS_WORD = _LEAD + r"[\p{L}\p{M}]+" + _ENDING

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _BLANKS
_LLAMA3 = _llama3_like(digits=_THREE_DIGITS)
_QWEN2 = _llama3_like()
_GPT4O = _either(_camel_case(*_ASCII_CASES, _ENDING), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_DEEPSEEK3 = _either(_DEEPSEEK_WORD, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HALVING_BLANKS = _either(*(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s{1}")
# It takes a run's last line break at the first try, so the rest of the run need not be searched again.
_LINE_ENDS_ONCE = r"(?<![^\S\r\n])\s*[\r\n]+"
_SPELLED = _rule(_LINES, byte_level=False)

_FAMILIES = {
    "default": _rule(r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9][0-9][0-9]"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _rule(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _rule(_DIGIT, _GPT2),
    "falcon": _rule(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]"),
    "chameleon": _rule(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]|    |  ",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
        add_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": _rule(
        _LLAMA3, whole_words=True, add_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": _rule(_LLAMA3),
    "glm4 glm5": _rule(_LLAMA3, whole_words=True),
    "jais-2": _rule(_llama3_like(digits=_THREE_DIGITS, spaces=_LINE_ENDS_ONCE + "|" + _HALVING_BLANKS)),
    "minicpm5": _rule(_THREE_DIGITS, _llama3_like(digits=_NUMBER), whole_words=True),
    "k2-horizon": _rule(
        _either(_CONTRACTION, _LEAD + "[\\p{L}\\p{M}\u200c\u200d]+", _THREE_DIGITS, _SIGNS, _SPACES)
    ),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _rule(
        _QWEN2
    ),
    "qwen35": _rule(_llama3_like(_LEAD + r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "laguna": _rule(_LINES, _QWEN2),
    "ufakzeka": _rule(_either(_WORD, _DIGIT, _SIGNS, _SPACES)),
    "bailingmoe bailingmoe2 llada-moe": _rule(_llama3_like(spaces=r"\s*[\r\n]|" + _BLANKS)),
    "seed-coder": _rule(_llama3_like(digits=r"\p{N}{1}", signs=r" ?[^\s\p{L}\p{N}\r\n]+")),
    "exaone-moe": _rule(
        _llama3_like(
            _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
            signs=r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
            spaces=r"\s*[\r\n]|" + _BLANKS,
        )
    ),
    "kimi-k2": _rule(
        _either(f"[{_HAN}]+", _LEAD + rf"[^\P{{L}}{_HAN}]+" + _ENDING, _THREE_DIGITS, _SIGNS, _SPACES)
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _rule(_GPT4O),
    "inkling2 granite-embed-multi-97m": _rule(_GPT4O, whole_words=True),
    "tekken pixtral": _rule(
        _either(_camel_case(*_ASCII_CASES), _DIGIT, _SIGNS_AND_SLASHES, _SPACES),
        whole_words=True,
        add_bos=True,
    ),
    "tekken-num3": _rule(
        _either(_camel_case(*_ASCII_CASES), _THOUSANDS, _SIGNS_AND_SLASHES, _SPACES),
        whole_words=True,
        add_bos=True,
    ),
    "tiny_aya cohere2moe": _rule(
        _TEXT_AND_THOUSANDS,
        _either(_CASELESS_WORD, _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES),
    ),
    "youtu": _rule(
        _either(
            "[\uac00-\ud7a3\u3131-\u318e]+",
            "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
            "[\u3105-\u312f]+",
            _HAN_AND_KANA,
        ),
        _either(_CASELESS_WORD, _DIGIT, _SIGNS_AND_SLASHES, _SPACES),
        whole_words=True,
    ),
    "flint": _rule(_THREE_DIGITS, _HAN_AND_KANA, _either(_CASELESS_WORD, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)),
    "deepseek-llm": _rule(
        r"[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
        r"(?<!\s)\s+\Z",
        _DEEPSEEK_SCRIPTS,
        _NUMBER,
    ),
    "deepseek-coder": _rule(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _rule(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3),
    "spark2_5": _rule(
        _THREE_DIGITS, _HAN_AND_KANA, _either(_DEEPSEEK_WORD, r" ?[\p{P}\p{S}]+|[\r\n]", _BLANKS), _DIGIT
    ),
    "afmoe": _rule(_TEXT_AND_THOUSANDS, f"[{_ASIAN_SCRIPTS}]+", _DEEPSEEK3),
    "bloom poro-chat gpt3-finnish": _rule(_BLOOM),
    "viking": _rule(_BLOOM, _DIGIT),
    "superbpe": _rule(_NUMBER, _BEFORE_THOUSANDS, "[0-9]{3}(?=[0-9])"),
    "zonos3": _rule(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    "sarvam-moe domyn-small": _SPELLED,
    "gemma4 granite-embed-multi-311m": replace(_SPELLED, needs_bos=True, whole_line_breaks=True),
}

PRE_TOKENIZERS: Mapping[str, PreTokenizer] = {
    name: rule for names, rule in _FAMILIES.items() for name in names.split()
}

_UNICODE_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUBLISHED_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PUNCTUATION, _JOINED_TO_NEXT = "Punctuation", "MergedWithNext"
# Where a family's tokenizer.json spells its rule otherwise than the table does.
_PUBLISHED = {
    "gpt-4o": (
        _either(_camel_case(*_UNICODE_CASES, _CONTRACTION + "?"), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES),
    ),
    "tekken": (_either(_camel_case(*_UNICODE_CASES), _DIGIT, _SIGNS_AND_SLASHES, _SPACES),),
    "bailingmoe": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|"
        + _BLANKS,
    ),
    "laguna": (_JOINED_TO_NEXT, r"(?:\r?\n)+(?!\r?\n)", _QWEN2),
    "falcon": (_PUNCTUATION, _GPT2, _NUMBER, "[0-9][0-9][0-9]"),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _PUBLISHED_SCRIPTS, _DIGIT),
    "deepseek-llm": (
        r"[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _PUBLISHED_SCRIPTS,
        _DIGIT,
    ),
}


def identify_pre_tokenizer(tokenizer_json: dict[str, Any]) -> str:
    """Name the splitting rule of a byte-level BPE `tokenizer.json`, for `tokenizer.ggml.pre`.

    Families that share a rule give the same ids, so the first of their names stands for all.
    """
    normalizer, rule = tokenizer_json.get("normalizer"), tokenizer_json.get("pre_tokenizer")
    model = tokenizer_json.get("model")
    model = model if isinstance(model, dict) else {}
    # NFC is the only normalizer that GGUF can store.
    if any(step.get("type") != "NFC" for step in _steps(normalizer, "normalizers")):
        raise _unrecognised("normalizer", normalizer)

    steps = list(_steps(rule, "pretokenizers"))
    byte_level = model.get("byte_level") or any(step.get("type") == "ByteLevel" for step in steps)
    splits = _respell(tuple(split for step in steps for split in _splits_of(step)))
    names = [name for name, published in _PUBLISHED.items() if _respell(published) == splits]
    names += [
        name
        for name, known in PRE_TOKENIZERS.items()
        if known.byte_level and _respell(known.splits) == splits
    ]
    if not names or not byte_level:
        raise _unrecognised("splitting rule", rule)
    whole_words = bool(model.get("ignore_merges"))
    same_merging = (name for name in names if PRE_TOKENIZERS[name].whole_words == whole_words)
    return next(same_merging, names[0])


def _steps(component: object, children: str) -> Iterator[dict[str, Any]]:
    """Flatten nested sequences. A malformed step comes out as one of no known type."""
    if not isinstance(component, dict):
        if component is not None:
            yield {}
    elif component.get("type") == "Sequence" and isinstance(component.get(children), list):
        for child in component[children]:
            yield from _steps(child, children)
    else:
        yield component


def _splits_of(step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if step.get("individual_digits") else _NUMBER]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_PUNCTUATION]
        case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": str(pattern)}}}:
            # Keeping only the matches is the same as isolating them, if they cover all text.
            keeps_matches = step.get("behavior") == "Removed" and step.get("invert")
            if step.get("behavior") == "Isolated" or (keeps_matches and pattern.endswith(_SPACES)):
                return [pattern]
            if step.get("behavior") == _JOINED_TO_NEXT and not step.get("invert"):
                return [_JOINED_TO_NEXT, pattern]
    return ["(unknown step)"]


def _respell(splits: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        split.replace("\r", r"\r").replace("\n", r"\n").replace(_CONTRACTION, _ASCII_CONTRACTION)
        for split in splits
    )


def _unrecognised(what: str, component: object) -> UnsupportedError:
    shown = json.dumps(component, ensure_ascii=False)
    return UnsupportedError(
        f"tokenizer.json has a {what} that matches no GGUF tokenizer family: "
        f"{shown[:600]}{'...' if len(shown) > 600 else ''}. Use a GGUF file of this model from its publisher."
    )
