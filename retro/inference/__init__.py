"""Generating text from a paged cache. `core.py` walks through one step."""
