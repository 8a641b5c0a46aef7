"""Saving and loading tensors, whatever their sharding. Nothing here is pickled."""
