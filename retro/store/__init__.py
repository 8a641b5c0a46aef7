"""Tokenized documents in memory-mapped files."""
