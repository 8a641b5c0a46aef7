"""The sequences that batches are made of: packed text, blends of it, pairs and questions."""
