"""Read, write and multiply every GGML tensor type, and run GGUF models."""

from quantkit.errors import Error

__all__ = ["Error"]
