"""The sequences that batches are made of: packed text, and prompts with their completions."""
