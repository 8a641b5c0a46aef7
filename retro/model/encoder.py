"""The neighbour encoder."""

import torch
from torch import Tensor, nn

from retro.attention.context import CrossStates
from retro.attention.local import EncoderContext
from retro.config import RetroConfig
from retro.model.layers import final_norm
from retro.model.transformer import TransformerStack
from retro.model.weights import encoder_projection, rank_table
from retro.ops.rotary import rotation_for
from retro.parallel.groups import Groups
from retro.parallel.layers import RowLinear


class Encoder(nn.Module):
    """Reads each neighbour in both directions. With no layers, it only normalises embeddings."""

    def __init__(self, config: RetroConfig, groups: Groups) -> None:
        super().__init__()
        self.config, self.projection = config, None
        if config.encoder_width != config.hidden_size:
            self.projection = nn.Parameter(encoder_projection(config))
        self.layers = None
        if config.encoder_num_layers:
            specs = [config.encoder_layer(index) for index in range(config.encoder_num_layers)]
            self.layers, self.rotary_size = (
                TransformerStack(config, specs, groups),
                specs[0].rotary_size,
            )
        self.norm = final_norm(config, config.encoder_width, config.encoder_final_norm)
        self.rank_embedding = rank_table(config, config.encoder_width)
        if config.copy_init:
            # Random layers would blur the tokens that copying needs, so they start silent.
            for module in self.modules():
                if isinstance(module, RowLinear):
                    nn.init.zeros_(module.weight)

    def forward(
        self, x: Tensor, is_token: Tensor, states: Tensor, chunk_is_token: Tensor
    ) -> Tensor:
        """Encode embedded neighbours `x` [c, r, l, hidden] into [c, r, l, encoder's hidden].

        `states` [c, m, hidden] are the decoder's for their chunks. `is_token` [c, r, l] and
        `chunk_is_token` [c, m] are false at padding.
        """
        if self.projection is not None:
            x = nn.functional.linear(x, self.projection).to(x.dtype)
        if self.layers is not None:
            context = EncoderContext(self.config, is_token.flatten(0, 1), self.rotary_size)
            positions = torch.arange(states.shape[1], device=states.device)
            rotation = rotation_for(self.config, positions, self.rotary_size)
            chunks = CrossStates(states, chunk_is_token, rotation)
            x = self.layers(x.flatten(0, 1), context, chunks).view(x.shape)
        if self.rank_embedding is None:
            return self.norm(x)
        ranks = torch.arange(x.shape[1], device=x.device).clamp(max=len(self.rank_embedding) - 1)
        return self.norm(x) + self.rank_embedding[ranks, None]
