"""Tunes the scales and norms of a quantized model, so that its logits come nearer the exact ones."""
