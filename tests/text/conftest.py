import json

import pytest


@pytest.fixture
def llama_tokenize(llama_cpp, tmp_path):
    """`llama_tokenize(model, text, *flags)` gives llama.cpp's ids."""

    def tokenize(model, text, *flags):
        source = tmp_path / "text.txt"
        source.write_bytes(text.encode())
        options = ("--ids", "--no-escape", "--log-disable", *flags)
        return json.loads(llama_cpp.run("llama-tokenize", "-m", model, "-f", source, *options).stdout)

    return tokenize
