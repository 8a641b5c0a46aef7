"""The search that people read: whole passages, each of which knows its place in its document."""
