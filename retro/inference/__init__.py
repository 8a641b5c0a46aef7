"""Generating text from a paged cache."""
