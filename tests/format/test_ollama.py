"""A blob as Ollama stores Gemma 3: no extension, an image encoder inside, and much left unsaid."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.adapters.test_gguf import succeeded
from tests.tiny_models import CASES

_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>"]
_PIECES = ["▁", "H", "i", "Hi", "▁Hi"]
_TOKENS = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]
# The last token has no row in the embedding.
_TOKENIZER = {
    "model": "llama",
    "pre": "default",
    "tokens": [*_TOKENS, "<image_soft_token>"],
    "token_type": [3, 3, 3, 2, 3, 3, 3] + [6] * 256 + [1] * len(_PIECES) + [3],
    "scores": [0.0] * (len(_TOKENS) + 1),
    "merges": None,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "add_bos_token": True,
    "add_padding_token": False,
    "add_unknown_token": False,
}
_UNSTATED = ("rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon")
_ENCODER = ("v.blk.0.attn_v.weight", "v.blk.0.mlp.fc1.weight", "mm.mm_input_projection.weight")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi "},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]


def write_blob(path, encoder=_ENCODER):
    keys = dict.fromkeys(_UNSTATED) | {"mm.tokens_per_image": 256, "block_count": 2}
    keys["attention.sliding_window_pattern"] = None
    metadata = {f"tokenizer.ggml.{key}": value for key, value in _TOKENIZER.items()}
    tensors = dict.fromkeys(encoder, np.ones((32, 256), np.float16))
    case = CASES["gemma3"].but(keys)
    return case.write(
        path, vocab=len(_TOKENS), metadata=metadata | {"tokenizer.chat_template": None}, tensors=tensors
    )


@pytest.fixture
def blob(tmp_path):
    return write_blob(tmp_path / f"sha256-{'0a' * 32}")


def prompt_of(file, source=None, chat=CHAT):
    tokenizer = Tokenizer(file)
    return ChatTemplate(file, tokenizer, source).encode(chat)


def test_no_space_is_put_before_a_text(blob):
    assert json.loads(succeeded("tokenize", blob, "-p", "Hi", "--json").stdout)["ids"] == [
        2,
        _TOKENS.index("Hi"),
    ]


def test_it_chats_in_gemmas_turns(blob):
    turns = [("user", "Be brief.\n\nHi"), ("model", "Hello"), ("user", "Why?")]
    text = "".join(f"<start_of_turn>{role}\n{said}<end_of_turn>\n" for role, said in turns)
    file = quantkit.open(blob)
    assert prompt_of(file) == prompt_of(file, text + "<start_of_turn>model\n\n")  # Jinja drops one
    succeeded("run", blob, "-p", "Hi", "-n", 4, "--backend", "reference")
    assert "gemma3" in succeeded("inspect", blob).stdout


def test_the_turns_are_those_of_googles_template(blob):
    if not (models := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS is not set")
    source = Path(models, "templates", "google-gemma-2-2b-it.jinja").read_text(encoding="utf-8")
    file, chat = quantkit.open(blob), CHAT[1:]  # Gemma 2's has no place for a system message
    assert prompt_of(file, chat=chat) == prompt_of(file, source, chat)


def test_quantize_keeps_the_encoder_which_has_no_say_in_the_recipe(blob, tmp_path):
    types = []
    for source in (blob, write_blob(tmp_path / "text", encoder=())):
        succeeded("quantize", source, "-o", out := source.with_name(f"{source.name}.gguf"), "--type", "Q4_0")
        types.append({name: tensor.type for name, tensor in quantkit.open(out).tensors.items()})
        succeeded("run", out, "-p", "Hi", "-n", 2, "--backend", "reference")
    assert types[0] == types[1] | dict.fromkeys(_ENCODER, "F16")
