"""The workflows, as functions with typed results. The commands call these, and print."""
