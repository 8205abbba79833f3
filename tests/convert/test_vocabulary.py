import json

import pytest
from gguf import TokenType

from quantkit.text.tokenizer import Tokenizer
from tests.convert.checkpoints import TEMPLATE, added_token, byte_level_tokenizer, edit_json, write_json

LEGACY_SPACES = {
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    }
}


def metaspace(scheme, split=False):
    return {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    }


def starting_with(*texts):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [*({"SpecialToken": {"id": token, "type_id": 0}} for token in texts), text]
    specials = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    pair = [text, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials}


def sentencepiece_tokenizer(spaces):
    """Neither the order of ids nor left to right gives the order of these merges."""
    specials, merges = ["<unk>", "<s>", "</s>"], ["b c", "a b", "▁ a", "▁a bc", "▁ ▁"]
    pieces = ["▁▁", "▁a", "ab", "bc", "▁abc", *"▁abc"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocab = {text: index for index, text in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [added_token(index, text) for index, text in enumerate(specials)],
        "post_processor": starting_with("<s>"),
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": vocab,
            "merges": merges,
        },
        **spaces,
    }


def gemma_tokenizer():
    """Runs of spaces are added tokens, which llama.cpp matches whole; the first merges also make them."""
    tokenizer = sentencepiece_tokenizer(
        {
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "pre_tokenizer": {
                "type": "Split",
                "pattern": {"String": " "},
                "behavior": "MergedWithPrevious",
                "invert": False,
            },
        }
    )
    model = tokenizer["model"]
    model["merges"] = ["▁▁ ▁", "▁ ▁", *model["merges"][:-1]]
    for text in ("▁▁", "▁▁▁", "\n", "<b>"):
        token_id = model["vocab"].setdefault(text, len(model["vocab"]))
        tokenizer["added_tokens"].append(added_token(token_id, text, special=False))
    return tokenizer


TOKENIZERS = {
    "byte-level": byte_level_tokenizer(),
    "sentencepiece-legacy": sentencepiece_tokenizer(LEGACY_SPACES),
    "sentencepiece-metaspace": sentencepiece_tokenizer(metaspace("first")),
    "sentencepiece-no-prefix": sentencepiece_tokenizer(metaspace("never")),
    "gemma": gemma_tokenizer(),
}


def source_tokenizer(folder):
    tokenizers = pytest.importorskip("tokenizers", minversion="1.0")
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def tokenizer_keys(file):
    return {key.rpartition(".")[2]: file.metadata[key] for key in file.metadata if "tokenizer" in key}


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
def test_llama_cpp_gives_the_source_tokenizers_ids(tokenizer, folder, convert, llama_cpp, tmp_path):
    text = "abc cabc ab   the é🙂\n12"
    write_json(folder / "tokenizer.json", tokenizer)
    (tmp_path / "text").write_bytes(text.encode())
    file = convert(folder)
    done = llama_cpp.run("llama-tokenize", "-m", file.path, "-f", tmp_path / "text", "--ids")
    assert json.loads(done.stdout) == source_tokenizer(folder).compile().encode(text).ids
    assert json.loads(done.stdout) == Tokenizer(file).encode(text)


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
def test_both_formats_of_tokenizer_json_give_the_same_file(tokenizer, folder, convert):
    write_json(folder / "tokenizer.json", tokenizer)
    want = tokenizer_keys(convert(folder))
    newer = json.loads(source_tokenizer(folder).to_str())
    assert newer["version"] != tokenizer["version"]
    write_json(folder / "tokenizer.json", newer)
    assert tokenizer_keys(convert(folder)) == want


def test_byte_level_tokens_their_kinds_and_padding(folder, convert):
    keys = tokenizer_keys(convert(folder))
    assert (keys["model"], keys["pre"], keys["merges"]) == ("gpt2", "gpt-2", ["Ġ t", "h e", "Ġt he"])
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (0, 1, False)
    assert len(keys["tokens"]) == 288
    assert [(keys["tokens"][n], keys["token_type"][n]) for n in (1, 263, 264, 265)] == [
        ("</s>", TokenType.CONTROL),
        ("Ġthe", TokenType.NORMAL),
        ("<think>", TokenType.USER_DEFINED),
        ("[PAD265]", TokenType.UNUSED),
    ]


