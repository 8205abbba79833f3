"""GGUF files in transformers' own model code, against the runtime."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.convert.checkpoint import Checkpoint
from quantkit.quantizer.recipes import RECIPES
from tests.convert.adapters import ADAPTERS, write_adapted
from tests.convert.adapters import RECORD as ADAPTED
from tests.convert.families import TOKENS as RECORDED_TOKENS
from tests.convert.families import write_family
from tests.convert.hybrids import HYBRIDS
from tests.convert.oracles import sample
from tests.convert.test_families import RECORDED
from tests.kernels.harness import nmse
from tests.models.test_layouts import LAYOUTS, RECENT_LAYOUTS, write_both
from tests.runtime.common import F16_CACHE_ERROR, INT8_MODEL_NMSE, some_tokens
from tests.tiny_models import CASES, write_llama

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")

from quantkit.torch import load  # noqa: E402

TOKENS = some_tokens(40)


def logits_of(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].float().numpy()


@pytest.mark.parametrize("name", [name for name in CASES if name != "bailingmoe2"])
def test_every_architecture_gives_the_runtimes_logits(name, tmp_path):
    path = CASES[name].write(tmp_path / "m.gguf")
    want = quantkit.load(path, backend="reference").logits(TOKENS)
    np.testing.assert_allclose(logits_of(load(path)), want, rtol=0, atol=F16_CACHE_ERROR)


def converted(folder, type_name="F32"):
    Checkpoint(folder, "model").convert(folder / "m.gguf", RECIPES[type_name])
    return folder / "m.gguf"


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_converted_checkpoint_gives_its_own_logits_again(name, tmp_path):
    write_family(tmp_path, name)
    got = sample(logits_of(load(converted(tmp_path)), RECORDED_TOKENS.tolist()))
    np.testing.assert_allclose(got, RECORDED[f"{name} logits"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["reordered-heads", "split-projection", "mamba"])
def test_an_adapter_for_the_checkpoint_fits_the_packed_model(name, tmp_path):
    """Only if every row and column is back in its place. The logits alone would not show that."""
    peft = pytest.importorskip("peft")
    write_family(tmp_path, ADAPTERS[name][0])
    model = load(converted(tmp_path))
    write_adapted(tmp_path, name)
    got = sample(logits_of(peft.PeftModel.from_pretrained(model, tmp_path), RECORDED_TOKENS.tolist()))
    np.testing.assert_allclose(got, json.loads(ADAPTED.read_bytes())[name], rtol=0, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS | RECENT_LAYOUTS)
def test_fused_matrices_are_taken_apart_and_scales_are_refused(layout, tmp_path):
    plain, other = write_both(tmp_path, *(LAYOUTS | RECENT_LAYOUTS)[layout])
    if "scales" in layout:
        with pytest.raises(quantkit.Error, match=r"scales beside its matrices.*quantkit\.load"):
            load(other)
    else:
        np.testing.assert_array_equal(logits_of(load(other)), logits_of(load(plain)))


@pytest.mark.parametrize("name", ["qwen35", "qwen3next", "lfm2moe", "granitehybrid", "nemotron_h_moe"])
def test_a_hybrid_generates_from_packed_weights_of_mixed_types(name, tmp_path):
    path = CASES[name].write(tmp_path / "m.gguf", types={"*attn_gate*": "Q4_0", "*": "Q8_0"})
    model = load(path)
    assert sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) <= path.stat().st_size
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(torch.tensor([TOKENS[:8]]), **options)
    want = quantkit.load(path, backend="reference").logits(result.sequences[0, :-1])[7:]
    assert nmse(torch.cat(result.logits).numpy(), want) < INT8_MODEL_NMSE
    assert np.isfinite(logits_of(load(path, dtype=torch.bfloat16))).all()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granite", {"rope.scaling.finetuned": False}),
        ("granitehybrid", {"rope.scaling.finetuned": True}),
        ("deepseek2", {"leading_dense_block_count": 2}),
        ("qwen35", {"block_count": 3, "nextn_predict_layers": 1}),
    ],
)
def test_variants_give_the_runtimes_logits(name, keys, tmp_path):
    path = CASES[name].but(keys).write(tmp_path / "m.gguf")
    want = quantkit.load(path, backend="reference").logits(TOKENS)
    np.testing.assert_allclose(logits_of(load(path)), want, rtol=0, atol=F16_CACHE_ERROR)


def test_biases_a_tied_head_and_a_table_of_frequencies(tmp_path):
    path = write_llama(tmp_path / "m.gguf", types="Q8_0", biases=True, tied_output=True, rope_freqs=True)
    model, want = load(path), quantkit.load(path, backend="reference").logits(TOKENS)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert nmse(logits_of(model), want) < INT8_MODEL_NMSE
    assert nmse(logits_of(load(path, dtype=torch.bfloat16)), want) < INT8_MODEL_NMSE


def test_gradients_reach_the_input_through_experts(tmp_path):
    model = load(CASES["granitemoe"].write(tmp_path / "m.gguf"))
    x = model.get_input_embeddings()(torch.tensor([TOKENS[:4]])).requires_grad_()
    direction = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    def score(x):
        return model(inputs_embeds=x).logits[0, -1, 7]

    (gradient,) = torch.autograd.grad(score(x), x)
    slope = (score(x + 1e-3 * direction) - score(x - 1e-3 * direction)) / 2e-3
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=0.01)


def test_a_q4_k_m_file_generates_from_packed_weights(tiny_recipe):
    """`bench.torch_weights` does this with real models."""
    path = tiny_recipe("Q4_K_M")
    model = load(path)
    assert (
        sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) <= 1.1 * path.stat().st_size
    )
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(torch.tensor([TOKENS]), **options)
    want = quantkit.load(path).logits(result.sequences[0, :-1])[len(TOKENS) - 1 :]
    assert len(want) == 12
    assert nmse(torch.cat(result.logits).numpy(), want) < INT8_MODEL_NMSE


def test_the_files_sampling_and_suppressed_tokens_are_kept(tmp_path):
    stated = {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 7,
        "tokenizer.ggml.suppress_tokens": [9],
    }
    config = load(write_llama(tmp_path / "m.gguf", metadata=stated)).generation_config
    assert (config.do_sample, config.temperature, config.top_k, config.suppress_tokens) == (True, 0.5, 7, [9])
    assert not load(write_llama(tmp_path / "plain.gguf")).generation_config.do_sample


def test_what_transformers_lacks_is_named(tmp_path):
    with pytest.raises(quantkit.Error, match=r"architecture bailingmoe2.*quantkit\.load"):
        load(CASES["bailingmoe2"].write(tmp_path / "ling.gguf"))
    with pytest.raises(quantkit.Error, match="layers of different sizes"):
        load(write_llama(tmp_path / "m.gguf", kv_heads=[2, 4]))
    with pytest.raises(quantkit.Error, match="no device 'tpu'"):
        load(tmp_path / "m.gguf", device="tpu")


def test_what_transformers_lacks_is_refused_before_it_is_converted(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / "cache"))
    write_family(tmp_path / "ling", "ling")
    with pytest.raises(quantkit.Error, match="architecture bailingmoe2"):
        load(tmp_path / "ling")
    assert not list(tmp_path.rglob("*.gguf"))
