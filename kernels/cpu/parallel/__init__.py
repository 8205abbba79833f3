"""Runs compiled kernels on a pool of threads."""
