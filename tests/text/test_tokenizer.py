import math

import pytest
from gguf import TokenType

from quantkit.errors import ArgumentError, FormatError, UnsupportedError
from tests.text.vocabularies import (
    byte_level,
    character_bpe,
    load_tokenizer,
    nasty_text,
    sentencepiece,
    write_vocabulary,
)


@pytest.fixture
def build(tmp_path):
    return lambda metadata: load_tokenizer(write_vocabulary(tmp_path / "v.gguf", metadata))


@pytest.fixture(scope="module", params=[byte_level, character_bpe, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return load_tokenizer(write_vocabulary(tmp_path_factory.mktemp("v") / "v.gguf", request.param()))


def stream(tokenizer, ids, **options):
    decoder = tokenizer.stream_decoder(**options)
    return [*map(decoder.push, ids), decoder.flush()]


def test_text_survives_a_round_trip(tokenizer):
    text = nasty_text(seed=2, length=3000).replace("▁", "")  # which may come back as a space
    ids = tokenizer.encode(text, literal=[(0, len(text))])
    assert tokenizer.decode(ids) == text
    assert "".join(stream(tokenizer, ids)) == text


@pytest.mark.parametrize("character", ["😀", "語", "\ufffd"])
def test_a_character_of_several_tokens_is_streamed_whole(tokenizer, character):
    ids = tokenizer.encode(character, add_bos=False)
    assert len(ids) > 1
    assert stream(tokenizer, ids) == [""] * (len(ids) - 1) + [character, ""]


def test_a_stream_drops_a_character_that_is_cut_off(tokenizer):
    assert "".join(stream(tokenizer, tokenizer.encode("a😀")[:-1])) == "a"


def test_invalid_bytes_do_not_stall_a_stream(tokenizer):
    ids = tokenizer.encode("a😀b")
    del ids[-2]
    assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids) == "a\ufffdb"


def test_control_tokens_show_only_on_request(tokenizer):
    ids = tokenizer.encode("<|im_start|><think><|im_end|>", add_bos=False)
    assert tokenizer.decode(ids) == "".join(stream(tokenizer, ids)) == "<think>"
    assert tokenizer.decode(ids, special=True) == "<|im_start|><think><|im_end|>"


def test_sentencepiece_keeps_its_leading_space_when_continuing(build):
    tokenizer = build(sentencepiece())
    ids = tokenizer.encode("best")
    assert "".join(stream(tokenizer, ids)) == "best"
    assert "".join(stream(tokenizer, ids, continuing=True)) == " best"


def test_prepend_scheme_first_adds_one_space_at_the_start_only(build):
    plain = build(character_bpe())
    first = build(character_bpe() | {"metaspace.prepend_scheme": "first"})
    assert first.encode("a</s>b") == first.encode(" a</s>b") == plain.encode(" a</s>b")
    assert first.encode("</s>b") == plain.encode("</s>b")
    assert first.decode(first.encode("a")) == "a"


def test_empty_text(tokenizer):
    assert tokenizer.encode("") == [1] * tokenizer.adds_bos
    assert tokenizer.decode([]) == ""


@pytest.mark.parametrize(
    ("added", "stopping"),
    [
        ("<|eot_id|> <|end|> <|other|>", "</s> <|eot_id|> <|end|>"),
        ("<|end|> <|call|> <|return|>", "</s> <|call|> <|return|>"),
        ("<|tool_response>", "<|tool_response>"),
        ("<fim_prefix> <fim_pad> <|file_sep|>", "</s> <fim_pad> <|file_sep|>"),
    ],
)
def test_stop_tokens_are_found_by_spelling(build, added, stopping):
    tokenizer = build(byte_level(added=dict.fromkeys(added.split(), TokenType.NORMAL)))
    found = {tokenizer.decode([token], special=True) for token in tokenizer.stop_ids}
    assert found == {"<|im_end|>", "<|endoftext|>", *stopping.split()}


def test_declared_terminators_stop(build):
    tokenizer = build(byte_level() | {"eos_token_id": 300, "eot_token_id": 301, "eom_token_id": 302})
    assert tokenizer.eos_id == 300
    assert tokenizer.stop_ids >= {300, 301, 302}


@pytest.mark.parametrize(
    ("make", "changes", "error", "words"),
    [
        (dict, {}, UnsupportedError, "not a language model"),
        (dict, {"model": "no_vocab"}, UnsupportedError, "not a language model"),
        (byte_level, {"model": "rwkv"}, UnsupportedError, "'rwkv'"),
        (byte_level, {"pre": "next-year"}, UnsupportedError, "'next-year'"),
        (byte_level, {"pre": 3}, FormatError, "tokenizer.ggml.pre"),
        (byte_level, {"tokens": None}, FormatError, "tokenizer.ggml.tokens"),
        (byte_level, {"tokens": [1, 2]}, FormatError, "tokens holds values of the wrong type"),
        (byte_level, {"merges": None}, FormatError, "tokenizer.ggml.merges"),
        (byte_level, {"merges": [["a", "b"]]}, FormatError, "merges holds values of the wrong type"),
        (byte_level, {"token_type": [1, 1]}, FormatError, "token_type has 2 entries"),
        (byte_level, {"bos_token_id": "one"}, FormatError, "bos_token_id"),
        (character_bpe, {"model": "gemma4", "bos_token_id": None}, FormatError, "bos_token_id"),
        (sentencepiece, {"scores": [0.0]}, FormatError, "scores has 1 entries"),
        (sentencepiece, {"tokens": ["a"], "scores": [math.nan]}, FormatError, "NaN"),
    ],
)
def test_unusable_metadata_is_refused_by_name(build, make, changes, error, words):
    with pytest.raises(error, match=rf"v\.gguf.*{words}"):
        build(make() | changes)


def test_a_missing_pre_tokenizer_is_named_in_a_warning(build, caplog):
    build(byte_level() | {"pre": None})
    assert "lacks tokenizer.ggml.pre" in caplog.text


def test_an_early_llama_3_file_gets_its_own_pre_tokenizer(build, caplog):
    metadata = byte_level("llama-bpe") | {"token_type": None}
    filling = [f"filler {index}" for index in range(128_000 - len(metadata["tokens"]))]
    metadata["tokens"] = [*metadata["tokens"], *filling, "<|begin_of_text|>"]
    text = nasty_text(seed=1, length=300)
    assert build(metadata | {"pre": None}).encode(text) == build(metadata).encode(text)
    assert not caplog.text


def test_a_role_outside_the_vocabulary_is_ignored_with_a_warning(build, caplog):
    assert build(sentencepiece() | {"eos_token_id": 10**6}).eos_id == 2
    assert "eos_token_id = 1000000" in caplog.text


def test_odd_tokens_do_no_harm(build, caplog):
    tokens = [b"a", b"", b"\xff", b"b", b"ab"]
    metadata = {"model": "gpt2", "pre": "gpt-2", "merges": ["", "x", "a b"], "token_type": [1, 4, 4, 1, 1]}
    tokenizer = build(metadata | {"tokens": tokens})
    assert tokenizer.encode("abz") == [4]
    assert "cannot spell all of 'abz'" in caplog.text
    assert tokenizer.decode(range(5)) == "a\ufffdbab"


@pytest.mark.parametrize("text", [b"bytes", None, "lone \ud83d"])
def test_what_is_not_text_is_refused(tokenizer, text):
    with pytest.raises(ArgumentError):
        tokenizer.encode(text)


def test_ids_outside_the_vocabulary_are_refused(tokenizer):
    for token in (-1, tokenizer.vocab_size):
        with pytest.raises(ArgumentError, match=f"no token {token}"):
            tokenizer.decode([token])
