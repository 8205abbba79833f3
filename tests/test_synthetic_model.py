from bench.synthetic import LAYERS, q4_k_m_types
from quantkit.format import open_gguf
from tests.tiny_models import write_llama


def tensor_types(path):
    return {name: tensor.type for name, tensor in open_gguf(path).tensors.items()}


def test_types_are_those_that_llama_quantize_gives_q4_k_m(llama_cpp, tmp_path):
    narrow = {"layers": LAYERS, "ffn": 256, "heads": 32, "kv_heads": 4, "key_length": None}
    source = write_llama(tmp_path / "source.gguf", **narrow)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "Q4_K_M")
    ours = write_llama(tmp_path / "ours.gguf", **narrow, types=q4_k_m_types(LAYERS))
    assert tensor_types(ours) == tensor_types(theirs)
