"""The back end of a CPU: kernels in C++, which are compiled for the processor when first used."""
