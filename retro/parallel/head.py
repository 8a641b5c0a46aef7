"""The output head, sharded by token."""

from functools import partial

import torch
from torch import Tensor, nn

from retro.ops.backends import backend_for
from retro.ops.backends.base import LOWEST_LOGIT
from retro.ops.loss import map_chunks
from retro.parallel.collectives import all_gather, all_reduce, copy_to_tp_region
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
        backend = backend_for(hidden, self.training)
        logits = backend.linear(copy_to_tp_region(hidden, self.group), table, self.bias)
        return self._without_padding(logits, torch.finfo(logits.dtype).min)

    def _without_padding(self, x: Tensor, fill: float) -> Tensor:
        """Fill the entries of `x` [..., this rank's share] that only even out the shards."""
        if self.vocabulary.real_size == x.shape[-1]:
            return x
        numbers = torch.arange(x.shape[-1], device=x.device)
        return x.masked_fill(numbers >= self.vocabulary.real_size, fill)

    def logits(self, hidden: Tensor, table: Tensor) -> Tensor:
        """[..., vocabulary], whole on every rank."""
        return all_gather(self(hidden, table), self.group)[..., : self.vocabulary.size]

    def loss_rows(self, hidden: Tensor) -> int:
        """Return how many tokens' logits may exist at once."""
        return backend_for(hidden).loss_rows(self.vocabulary.local_size)

    def log_probabilities(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """Return log p of `ids` [..., k], in fp32 at least. Logits never leave their rank."""
        rows = hidden.flatten(0, -2), ids.flatten(0, -2)
        score = partial(self._log_probabilities, table)
        return map_chunks(score, rows, self.loss_rows(hidden)).view(ids.shape)

    def _log_probabilities(self, table: Tensor, hidden: Tensor, ids: Tensor) -> Tensor:
        backend, group = backend_for(hidden), self.group
        if group.size == 1:
            chosen, lse = backend.select_logits(backend.loss_logits(hidden, table, self.bias), ids)
            return chosen - lse
        bias = table.new_zeros(len(table)) if self.bias is None else self.bias
        bias = self._without_padding(bias, LOWEST_LOGIT)
        logits = backend.loss_logits(copy_to_tp_region(hidden, group), table, bias)
        is_held, columns = self.vocabulary.locate(ids)
        chosen, lse = backend.select_logits(logits, columns)
        global_lse = all_gather(lse, group).logsumexp(-1, keepdim=True)
        return all_reduce(chosen * is_held, group) - global_lse
