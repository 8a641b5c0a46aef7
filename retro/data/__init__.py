"""Reading corpora, and the memory-mapped token store."""
