"""Kernels generated for the host CPU. docs/cpu.md explains the design."""
