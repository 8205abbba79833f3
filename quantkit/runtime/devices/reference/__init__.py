"""Runs nodes in plain NumPy, with float32 activations. The fast devices are tested against this."""
