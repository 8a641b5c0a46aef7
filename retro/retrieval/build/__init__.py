"""Building and editing a database."""
