"""Finding near-duplicate documents, and keeping them apart."""
