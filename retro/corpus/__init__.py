"""Finding and reading files, and turning what users pass into documents."""
