"""The vocab-parallel output head."""

from functools import partial

import torch
from torch import Tensor, nn

from retro.ops.backends import backend_for
from retro.ops.backends.base import LOWEST_LOGIT
from retro.ops.loss import map_slices
from retro.parallel.collectives import all_gather, all_reduce, copy_to_tp_region
from retro.parallel.sharding import Sharding


class Head(nn.Module):
    """Projects hidden states onto this rank's shard of the vocabulary.

    The methods take the weight as `table`, which is the embedding's weight if the two are tied. An
    untied head is built from a full starting `weight`, and keeps its own shard of that. The
    products are multiplied by `scale` before any bias is added.
    """

    def __init__(
        self,
        vocabulary: Sharding,
        bias: bool,
        weight: Tensor | None = None,
        softcap: float | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.vocabulary, self.group, self.softcap = vocabulary, vocabulary.group, softcap
        self.scale = scale
        self.bias = nn.Parameter(torch.zeros(vocabulary.local_size)) if bias else None
        self.weight = None if weight is None else nn.Parameter(vocabulary.shard(weight))
        self.shardings = {name: vocabulary for name, _ in self.named_parameters()}

    def forward(self, hidden: Tensor, table: Tensor) -> Tensor:
        """Return this rank's logits [..., its shard of the vocabulary]."""
        backend = backend_for(hidden, self.training)
        hidden = copy_to_tp_region(self._scaled(hidden), self.group)
        logits = backend.linear(hidden, table, self.bias)
        return self._without_padding(self._capped(logits), torch.finfo(logits.dtype).min)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale

    def _capped(self, logits: Tensor) -> Tensor:
        if self.softcap is None:
            return logits
        return (logits / self.softcap).tanh() * self.softcap

    def _without_padding(self, x: Tensor, fill: float) -> Tensor:
        """Fill the entries of `x` [..., local vocabulary] that only pad the shard."""
        if self.vocabulary.unpadded_size == x.shape[-1]:
            return x
        columns = torch.arange(x.shape[-1], device=x.device)
        return x.masked_fill(columns >= self.vocabulary.unpadded_size, fill)

    def logits(self, hidden: Tensor, table: Tensor) -> Tensor:
        """Return the logits [..., vocabulary], gathered on every rank."""
        return all_gather(self(hidden, table), self.group)[..., : self.vocabulary.size]

    def loss_rows(self, hidden: Tensor) -> int:
        """Return how many tokens' logits may exist at once."""
        return backend_for(hidden).loss_rows(self.vocabulary.local_size)

    def log_probabilities(self, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """Return log p of `ids` [..., k], in fp32 at least.

        As in Megatron's `vocab_parallel_cross_entropy`, the logits are never gathered.
        """
        rows = hidden.flatten(0, -2), ids.flatten(0, -2)
        score = partial(self._log_probabilities, table)
        return map_slices(score, rows, self.loss_rows(hidden)).view(ids.shape)

    def _log_probabilities(self, table: Tensor, hidden: Tensor, ids: Tensor) -> Tensor:
        backend, group = backend_for(hidden), self.group
        if group.size == 1:
            chosen, lse = backend.select_logits(self._loss_logits(hidden, table, self.bias), ids)
            return chosen - lse
        bias = table.new_zeros(len(table)) if self.bias is None else self.bias
        bias = self._without_padding(bias, LOWEST_LOGIT)
        logits = self._loss_logits(copy_to_tp_region(hidden, group), table, bias)
        is_held, columns = self.vocabulary.locate(ids)
        chosen, lse = backend.select_logits(logits, columns)
        global_lse = all_gather(lse, group).logsumexp(-1, keepdim=True)
        return all_reduce(chosen * is_held, group) - global_lse

    def _loss_logits(self, hidden: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        logits = backend_for(hidden).loss_logits(self._scaled(hidden), table, bias)
        if self.softcap is None:
            return logits
        return self._without_padding(self._capped(logits), LOWEST_LOGIT)  # which the cap has raised
