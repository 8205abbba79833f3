"""WordPiece and Unigram, and the refusals of their conversion and of sentence-transformers' modules."""

import json
import os
from pathlib import Path

import pytest
import tokenizers

import quantkit
from quantkit.convert.checkpoint import Checkpoint
from quantkit.errors import FormatError, UnsupportedError
from quantkit.text.tokenizer import Tokenizer
from tests.convert.checkpoints import edit_json, write_json
from tests.embed.checkpoints import write_modules, write_unigram, write_word_piece
from tests.embed.models import TEXTS, write_encoder

_CONFIG = {"architectures": ["BertModel"], "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}
_CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}
_HARD = [*TEXTS, "", " ", "  two\t\tgaps \n", "CAFÉ's 你好 🙂", "a" * 101, "no##body", "x\0y\u200bz"]


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "config.json", _CONFIG)
    write_word_piece(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "write",
    [write_word_piece, lambda folder: write_word_piece(folder, False), write_unigram],
    ids=["uncased", "cased", "unigram"],
)
def test_a_converted_tokenizer_gives_the_sources_ids(write, folder):
    write(folder)
    source = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    source = source.compile() if hasattr(source, "compile") else source
    ours = Tokenizer(Checkpoint(folder, "m").header())
    assert [ours.encode(text) for text in _HARD] == [list(source.encode(text).ids) for text in _HARD]
    assert ours.decode(ours.encode("the river rose")) == "the river rose"
    assert not {ours.bos_id, ours.eos_id} & set(ours.encode("<s></s>[CLS][SEP]", False, False))


@pytest.fixture
def published():
    if not (named := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS does not name the models folder of llama.cpp's source")
    return Path(named)


def test_bge_gives_the_published_ids(published):
    tokenizer = Tokenizer(quantkit.open(path := published / "ggml-vocab-bert-bge.gguf"))
    texts, lines = (Path(f"{path}.{kind}").read_bytes().decode() for kind in ("inp", "out"))
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines.splitlines(), strict=True):
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == list(map(int, line.split()))


def test_xlm_robertas_vocabulary_splits_as_in_llama_cpp(published, llama_cpp):
    path, text = published / "ggml-vocab-nomic-bert-moe.gguf", " Ｆｕｌｌ  ﬁ ½\tПривет 你好, naïve 🙂 \n end "
    printed = llama_cpp.run("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable").stdout
    assert Tokenizer(quantkit.open(path)).encode(text) == json.loads(printed)


def test_damaged_rules_are_named(tmp_path):
    keys = {"tokenizer.ggml.model": "t5", "tokenizer.ggml.precompiled_charsmap": b"\xff\xff\0\0abcd"}
    with pytest.raises(FormatError, match="precompiled_charsmap"):
        Tokenizer(quantkit.open(write_encoder(tmp_path / "m.gguf", metadata=keys)))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("modules.json", [{"path": "1_LSTM", "type": "models.LSTM"}], "LSTM"),
        ("modules.json", [{"path": "../1_Pooling", "type": "models.Pooling"}], "Pooling"),
    ],
)
def test_what_would_change_the_vectors_is_refused(name, changes, words, folder):
    write_modules(folder, "mean_tokens")
    assert Checkpoint(folder, "m").header().metadata["bert.pooling_type"] == 1
    if isinstance(changes, list):
        write_json(folder / name, changes)
    else:
        edit_json(folder / name, **changes)
    with pytest.raises(UnsupportedError, match=words):
        Checkpoint(folder, "m")
