"""Adding up the losses of a validation or a test, under each condition."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.datasets.packed import Condition
from retro.model.inputs import count_targets
from retro.parallel.collectives import raw_all_reduce
from retro.parallel.groups import Group
from retro.training.batches import BlendBatch, Inputs, plain_inputs

ValidationBatch = dict[Condition, list[Inputs]] | BlendBatch | Inputs

_CONDITION_SUFFIXES = {"retrieval": "", "random": "_random"}  # of a metric's name


def corpus_metrics(name: str, corpora: Iterable[str]) -> list[str]:
    """Return the keys under which `LossSums.means` gives the losses on a blend's `corpora`."""
    return [f"{name}{x}/{corpus}" for corpus in corpora for x in _CONDITION_SUFFIXES.values()]


class LossSums:
    """The sums of an epoch's losses on one rank. `loss_sum_of` runs the model on a micro-batch."""

    def __init__(self, config: RetroConfig, loss_sum_of: Callable[[Inputs], Tensor]) -> None:
        self._config, self._loss_sum_of = config, loss_sum_of
        self._sums: dict[str, Tensor] = {}  # by a metric's suffix: [loss, count of targets]
        self._shares: dict[str, float] = {}  # of a blend's corpora

    def add(self, batch: ValidationBatch, dataloader_idx: int | None = None) -> None:
        """Add up a batch's losses, separately with real and with random neighbours."""
        if isinstance(batch, BlendBatch):
            self._shares = batch.shares
            for corpus, own_batch in batch.batches.items():
                self._add(own_batch, f"/{corpus}")
            return
        conditions: Any = batch
        if not (isinstance(batch, Mapping) and "retrieval" in batch):
            conditions = {"retrieval": [plain_inputs(batch)]}
        self._add(conditions, "" if dataloader_idx is None else f"/loader_{dataloader_idx}")

    def _add(self, conditions: dict[Condition, list[Inputs]], ending: str) -> None:
        for condition, micro_batches in conditions.items():
            suffix = _CONDITION_SUFFIXES[condition] + ending
            for inputs in micro_batches:
                loss_sum = self._loss_sum_of(inputs)
                targets = count_targets(self._config, inputs["input_ids"], inputs["targets"])
                count = loss_sum.new_full((), targets, dtype=torch.double)
                sums = torch.stack([loss_sum.double(), count])
                self._sums[suffix] = self._sums.get(suffix, 0) + sums

    def means(self, name: str, data_group: Group) -> dict[str, float]:
        """Return the losses over all ranks' targets, under keys that start with `name`."""
        metrics = {}
        for suffix, sums in self._sums.items():
            loss_sum, count = raw_all_reduce(sums, data_group).tolist()
            metrics[name + suffix] = loss_sum / max(1, count)
        for suffix in _CONDITION_SUFFIXES.values():
            metrics |= self._blended(name + suffix, metrics)
        return metrics

    def _blended(self, key: str, metrics: dict[str, float]) -> dict[str, float]:
        """Return under `key` the mean of any corpora's losses, weighted by their shares."""
        shares = {f"{key}/{corpus}": share for corpus, share in self._shares.items()}
        scored = [name for name in shares if name in metrics]
        if not scored:
            return {}
        total = sum(shares[name] for name in scored)
        return {key: sum(shares[name] / total * metrics[name] for name in scored)}
