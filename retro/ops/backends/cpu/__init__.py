"""Kernels in C++, which are compiled for this processor when first used."""
