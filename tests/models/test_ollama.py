"""What Ollama's converter writes for models other than Gemma 3 either runs rightly or is refused by name."""

import numpy as np
import pytest

import quantkit
from quantkit.text.tokenizer import Tokenizer
from tests.embed.models import write_encoder
from tests.tiny_decoders import DECODERS
from tests.tiny_models import CASES

ROW = np.ones(32, np.float32)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "mark"),
    [
        ("gpt-oss", {"general.architecture": "gptoss"}, {}, "gptoss"),
        ("mistral3", {"mistral3.rope.scaling_beta": 0.1}, {}, "scaling_beta"),
        ("mistral3", {}, {"v.patch_conv.weight": ROW}, "v.patch_conv"),
        ("qwen35", {}, {"blk.0.ssm_dt.bias": None, "blk.0.ssm_dt": ROW}, "ssm_dt"),
        ("gemma3", {"gemma3.attention.causal": False}, {"dense.0.weight": ROW}, "dense.0"),
    ],
)
def test_its_own_layouts_are_refused(name, metadata, tensors, mark, tmp_path):
    path = (CASES | DECODERS)[name].write(tmp_path / "blob", metadata=metadata, tensors=tensors)
    with pytest.raises(quantkit.Error, match=f"Ollama's own layout .*{mark}.*checkpoint"):
        quantkit.load(path)


@pytest.mark.parametrize("name", ["bert", "nomic-bert"])
def test_its_encoders_run(name, tmp_path):
    keys = {f"{name}.normalize_embeddings": True, "tokenizer.ggml.cls_token_id": 2}
    paths = write_encoder(tmp_path / "blob", name, metadata=keys), write_encoder(tmp_path / "m.gguf", name)
    np.testing.assert_array_equal(*(quantkit.load(path, backend="reference").embed(["a"]) for path in paths))


def test_its_gemma4_runs_as_text_and_merges_by_rank_whatever_its_kind_says(tmp_path):
    tokens = ["<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "c", "ab", "bc"]
    keys = {"model": "llama", "pre": "gemma4", "tokens": tokens, "merges": ["b c", "a b"]}
    keys |= {
        "scores": [-float(number) for number in range(len(tokens))],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    keys |= {"token_type": [3, 3] + [6] * 256 + [1] * 5, "add_space_prefix": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    encoders = dict.fromkeys(["v.blk.0.attn_q.weight", "a.blk.0.attn_q.weight", "mm.a.fc.weight"], ROW)
    case = DECODERS["gemma4"]
    blob = case.write(
        tmp_path / "blob",
        vocab=len(tokens),
        metadata=metadata | {"gemma4.vision.block_count": 1},
        tensors=encoders,
    )
    ids = Tokenizer(quantkit.open(blob)).encode("abc")
    assert [tokens[token] for token in ids] == ["<bos>", "a", "bc"]
    usual = case.write(tmp_path / "m.gguf", vocab=len(tokens), metadata=metadata)
    np.testing.assert_array_equal(
        *(quantkit.load(path, backend="reference").logits(ids) for path in (blob, usual))
    )
