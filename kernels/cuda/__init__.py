"""CUDA kernels, compiled by NVRTC for the card at hand, and the driver calls that both GPU backends use."""
