"""Read, write and multiply every GGML tensor type, and run GGUF models."""

from quantkit.api import dequantize, load, matmul, open, quantize
from quantkit.errors import Error

__all__ = ["Error", "dequantize", "load", "matmul", "open", "quantize"]
