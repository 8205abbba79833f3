"""Tiny models whose tensors are changed after they are written, and the comparison of their logits."""

import numpy as np
import pytest

import quantkit
from quantkit.format import open_gguf
from quantkit.reference.decode import decode


def values_of(path):
    with open_gguf(path) as file:
        return {name: decode(tensor.data, tensor.ggml_type) for name, tensor in file.tensors.items()}


def logits(path, tokens, backend="reference", **options):
    return quantkit.load(path, backend=backend, context=64, **options).logits(tokens)


def require_recent(llama_cpp, mark: bytes):
    """`mark` is a string that libllama holds once it has some feature."""
    if mark not in llama_cpp.library("llama").read_bytes():
        pytest.skip(f"this llama.cpp is older than {mark.decode()}")


def largest_difference(got, want):
    return float(np.abs(got - want).max())
