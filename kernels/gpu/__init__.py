"""What the CUDA and Triton kernels share."""
