"""Read, write and multiply every GGML tensor type, and run GGUF models."""

import os

from quantkit.api import dequantize, load, matmul, open, quantize, quantize_model
from quantkit.errors import Error

__all__ = ["Error", "dequantize", "load", "matmul", "open", "quantize", "quantize_model"]

# Python started in a checkout imports this folder, not the installed one. Two subpackages lie beside it.
if not os.path.isdir(os.path.join(__path__[0], "reference")):
    __path__.append(os.path.dirname(__path__[0]))
