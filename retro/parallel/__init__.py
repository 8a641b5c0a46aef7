"""Process groups, and layers and losses sharded over them. The only importer of megatron-core."""
