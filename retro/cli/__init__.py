"""The commands. The only importer of Hydra."""
