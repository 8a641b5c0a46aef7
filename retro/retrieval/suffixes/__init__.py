"""The suffix index: where the last tokens of a text stand in the database, and what followed."""
