"""ColossalAI's names for paged attention and tensor-parallel inference."""

from retro.compat.colossalai.attention import PagedAttention, convert_kvcache, copy_to_cache
from retro.compat.colossalai.engine import ShardConfig, TPInferEngine

__all__ = ["PagedAttention", "ShardConfig", "TPInferEngine", "convert_kvcache", "copy_to_cache"]
