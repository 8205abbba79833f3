"""Projectors, which turn an image into vectors for a decoder: the preprocessing and the graph of each."""
