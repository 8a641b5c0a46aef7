"""The neighbour encoder."""

import torch
from torch import Tensor, nn

from retro.attention.context import CrossStates
from retro.attention.local import EncoderContext
from retro.config import RetroConfig
from retro.model.norms import final_norm
from retro.model.transformer import TransformerStack
from retro.model.weights import encoder_projection, rank_table
from retro.ops.deferred import zeros
from retro.ops.rotary import rotation_for
from retro.parallel.groups import Groups
from retro.parallel.layers import RowLinear


class Encoder(nn.Module):
    """A bidirectional transformer over each neighbour, which also reads the retrieving chunk.

    With no layers, it only normalises the embeddings.
    """

    def __init__(self, config: RetroConfig, groups: Groups) -> None:
        super().__init__()
        self.config = config
        self.projection = None
        if config.encoder_width != config.hidden_size:
            self.projection = nn.Parameter(encoder_projection(config))
        self.layers = None
        if config.encoder_num_layers:
            specs = [config.encoder_layer(index) for index in range(config.encoder_num_layers)]
            self.layers = TransformerStack(config, specs, groups)
            self.rotary_size = specs[0].rotary_size
        self.norm = final_norm(config, config.encoder_width, config.encoder_final_norm)
        self.rank_embedding = rank_table(config, config.encoder_width)
        if config.copy_init:
            # Random layers would blur the tokens that copying needs, so they start silent.
            for module in self.modules():
                if isinstance(module, RowLinear):
                    module.weight = nn.Parameter(zeros(*module.weight.shape))

    def forward(
        self, x: Tensor, is_token: Tensor, chunk_states: Tensor, chunk_is_token: Tensor
    ) -> Tensor:
        """Encode embedded neighbours `x` [c, r, l, hidden] into [c, r, l, encoder's width].

        `chunk_states` [c, m, hidden] are the decoder's states for their chunks. `is_token`
        [c, r, l] and `chunk_is_token` [c, m] are false at padding.
        """
        if self.projection is not None:
            x = nn.functional.linear(x, self.projection).to(x.dtype)
        if self.layers is not None:
            context = EncoderContext(self.config, is_token.flatten(0, 1), self.rotary_size)
            positions = torch.arange(chunk_states.shape[1], device=chunk_states.device)
            rotation = rotation_for(self.config, positions, self.rotary_size)
            chunks = CrossStates(chunk_states, chunk_is_token, rotation)
            x = self.layers(x.flatten(0, 1), context, chunks).view(x.shape)
        if self.rank_embedding is None:
            return self.norm(x)
        ranks = torch.arange(x.shape[1], device=x.device).clamp(max=len(self.rank_embedding) - 1)
        return self.norm(x) + self.rank_embedding[ranks, None]


def neighbor_states(
    config: RetroConfig, ids: Tensor, encoded: Tensor, is_table: bool = False
) -> CrossStates:
    """Give the encoder's output the mask and rotation with which the decoder reads it.

    `encoded` is the neighbours `ids` [c, r, l] as [c, r, l, width], or else if `is_table` a table
    [vocabulary, width].
    """
    is_token = ids != config.pad_id
    positions = torch.arange(ids.shape[-1], device=ids.device)
    if config.align_continuation:
        # A window starts at its chunk's last token, level with the neighbour's token m - 1.
        positions = positions - (config.chunk_size - 1)
    rows = ids.where(is_token, 0) if is_table else None
    return CrossStates(encoded, is_token, rotation_for(config, positions), rows)
