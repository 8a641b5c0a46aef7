"""The output head, sharded by token."""

import torch
from torch import Tensor, nn

from retro.ops.cross_entropy import chosen_and_total
from retro.ops.linear import linear
from retro.parallel.collectives import enter_shards, join_shards, sum_shards
from retro.parallel.sharding import Sharding


class Head(nn.Module):
    """Scores `hidden` [..., hidden] against this rank's rows of a `table`.

    That is the embedding's weight, or the head's own if it starts from a whole `weight`.
    """

    def __init__(self, vocabulary: Sharding, bias: bool, weight: Tensor | None = None) -> None:
        super().__init__()
        self.vocabulary, self.group = vocabulary, vocabulary.group
        self.bias = nn.Parameter(torch.zeros(vocabulary.local_size)) if bias else None
        self.weight = None if weight is None else nn.Parameter(vocabulary.shard(weight))
        self.shardings = {name: vocabulary for name, _ in self.named_parameters()}

    def forward(self, hidden: Tensor, table: Tensor) -> Tensor:
        """This rank's logits [..., its share of the vocabulary]."""
        logits = linear(enter_shards(hidden, self.group), table, self.bias)
        real = self.vocabulary.size - self.vocabulary.start
        if real >= logits.shape[-1]:
            return logits
        is_padding = torch.arange(logits.shape[-1], device=logits.device) >= real
        return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min)

    def logits(self, hidden: Tensor, table: Tensor) -> Tensor:
        """[..., vocabulary], whole on every rank."""
        return join_shards(self(hidden, table), self.group)[..., : self.vocabulary.size]

    def log_probabilities(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """log p of `ids` [..., k], in fp32 at least. No rank holds all of its logits at once."""
        bias: Tensor | None = self.bias
        if (real := self.vocabulary.real_size) < len(table):
            table, bias = table[:real], None if bias is None else bias[:real]
        chosen, total = chosen_and_total(
            enter_shards(hidden, self.group), table, bias, ids - self.vocabulary.start
        )
        totals = join_shards(total, self.group)
        return sum_shards(chosen, self.group) - totals.logsumexp(-1, keepdim=True)
