"""NeMo's RETRO classes, with its arguments, layouts and state dicts. See `docs/nemo.md`."""

from retro.compat.nemo.basics import (
    AttnMaskType,
    LayerType,
    RotaryEmbedding,
    apply_rotary_pos_emb,
    build_attention_mask_3d,
    init_method_normal,
    scaled_init_method_normal,
)
from retro.compat.nemo.cross_attention import ParallelChunkedCrossAttention
from retro.compat.nemo.decoder import MegatronRetrievalTransformerDecoderModule
from retro.compat.nemo.distributed import NLPDDPStrategy, initialize_model_parallel_for_nemo
from retro.compat.nemo.encoder import MegatronRetrievalTransformerEncoderModule
from retro.compat.nemo.model import MegatronRetrievalTokenLevelEncoderDecoderModule

__all__ = [
    "AttnMaskType",
    "LayerType",
    "MegatronRetrievalTokenLevelEncoderDecoderModule",
    "MegatronRetrievalTransformerDecoderModule",
    "MegatronRetrievalTransformerEncoderModule",
    "NLPDDPStrategy",
    "ParallelChunkedCrossAttention",
    "RotaryEmbedding",
    "apply_rotary_pos_emb",
    "build_attention_mask_3d",
    "init_method_normal",
    "initialize_model_parallel_for_nemo",
    "scaled_init_method_normal",
]
