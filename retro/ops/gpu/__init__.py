"""Triton kernels. Only `retro.ops.kernels` imports them, as Triton is an extra."""
