"""Runs nodes on the CPU kernels."""
