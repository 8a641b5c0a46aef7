"""A norm over channels that are sharded."""

import torch
from torch import Tensor, nn

from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import enter_shards, sum_shards
from retro.parallel.sharding import Sharding


class ShardedNorm(nn.Module):
    """LayerNorm, or RMSNorm if not `centred`, within each of `parts` equal runs of `channels`.

    Ranks share their sums, so the result does not depend on how the channels are dealt.
    """

    def __init__(self, channels: Sharding, parts: int, epsilon: float, centred: bool) -> None:
        super().__init__()
        self.channels, self.parts, self.epsilon = channels, parts, epsilon
        self.weight = nn.Parameter(torch.empty(channels.local_size))
        self.bias = nn.Parameter(torch.empty(channels.local_size)) if centred else None
        self.shardings = {name: channels for name, _ in self.named_parameters()}
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(self.channels.shard(self.weight.new_ones(self.channels.size)))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """[..., this rank's channels] -> the same."""
        with torch.autocast(x.device.type, enabled=False):
            wide = x.to(wide_dtype(x))
            # [channels, parts], true where a channel lies. One that pads a shard lies in none.
            numbers = self.channels.start + torch.arange(x.shape[-1], device=x.device)
            part = numbers[:, None] // (self.channels.size // self.parts)
            members = (part == torch.arange(self.parts, device=x.device)).to(wide.dtype)
            if self.bias is not None:
                wide = wide - self._means(wide, members)
            wide = wide * (self._means(wide.square(), members) + self.epsilon).rsqrt()
        scaled = wide * self.weight
        return (scaled if self.bias is None else scaled + self.bias).to(x.dtype)

    def _means(self, x: Tensor, members: Tensor) -> Tensor:
        """For each channel, the mean of `x` over its part."""
        group = self.channels.group
        sums = enter_shards(sum_shards(x @ members, group), group)
        return (sums * (self.parts / self.channels.size)) @ members.T
