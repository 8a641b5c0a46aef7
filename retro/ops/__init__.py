"""Stateless tensor functions. `backends` runs the hot ones, and `reference` is their oracle."""