def test_sentencepiece_token_kinds(folder, convert):
    write_json(folder / "tokenizer.json", sentencepiece_tokenizer(LEGACY_SPACES))
    keys = tokenizer_keys(convert(folder))
    assert keys["token_type"][:4] == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.BYTE]
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == ("llama", True, True)
    assert keys["unknown_token_id"] == 0


def test_gemmas_added_tokens_are_matched_with_real_spaces(folder, convert):
    write_json(folder / "tokenizer.json", gemma_tokenizer())
    keys = tokenizer_keys(convert(folder))
    kinds = zip(keys["tokens"], keys["token_type"], strict=True)
    assert [text for text, kind in kinds if kind == TokenType.USER_DEFINED] == ["  ", "   ", "\n", "<b>"]
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == ("llama", True, False)


def test_bos_follows_the_post_processor_unless_the_config_says(folder, convert):
    processors = [{"type": "ByteLevel"}, starting_with("<s>")]
    edit_json(folder / "tokenizer.json", post_processor={"type": "Sequence", "processors": processors})
    assert tokenizer_keys(convert(folder))["add_bos_token"] is True
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert tokenizer_keys(convert(folder))["add_bos_token"] is False


def test_every_end_token_of_the_generation_config_is_kept_or_reported(folder, convert):
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 1, 3, 4], "pad_token_id": -1})
    file = convert(folder)
    keys = tokenizer_keys(file)
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [1, 3, 2]
    assert "padding_token_id" not in keys
    assert "run on past: '<|other|>'" in file.stderr


def test_special_tokens_without_a_tokenizer_config(folder, convert):
    (folder / "tokenizer_config.json").unlink()
    write_json(folder / "special_tokens_map.json", {"eos_token": "<|turn|>"})
    edit_json(folder / "config.json", bos_token_id=4)
    keys = tokenizer_keys(convert(folder))
    assert (keys["bos_token_id"], keys["eos_token_id"]) == (4, 3)
    assert "chat_template" not in keys


def test_tokens_added_in_the_tokenizer_config(folder, convert):
    added = {"4": {"content": "<tool>", "special": True, "rstrip": True}, "288": {"content": "<pad>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    file = convert(folder)
    assert tokenizer_keys(file)["tokens"][4] == "<tool>"
    assert "'<pad>' has no embedding" in file.stderr
    assert "options of added tokens such as '<tool>'" in file.stderr


def test_each_home_of_the_chat_template(folder, convert):
    assert tokenizer_keys(convert(folder))["chat_template"] == TEMPLATE
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    keys = tokenizer_keys(convert(folder))
    assert (keys["chat_template"], keys["tool_use"]) == ("plain", "tools")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    write_json(folder / "chat_template.json", {"chat_template": "from json"})
    assert tokenizer_keys(convert(folder))["chat_template"] == "from json"
    edit_json(folder / "tokenizer_config.json", chat_template="older")
    (folder / "chat_template.jinja").write_text("from jinja")
    assert tokenizer_keys(convert(folder))["chat_template"] == "from jinja"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"piece_normalizer": {"type": "PrefixSpace"}}, "PrefixSpace"),
        ({"model": {"type": "Unigram", "vocab": []}}, "Unigram"),
        ({"model": byte_level_tokenizer()["model"] | {"merges": [["a"]]}}, "merge"),
        ({"post_processor": starting_with("<s>", "</s>")}, "around every text"),
        ({"added_tokens": [added_token(270, "a")]}, "same token"),
        ({"added_tokens": ["a"]}, "malformed"),
        (sentencepiece_tokenizer({"normalizer": {"type": "NFKC"}, "pre_tokenizer": None}), "NFKC"),
        (sentencepiece_tokenizer(metaspace("first", split=True)), "splits at spaces"),
    ],
)
def test_tokenizers_that_gguf_cannot_hold(changes, words, folder, refusal):
    edit_json(folder / "tokenizer.json", **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize("stated", [3.0, "3", ["<|turn|>", 3]], ids=["point", "text", "beside-a-name"])
def test_an_end_token_is_kept_however_its_id_is_spelled(folder, convert, stated):
    write_json(folder / "generation_config.json", {"eos_token_id": stated})
    file = convert(folder)
    assert file.metadata["tokenizer.ggml.eot_token_id"] == 3
    assert ("'<|turn|>', which is no id" in file.stderr) == isinstance(stated, list)
