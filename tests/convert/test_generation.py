"""What a checkpoint says about choosing tokens, and about text, reaches the model that runs."""

import pytest

from quantkit.format import open_gguf
from quantkit.format.values import ValueType
from quantkit.sources.resolve import resolve_model
from quantkit.text.tokenizer import Tokenizer
from tests.convert.checkpoints import byte_level_tokenizer, edit_json, write_json
from tests.convert.test_hub import REPO, hub  # noqa: F401
from tests.convert.test_vocabulary import source_tokenizer


def sampling_keys(file):
    return {key.rpartition(".")[2]: file.metadata[key] for key in file.metadata if ".sampling." in key}


def test_sampling_defaults(folder, convert):
    stated = {"temperature": 0, "top_k": 20.0, "top_p": 0.75, "min_p": None, "repetition_penalty": 1.5}
    write_json(folder / "generation_config.json", stated | {"num_beams": 1, "max_length": 20})
    file = convert(folder)
    assert sampling_keys(file) == {"temp": 0, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.5}
    kinds = [file.metadata.fields[f"general.sampling.{key}"].type for key in ("temp", "top_k")]
    assert (kinds, "Warning" in file.stderr) == ([ValueType.FLOAT32, ValueType.INT32], False)


def test_advice_that_cannot_be_held_is_named_and_stops_nothing(folder, convert):
    write_json(folder / "generation_config.json", {"top_k": -1, "top_p": 7, "no_repeat_ngram_size": 3})
    file = convert(folder)
    assert sampling_keys(file) == {"top_k": 0}
    assert "no_repeat_ngram_size = 3, top_p = 7" in file.stderr


def test_forbidden_tokens(folder, convert):
    stated = {"suppress_tokens": [9, 7, 9, 5000], "bad_words_ids": [[8], [1]], "eos_token_id": 1}
    write_json(folder / "generation_config.json", stated)
    field = convert(folder).metadata.fields["tokenizer.ggml.suppress_tokens"]
    assert field.value.item_type == ValueType.INT32
    assert convert(folder).metadata["tokenizer.ggml.suppress_tokens"] == [9, 7, 8]


def test_a_fourth_end_token_ends_a_reply(folder, convert):
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 1, 3, 4]})
    assert Tokenizer(convert(folder)).stop_ids == {1, 2, 3, 4}


def test_a_normalizer_is_kept(folder, convert):
    assert len(Tokenizer(convert(folder)).encode("e\u0301")) == 3
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    tokenizer = Tokenizer(convert(folder))
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")


@pytest.mark.parametrize("where", ["folder", "hub"])
def test_named_templates_in_files_of_their_own(where, hub):  # noqa: F811
    folder = hub.root / REPO
    (folder / "chat_template.jinja").write_text("plain")
    if where == "folder":
        resolve_model(folder)  # which the next must replace
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    with open_gguf(resolve_model(REPO if where == "hub" else folder)) as file:
        assert [file.metadata[f"tokenizer.chat_template{name}"] for name in ("", ".tool_use")] == [
            "plain",
            "tools",
        ]


def test_weights_under_another_name_are_not_passed_over(folder, refusal):
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert "tuned.safetensors" in refusal(folder)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_how_added_tokens_match(flag, folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"][-1][flag] = True
    write_json(folder / "tokenizer.json", tokenizer)
    text = "a \n<think>  b<think>c <think>."
    assert Tokenizer(convert(folder)).encode(text) == source_tokenizer(folder).compile().encode(text).ids


def test_words_that_no_merge_makes(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"].pop()
    tokenizer["model"]["ignore_merges"] = True
    tokenizer["model"]["vocab"]["cat"] = 264
    write_json(folder / "tokenizer.json", tokenizer)
    assert Tokenizer(convert(folder)).encode("cat") == [264]
