"""Safetensors checkpoints to GGUF, and any form of MODEL to a local file."""
