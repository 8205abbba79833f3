"""Safetensors checkpoints to GGUF, and edits of a GGUF file's metadata."""
