from bench.synthetic import Llama, write_synthetic
from quantkit.format import open_gguf
from tests.tiny_models import write_llama


def tensor_types(path):
    return {name: tensor.type for name, tensor in open_gguf(path).tensors.items()}


def test_types_are_those_that_llama_quantize_gives_q4_k_m(llama_cpp, tmp_path):
    shape = {"layers": 22, "width": 512, "ffn": 256, "heads": 32, "kv_heads": 4}
    source = write_llama(tmp_path / "source.gguf", **shape, key_length=None)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "Q4_K_M")
    write_synthetic(tmp_path / "ours.gguf", Llama("narrow", "Q4_K_M", **shape, vocab=512))
    assert tensor_types(tmp_path / "ours.gguf") == tensor_types(theirs)
