"""The Lightning data module."""

import dataclasses
from pathlib import Path

import pytorch_lightning as pl

from retro.config import DataConfig, RetroConfig
from retro.data.store import ABSENT
from retro.errors import require
from retro.retrieval.database import Database
from retro.retrieval.sequences import Sequences
from retro.storage import StrPath
from retro.training.batches import TrainingBatches, ValidationBatches
from retro.training.module import RetroModule
from retro.training.strategy import groups_of


class RetroDataModule(pl.LightningDataModule):
    """Feeds a `RetroModule` a database's splits with their neighbours.

    It sets the trainer's gradient accumulation, which follows from the batch sizes in `config`.
    """

    trainer: pl.Trainer

    def __init__(
        self, database: Database | StrPath, config: DataConfig | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.database = database if isinstance(database, Database) else Database.open(database)
        self.config = config or DataConfig()
        self.config.check_chunk_size(self.database.chunk_size)
        self.seed = seed
        self.joined_text: Path | None = None  # trained on in place of the training split

    def training_sequences(self, model: RetroConfig) -> Sequences:
        database, joined = self.database, self.joined_text
        table = database.open_joined(joined) if joined else database.table("train")
        require(
            not model.retrieves or (table.places[:, 0, 0] != ABSENT).any(),
            f"{database.path} is too small to train on: no chunk has a neighbour, as those come "
            "from other training documents; prepare a corpus of at least three documents",
        )
        return Sequences(table, self.config.sequence_length, model)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        groups = groups_of(trainer)
        self._group, self._batching = groups.data, self.config
        micro_batches = self.config.micro_batches(groups.data.size, groups.pipeline.size)
        if groups.pipeline.size > 1:  # whose schedule takes a whole step, and cuts it up itself
            self._batching = dataclasses.replace(self.config, micro_batch_size=None)
        _, count = self._batching.micro_batches(groups.data.size)
        require(
            trainer.accumulate_grad_batches in (1, count),
            "accumulate_grad_batches follows from the batch sizes; set global_batch_size instead",
        )
        trainer.accumulate_grad_batches = count
        module = trainer.lightning_module
        assert isinstance(module, RetroModule), "this data module feeds a RetroModule"
        module.bind(self.database, self.config.sequence_length, micro_batches)
        self._model = module.config
        self._validation = Sequences(
            self.database.table("validation"), self.config.sequence_length, self._model
        )
        if not len(self._validation):
            trainer.limit_val_batches = 0

    def train_dataloader(self) -> TrainingBatches:
        sequences = self.training_sequences(self._model)
        return TrainingBatches(
            sequences, self._batching, self._group, self.seed, lambda: self.trainer.global_step
        )

    def val_dataloader(self) -> ValidationBatches:
        return ValidationBatches(self._validation, self._batching, self._group)
