import zlib

import pytest
from gguf import TokenType

from quantkit.text.pretokenizers import PRE_TOKENIZERS
from tests.text.vocabularies import (
    byte_level,
    character_bpe,
    load_tokenizer,
    nasty_text,
    sentencepiece,
    write_vocabulary,
)

TEXT = nasty_text(seed=0, length=8000)

# Families that llama.cpp added or corrected after build 9222, which conda-forge may still serve. Each value
# is the CRC-32 of str(ids) for TEXT, recorded from the llama.cpp inside llama-cpp-python 0.3.38.
RECORDED = {
    "afmoe": 0xB47A1918,
    "deepseek-v3": 0xF1FF3EF0,
    "flint": 0x96FA9A6F,
    "glm4": 0x36F3C9F6,
    "gpt-4o": 0x213779BC,
    "inkling2": 0xF82D6299,
    "k2-horizon": 0xBEDB5A6D,
    "laguna": 0x17344E52,
    "minicpm5": 0x2671538E,
    "spark2_5": 0x88C9564B,
    "tekken": 0x1B02D7AF,
    "tekken-num3": 0x1D649B1D,
    "ufakzeka": 0xADEA7E73,
    "zonos3": 0x915BCE33,
}
FIRST_NAME_OF_EACH_RULE = {rule: name for name, rule in reversed(list(PRE_TOKENIZERS.items()))}.values()
REAL_VOCABULARIES = ["gpt-2", "refact", "deepseek-coder", "deepseek-llm", "llama-spm"]


@pytest.mark.parametrize("family", sorted(set(FIRST_NAME_OF_EACH_RULE) - set(RECORDED)))
def test_bpe_family(family, llama_tokenize, tmp_path):
    metadata = byte_level(family) if PRE_TOKENIZERS[family].byte_level else character_bpe(family)
    path = write_vocabulary(tmp_path / "v.gguf", metadata)
    assert load_tokenizer(path).encode(TEXT) == llama_tokenize(path, TEXT)


@pytest.mark.parametrize("family", RECORDED)
def test_recent_bpe_family(family, tmp_path):
    ids = load_tokenizer(write_vocabulary(tmp_path / "v.gguf", byte_level(family))).encode(TEXT)
    assert zlib.crc32(str(ids).encode()) == RECORDED[family]


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (sentencepiece, {}),
        (sentencepiece, {"add_space_prefix": False}),
        (sentencepiece, {"add_bos_token": False}),
        (sentencepiece, {"add_eos_token": True}),
        (sentencepiece, {"scores": None}),
        (sentencepiece, {"bos_token_id": None}),
        (byte_level, {"add_bos_token": True, "add_eos_token": True}),
        (byte_level, {"pre": "llama-bpe", "add_bos_token": False}),
        (byte_level, {"pre": None}),
        (byte_level, {"token_type": None}),
        (character_bpe, {"model": "gemma4", "pre": None, "add_bos_token": False}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_metadata_options(make, changes, llama_tokenize, tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", make() | changes)
    tokenizer, text = load_tokenizer(path), nasty_text(seed=1, length=2000)
    assert tokenizer.encode(text) == llama_tokenize(path, text)
    plain = tokenizer.encode(text, add_bos=False, parse_special=False)
    assert plain == llama_tokenize(path, text, "--no-bos", "--no-parse-special")


def test_phi3_tokens_swallow_the_space_after_them(llama_tokenize, tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", sentencepiece(), name="Phi-3 Mini")
    text = "<s> a<|im_end|> \n b<|endoftext|> d</s>\n<think>\u2003e<|im_end|>\n"
    assert load_tokenizer(path).encode(text) == llama_tokenize(path, text)


def test_roles_known_by_spelling_and_overlapping_tokens(llama_tokenize, tmp_path):
    added = dict.fromkeys(["<|eot_id|>", "<fim_prefix>", "<|plain|>"], TokenType.NORMAL)
    added |= dict.fromkeys(["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], TokenType.CONTROL)
    path = write_vocabulary(tmp_path / "v.gguf", byte_level(added=added))
    tokenizer, text = load_tokenizer(path), " ".join([*added, "<think>long"])
    assert tokenizer.encode(text) == llama_tokenize(path, text)
    assert tokenizer.encode(text, parse_special=False) == llama_tokenize(path, text, "--no-parse-special")


@pytest.mark.parametrize("name", REAL_VOCABULARIES)
def test_published_vectors(name, shared_data):
    stem = shared_data / "vocab" / f"{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = stem.with_suffix(".gguf.out").read_bytes().decode().splitlines()
    tokenizer = load_tokenizer(stem)
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", REAL_VOCABULARIES)
def test_real_vocabulary_on_wikitext(name, shared_data, llama_tokenize):
    path = shared_data / "vocab" / f"{name}.gguf"
    text = (shared_data / "wikitext2-test.txt").read_text(encoding="utf-8")[:50_000] + TEXT
    assert load_tokenizer(path).encode(text) == llama_tokenize(path, text)
