"""The CPU back end. Its C++ kernels, in `source/`, are compiled when they are first used."""
