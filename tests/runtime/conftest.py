import pytest

from tests.tiny_models import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Within one layer, Q, K and V differ in type, and so do gate and up."""
    types = {
        "token_embd*": "Q6_K",
        "*attn_q*": "Q4_K",
        "*attn_k*": "F16",
        "*attn_v*": "Q8_0",
        "*ffn_gate*": "IQ4_NL",
        "*ffn_up*": "F32",
        "*": "Q4_0",
    }
    path = tmp_path_factory.mktemp("mixed") / "mixed.gguf"
    return write_llama(path, layers=4, types=types, tied_output=True, biases=True, context_length=4096)
