"""Blending: several corpora, each with its share of the sequences and its own validation."""
