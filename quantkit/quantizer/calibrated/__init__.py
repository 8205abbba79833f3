"""Quantizing that runs the model on a text, layer by layer: error compensation, and the mix for a size."""
