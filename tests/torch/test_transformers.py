"""GGUF files in transformers' own model code, against the runtime."""

import numpy as np
import pytest

import quantkit
from tests.kernels.harness import nmse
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
