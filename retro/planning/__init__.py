"""What a run would need, calculated without allocating it."""
