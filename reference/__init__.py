"""Block layouts and NumPy decoders: the definition of correct for every backend."""
