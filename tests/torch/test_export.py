"""The checkpoint folders of `dequant` in transformers, against the runtime."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.convert.export.tokenizer import tokenizer_json
from quantkit.models import architectures
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.convert.test_export import exported
from tests.runtime.common import F16_CACHE_ERROR
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES, tokenizer_metadata, write_llama
from tests.torch.test_transformers import TOKENS, logits_of, torch

transformers = pytest.importorskip("transformers")

MODELS = {
    n: case for n, case in (CASES | DECODERS).items() if case.architecture in architectures("torch_config")
}
SAMPLE = ["llama-experts", "deepseek2", "gemma4-experts", "phi3", "mistral3", "qwen35moe", "nemotron_h_moe"]
TEXT = "The rain's  on the hill,\n\n  12345 ünï 日本語 🙂 <|im_end|> and<|im_start|>then "


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", MODELS if os.environ.get("QUANTKIT_ALL_EXPORTS") else SAMPLE)
def test_the_folder_gives_the_runtimes_logits(name, tmp_path):
    case, tensors = MODELS[name], {}
    if case.architecture == "gemma4":  # as in real files: the first pairs turn, and the others never
        pairs = case.keys.get("attention.key_length", 64) // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    tokens = TOKENS * 2 if name == "phi3" else TOKENS  # transformers takes the long table only for long texts
    path = case.write(tmp_path / "m.gguf", tensors=tensors)
    model = loaded(exported(path, tmp_path / "back", "--shard-size", "2MB"))
    want = quantkit.load(path, backend="reference").logits(tokens)
    np.testing.assert_allclose(logits_of(model, tokens), want, rtol=0, atol=F16_CACHE_ERROR)


def test_biases_a_tied_head_and_the_files_sampling(tmp_path):
    stated = {"general.sampling.temp": 0.6, "tokenizer.ggml.suppress_tokens": [9]}
    tensors = {f"blk.{n}.attn_output.bias": None for n in range(2)}
    path = write_llama(tmp_path / "m.gguf", biases=True, tied_output=True, metadata=stated, tensors=tensors)
    model, want = loaded(exported(path, tmp_path / "back")), quantkit.load(path, backend="reference")
    np.testing.assert_allclose(logits_of(model, TOKENS), want.logits(TOKENS), rtol=0, atol=F16_CACHE_ERROR)
    config = model.generation_config
    assert (config.do_sample, config.temperature, config.suppress_tokens) == (True, 0.6, [9])
    assert loaded(exported(path, tmp_path / "half", "--dtype", "bf16")).dtype == torch.bfloat16


def sentence_piece():
    """The same letters and merges, with scores in their place."""
    words = [token.replace("Ġ", "▁") for token in tokenizer_metadata(496)["tokenizer.ggml.tokens"]]
    tokens = [*words[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *"▁etaoinshrdlu,Tü", *words[259:]]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 3 + [6] * 256 + [1] * 253,
        "tokenizer.ggml.scores": np.random.default_rng(0).uniform(-9, 0, 512).tolist(),
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.add_bos_token": True,
    }


@pytest.mark.parametrize("keys", [{"tokenizer.ggml.pre": "tekken"}, sentence_piece()], ids=["bpe", "spm"])
def test_the_tokenizer_and_the_templates_give_the_runtimes_ids(keys, tmp_path):
    keys = keys | {"tokenizer.chat_template.tool_use": "{{ bos_token }}tools"}
    file = quantkit.open(write_llama(tmp_path / "m.gguf", layers=1, metadata=keys))
    theirs = transformers.AutoTokenizer.from_pretrained(exported(file.path, tmp_path / "back"))
    ours, messages = Tokenizer(file), [{"role": "user", "content": "there is the rose"}]
    assert theirs(TEXT).input_ids == (ids := ours.encode(TEXT))
    assert theirs.decode(ids, skip_special_tokens=True) == ours.decode(ids)
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert chat == ChatTemplate(file, ours).render(messages)
    assert theirs.apply_chat_template(messages, tools=[], tokenize=False) == "<|endoftext|>tools"


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_real_vocabularies_give_the_runtimes_ids(name):
    import tokenizers

    if not (models := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS does not name llama.cpp's models folder")
    ours = Tokenizer(file := quantkit.open(Path(models, f"ggml-vocab-{name}.gguf")))
    theirs = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(file, ours)))
    for text in Path(f"{file.path}.inp").read_text("utf-8").split("\n__ggml_vocab_test__\n"):
        assert theirs.encode(text).ids == ours.encode(text), text
