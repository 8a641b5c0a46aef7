"""Indexes, neighbour search, and the `Database`."""
