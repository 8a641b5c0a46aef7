"""The Lightning data modules."""

import dataclasses
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from retro.config import DataConfig, RetroConfig
from retro.datasets.packed import PackedDataset
from retro.datasets.pairs import PairDataset
from retro.errors import RetroError, require
from retro.retrieval.database import Database
from retro.storage import StrPath
from retro.training.batches import TrainingBatches, ValidationBatches
from retro.training.module import RetroModule


class BatchingDataModule(pl.LightningDataModule):
    """Feeds a `RetroModule` the sequences that a subclass gives.

    It sets the trainer's gradient accumulation, which follows from the batch sizes in `config`.
    """

    trainer: pl.Trainer
    database: Database | None

    def __init__(self, config: DataConfig | None, seed: int) -> None:
        super().__init__()
        self.config, self.seed = config or DataConfig(), seed

    def training_sequences(self, model: RetroConfig) -> PackedDataset | PairDataset:
        raise NotImplementedError

    def use_database(self, database: Database) -> None:
        self.database = database

    def _agree_on_database(self) -> None:
        """Take the first rank's state of the database, which may be edited while ranks start."""
        if self.database is None:
            return
        state = self.trainer.strategy.broadcast(self.database.state)
        if state != self.database.state:
            same = Database.open(self.database.path).pinned_at(state)
            if same is None:
                raise RetroError(f"{self.database.path} changed as the ranks started; start again")
            self.use_database(same)

    def setup(self, stage: str) -> None:
        self._agree_on_database()
        trainer, module = self.trainer, self.trainer.lightning_module
        assert isinstance(module, RetroModule), "this data module feeds a RetroModule"
        self._group, self._batching = module.data_group, self.config
        stages = module.groups.pipeline.size
        micro_batches = self.config.micro_batches(self._group.size, stages)
        if stages > 1:  # whose schedule takes a whole step, and cuts it up itself
            self._batching = dataclasses.replace(self.config, micro_batch_size=None)
        _, count = self._batching.micro_batches(self._group.size)
        require(
            trainer.accumulate_grad_batches in (1, count),
            "accumulate_grad_batches follows from the batch sizes; set global_batch_size instead",
        )
        trainer.accumulate_grad_batches = count
        module.bind(self.database, self.config.sequence_length, micro_batches)
        self._module = module

    def train_dataloader(self) -> TrainingBatches:
        return TrainingBatches(
            self.training_sequences(self._module.config),
            self._batching,
            self._group,
            self.seed,
            lambda: self.trainer.global_step,
            self.trainer.strategy.root_device,
        )

    def transfer_batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave the batch on the host, where the model reads its layout before copying it."""
        return batch


class RetroDataModule(BatchingDataModule):
    """Feeds a `RetroModule` a database's splits with their neighbours."""

    database: Database

    def __init__(
        self, database: Database | StrPath, config: DataConfig | None = None, seed: int = 0
    ) -> None:
        super().__init__(config, seed)
        opened = database if isinstance(database, Database) else Database.open(database)
        self.database = opened.pinned()
        self.config.check_chunk_size(self.database.chunk_size)
        self.joined_text: Path | None = None  # trained on in place of the training split

    def training_sequences(self, model: RetroConfig) -> PackedDataset:
        database, joined = self.database, self.joined_text
        table = database.open_joined(joined) if joined else database.table("train")
        require(
            not model.retrieves or table.has_neighbors,
            f"{database.path} is too small to train on: no chunk has a neighbour, as those come "
            "from other training documents; prepare a corpus of at least three documents",
        )
        return PackedDataset(table, self.config.sequence_length, model)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._validation = PackedDataset(
            self.database.table("validation"), self.config.sequence_length, self._module.config
        )
        if not len(self._validation):
            self.trainer.limit_val_batches = 0

    def val_dataloader(self) -> ValidationBatches:
        return ValidationBatches(self._validation, self._batching, self._group)


class PairsDataModule(BatchingDataModule):
    """Feeds a `RetroModule` prompts with their completions. Nothing is held out."""

    def __init__(self, pairs: PairDataset, config: DataConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.pairs, self.database = pairs, pairs.database
        pairs.require_fit(
            config.sequence_length, "data.sequence_length", "shorten it, or raise that"
        )

    def use_database(self, database: Database) -> None:
        self.database = self.pairs.database = database

    def training_sequences(self, model: RetroConfig) -> PairDataset:
        return self.pairs

    def val_dataloader(self) -> list[object]:
        return []

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.trainer.limit_val_batches = 0
        groups = self._module.groups
        splits_lengths = groups.pipeline.size * groups.context.size * groups.sequence.size > 1
        if self._module.compiles == "auto":  # padding short pairs would cost more than it saves
            self._module.compiles = False
        if splits_lengths or self._module.compiles:  # which need one shape
            self.pairs.length = self.config.sequence_length
