"""The vocabularies of Gemma 4, Phi-3, gpt-oss and GLM, and the tokens that end their replies."""

import json

import pytest

from quantkit.convert.checkpoint import Checkpoint
from quantkit.text.tokenizer import Tokenizer
from tests.convert.checkpoints import CONFIG, added_token, byte_level_tokenizer, write_json
from tests.text.test_published import folder  # noqa: F401
from tests.text.vocabularies import load_tokenizer, nasty_text

BETWEEN = "\n__ggml_vocab_test__\n"
GEMMA4 = {"architectures": ["Gemma4ForCausalLM"], "rope_theta": None}


def converted(folder, tokenizer, **config):  # noqa: F811
    write_json(folder / "config.json", CONFIG | config)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    return Tokenizer(Checkpoint(folder, "model").header())


def stops(tokenizer):
    return {tokenizer.vocabulary.tokens[token] for token in tokenizer.stop_ids}


@pytest.mark.parametrize(
    ("name", "ends"),
    [("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}), ("phi-3", {"<|end|>", "<|endoftext|>", "</s>"})],
)
def test_real_vocabularies(folder, llama_tokenize, name, ends):  # noqa: F811
    tokenizer = load_tokenizer(path := folder / f"ggml-vocab-{name}.gguf")
    texts, lines = (path.with_suffix(f".gguf.{kind}").read_bytes().decode() for kind in ("inp", "out"))
    for text, line in zip(texts.removesuffix(BETWEEN).split(BETWEEN), lines.splitlines(), strict=True):
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == list(map(int, line.split()))
    text = nasty_text(seed=0, length=4000)
    assert tokenizer.encode(text) == llama_tokenize(path, text)
    assert stops(tokenizer) == ends


def gemma4_tokenizer(tokens, merges, special):
    return {
        "added_tokens": [added_token(index, text) for index, text in enumerate(tokens) if text in special],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: index for index, text in enumerate(tokens)},
            "merges": merges,
        },
    }


def test_gemma4_converts_to_its_own_kind_and_shows_its_markers(tmp_path):
    special = ["<bos>", "<eos>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", '<|"|>']
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "c", "ab", "bc", "abc"]
    # SentencePiece would join "ab" and "c" too, since that makes a token.
    published = gemma4_tokenizer(tokens, ["a b", "b c", "a bc"], special)
    tokenizer = converted(tmp_path, published, **GEMMA4, bos_token_id=0, eos_token_id=[1, 2])
    assert [tokens[token] for token in tokenizer.encode("abc")] == ["<bos>", "ab", "c"]
    assert tokenizer.decode(range(len(special))) == "".join(special[3:])
    assert stops(tokenizer) == {"<eos>", "<turn|>"}


@pytest.mark.parametrize(
    ("config", "ends", "others"),
    [
        (
            {"architectures": ["GptOssForCausalLM"], "num_local_experts": 4},
            ["<|return|>", "<|endoftext|>", "<|call|>"],
            ["<|end|>", "<|start|>", "<|channel|>", "<|message|>"],
        ),
        (
            {"architectures": ["Glm4ForCausalLM"]},
            ["<|endoftext|>", "<|user|>", "<|observation|>"],
            ["<|assistant|>", "<|system|>"],
        ),
    ],
    ids=["gpt-oss", "glm4"],
)
def test_only_the_right_markers_end_a_reply(tmp_path, config, ends, others):
    published = byte_level_tokenizer()
    first = len(published["model"]["vocab"])
    published["added_tokens"] = [added_token(first + n, text) for n, text in enumerate([*ends, *others])]
    tokenizer = converted(tmp_path, published, **config, eos_token_id=list(range(first, first + len(ends))))
    assert stops(tokenizer) - {"</s>", "<|eom_id|>"} == set(ends)
