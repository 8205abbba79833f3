"""Kernels generated for the host CPU. docs/cpu-kernels.md explains the design."""
