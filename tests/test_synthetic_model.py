from dataclasses import replace

import numpy as np
import pytest

from bench.synthetic import HYBRIDS, QWEN35_35B, WINDOWED, Llama, write_synthetic
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.tiny_models import write_llama


def tensor_types(path):
    return {name: tensor.type for name, tensor in open_gguf(path).tensors.items()}


def test_types_are_those_that_llama_quantize_gives_q4_k_m(llama_cpp, tmp_path):
    shape = {"layers": 22, "width": 512, "ffn": 256, "heads": 32, "kv_heads": 4}
    source = write_llama(tmp_path / "source.gguf", **shape, key_length=None)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "Q4_K_M")
    write_synthetic(tmp_path / "ours.gguf", Llama("narrow", "Q4_K_M", **shape, vocab=512))
    assert tensor_types(tmp_path / "ours.gguf") == tensor_types(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS | WINDOWED)
def test_other_shapes_have_llama_quantizes_types_too(llama_cpp, tmp_path, name):
    shaped = (HYBRIDS | WINDOWED)[name]
    source = shaped.narrow().write(tmp_path / "source.gguf", {"*": "F16"})
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", shaped.recipe)
    write_synthetic(tmp_path / "ours.gguf", shaped.narrow())
    assert tensor_types(tmp_path / "ours.gguf") == tensor_types(theirs)


def test_a_mixtures_tokens_spread_over_its_experts(tmp_path):
    """Or a prompt would read a few experts only, and seem faster than it is."""
    narrow = QWEN35_35B.narrow()
    write_synthetic(
        path := tmp_path / "model.gguf", replace(narrow, model=narrow.model.but({"expert_count": 32}))
    )
    engine, counts = Engine(open_gguf(path), Settings(context=128, backend="cpu")), []
    for expert in range(32):
        engine.taps["blk.2.ffn_up_exps.weight", expert] = lambda rows: counts.append(len(rows))
    assert np.isfinite(engine.next_logits(list(range(128)))).all()
    assert len(counts) == 32
    assert max(counts) < 2 * np.mean(counts)
