"""`Retriever`, the built-in ones, and the index files that they search."""
