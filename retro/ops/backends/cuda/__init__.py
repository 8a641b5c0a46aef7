"""The CUDA back end: PyTorch's flash attention, and our Triton kernels."""
