"""What the architectures share to map checkpoints to GGUF, and GGUF to transformers."""
