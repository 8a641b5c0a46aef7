"""Contexts: what a forward pass attends to. Layers project, and their context attends."""
