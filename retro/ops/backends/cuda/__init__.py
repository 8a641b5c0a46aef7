"""The back end of an NVIDIA GPU."""
