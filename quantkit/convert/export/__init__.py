"""The way back: from a GGUF file to a checkpoint folder that transformers loads."""
