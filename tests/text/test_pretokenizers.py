from itertools import product

import pytest
import regex

from quantkit.errors import UnsupportedError
from quantkit.text.pretokenizers import PRE_TOKENIZERS, identify_pre_tokenizer

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
GPT2 = BYTES | {"use_regex": True}
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

LING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


LINE_BREAKS = split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext")


def tokenizer_json(*steps, normalizer=None, **model):
    rule = {"type": "Sequence", "pretokenizers": list(steps)}
    return {"normalizer": normalizer, "pre_tokenizer": rule, "model": {"type": "BPE", **model}}


@pytest.mark.parametrize(
    ("published", "name"),
    [
        (tokenizer_json(GPT2), "gpt-2"),
        (tokenizer_json({"type": "Digits", "individual_digits": True}, GPT2), "smollm"),
        (tokenizer_json(split(LLAMA3), BYTES, ignore_merges=True), "llama-bpe"),
        (tokenizer_json(split(LLAMA3, "Removed", invert=True), BYTES), "smaug-bpe"),
        (tokenizer_json(split(LLAMA3.replace("{1,3}", "")), BYTES, normalizer={"type": "NFC"}), "qwen2"),
        (tokenizer_json(split(LING), BYTES, normalizer={"type": "NFC"}), "bailingmoe"),
        (tokenizer_json(*map(split, DEEPSEEK_V3), BYTES), "deepseek-v3"),
        (tokenizer_json(LINE_BREAKS, split(LLAMA3.replace("{1,3}", "")), BYTES), "laguna"),
    ],
)
def test_published_rules_are_named(published, name):
    assert identify_pre_tokenizer(published) == name


@pytest.mark.parametrize(
    ("published", "shown"),
    [
        (tokenizer_json(split(LLAMA3.replace("{1,3}", "{1,4}")), BYTES), "{1,4}"),
        (tokenizer_json(split(LLAMA3, "Removed"), BYTES), "Removed"),
        (tokenizer_json(split(LLAMA3)), "Split"),
        (tokenizer_json(GPT2 | {"add_prefix_space": True}), "add_prefix_space"),
        (tokenizer_json(GPT2, normalizer={"type": "Lowercase"}), "Lowercase"),
        (tokenizer_json("nonsense", GPT2), "nonsense"),
        ({}, "null"),
    ],
)
def test_other_rules_are_shown_in_a_refusal(published, shown):
    with pytest.raises(UnsupportedError) as refusal:
        identify_pre_tokenizer(published)
    assert shown in str(refusal.value)


def words(splits, text, **limit):
    found = [text]
    for pattern in splits:
        found = [part for word in found for part in pattern.split(word, **limit) if part]
    return found


def compiled(splits):
    return [regex.compile(f"({split})") for split in splits]


@pytest.mark.parametrize(
    ("name", "plain", "letters", "longest"),
    [
        ("superbpe", [r"\p{N}+", r"(?=(?:[0-9]{3})+(?![0-9]))"], "1\u0663x", 9),
        ("jais-2", [PRE_TOKENIZERS["jais-2"].splits[0].replace(r"(?<![^\S\r\n])", "")], " \nx!", 7),
    ],
)
def test_a_rule_written_for_speed_cuts_as_the_plain_one(name, plain, letters, longest):
    ours, plain = compiled(PRE_TOKENIZERS[name].splits), compiled(plain)
    for text in map("".join, product(letters, repeat=longest)):
        assert words(ours, text) == words(plain, text)


@pytest.mark.parametrize(
    ("name", "run", "count"),
    [("superbpe", "7" * 10**6, 333_334), ("jais-2", " " * 2**23, 2**14)],
    ids=["digits", "spaces"],
)
def test_a_long_run_is_not_searched_again_and_again(name, run, count):
    """A quadratic rule needs many minutes."""
    assert len(words(compiled(PRE_TOKENIZERS[name].splits), run, timeout=30)) == count
