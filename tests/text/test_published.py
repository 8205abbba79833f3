"""The real vocabulary and chat templates of the hybrid models, from llama.cpp's `models` folder."""

import os
from pathlib import Path

import pytest

import quantkit
from quantkit.text.chat import ChatTemplate
from tests.text.vocabularies import load_tokenizer, nasty_text

VOCABULARY = "ggml-vocab-qwen35.gguf"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "Two?"},
]
CHATML = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nOne?<|im_end|>\n"
    "<|im_start|>assistant\n{}1<|im_end|>\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n{}"
)
GRANITE = "<|start_of_role|>{role}<|end_of_role|>{content}<|end_of_text|>\n"
PROMPTS = {
    "Qwen3.5-4B": CHATML.format("", "<think>\n"),
    "LFM2-8B-A1B": "<|endoftext|>" + CHATML.format("", ""),  # with this vocabulary's BOS
    "LFM2.5-8B-A1B": "<|endoftext|>" + CHATML.format("", ""),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": CHATML.format("<think></think>", "<think>\n"),
    "NVIDIA-Nemotron-Nano-v2": "<SPECIAL_10>System\nBe brief.\n\n<SPECIAL_11>User\nOne?\n"
    "<SPECIAL_11>Assistant\n1\n<SPECIAL_12>\n<SPECIAL_11>User\nTwo?\n<SPECIAL_11>Assistant\n<think>\n",
    "ibm-granite-granite-4.0": "".join(GRANITE.format(**message) for message in CHAT)
    + "<|start_of_role|>assistant<|end_of_role|>",
}


@pytest.fixture(scope="module")
def folder():
    if not (named := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS does not name the models folder of llama.cpp's source")
    return Path(named)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder / VOCABULARY)


@pytest.fixture
def template(folder, tokenizer):
    def named(name):
        source = (folder / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
        return ChatTemplate(quantkit.open(folder / VOCABULARY), tokenizer, source)

    return named


def test_qwen35_gives_the_published_ids(folder, tokenizer):
    texts, lines = ((folder / f"{VOCABULARY}.{kind}").read_bytes().decode() for kind in ("inp", "out"))
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines.splitlines(), strict=True):
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == list(map(int, line.split()))


def test_qwen35_splits_hard_text_as_llama_cpp_does(folder, tokenizer, llama_tokenize):
    text = nasty_text(seed=0, length=4000)
    assert tokenizer.encode(text) == llama_tokenize(folder / VOCABULARY, text)


@pytest.mark.parametrize("name", PROMPTS)
def test_the_prompt_of_a_chat(template, name):
    assert template(name).render(CHAT) == PROMPTS[name]
