"""NeMo's and Megatron's archives and data, turned into ours."""
