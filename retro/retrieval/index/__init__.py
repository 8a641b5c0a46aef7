"""`Retriever`, and its lexical, dense and hybrid kinds."""
