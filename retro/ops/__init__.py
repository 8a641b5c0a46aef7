"""Stateless tensor functions. `reference` holds the plain forms that the fast ones must equal."""
