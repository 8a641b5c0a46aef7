"""The Lightning data modules."""

import dataclasses
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pytorch_lightning as pl

from retro.config import DataConfig, RetroConfig, RunConfig
from retro.corpus.inputs import Examples
from retro.corpus.pairs import Pairs
from retro.datasets.examples import ExampleDataset
from retro.datasets.packed import PackedDataset
from retro.datasets.pairs import PairDataset
from retro.datasets.questions import QuestionDataset
from retro.errors import require
from retro.retrieval.database import Database
from retro.retrieval.neighbors import neighbors_read_by
from retro.retrieval.tables import RetrievalTable
from retro.storage import StrPath
from retro.tokenizer import Tokenizer
from retro.training.batches import TrainingBatches, ValidationBatches
from retro.training.module import RetroModule

OTHER_NEIGHBORS = "training began with other neighbours, from other arrays or another retriever"


class BatchingDataModule(pl.LightningDataModule):
    """A data module that feeds a `RetroModule` the sequences that a subclass gives.

    It sets the trainer's gradient accumulation, which follows from the batch sizes in `config`.
    """

    trainer: pl.Trainer
    database: Database | None

    def __init__(self, config: DataConfig | None, seed: int) -> None:
        super().__init__()
        self.config, self.seed = config or DataConfig(), seed

    def training_sequences(self, model: RetroConfig) -> PackedDataset | ExampleDataset:
        """Return the sequences to train on, as `model` reads them."""
        raise NotImplementedError

    @property
    def token_database(self) -> Database | None:
        """The database, if the model reads its tokens and so must share its tokenizer."""
        return self.database

    def check(self, model: RetroConfig) -> None:
        """Refuse data that `model` cannot be trained on, without searching or writing."""

    def use_database(self, database: Database) -> None:
        """Go on with another state of the database."""
        self.database = database

    def _agree_on_database(self) -> None:
        """Take the first rank's state of the database, which may be edited while ranks start."""
        if self.database is None:
            return
        state = self.trainer.strategy.broadcast(self.database.state)
        if state != self.database.state:
            self.use_database(self.database.reopened_at(state))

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
        module.bind(self.token_database, self.config.sequence_length, micro_batches)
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
    """A data module that feeds a `RetroModule` a database's splits with their neighbours.

    If the model reads more neighbours than the database stores, or the database was opened with
    another retriever, the splits are searched again before training.
    """

    database: Database

    def __init__(
        self, database: Database | StrPath, config: DataConfig | None = None, seed: int = 0
    ) -> None:
        super().__init__(config, seed)
        opened = database if isinstance(database, Database) else Database.open(database)
        self.database = opened.pinned()
        self.config.check_chunk_size(self.database.chunk_size)
        self._neighbors_id = self.database.tables.neighbors_id
        self.joined_text: Path | None = None  # trained on in place of the training split
        self.neighbors_folder: Path | None = None  # for a new search; by default a temporary one

    def check(self, model: RetroConfig) -> None:
        database, count = self.database, neighbors_read_by(model)
        for split in self._splits():
            database.tables.check_num_neighbors(split, count)
        if self.joined_text:
            self._require_something_to_read(database.tables.open_documents(self.joined_text), model)
        elif not database.tables.needs_search("train", count):
            self._require_something_to_read(database.tables.of_split("train"), model)

    def _require_something_to_read(self, table: RetrievalTable, model: RetroConfig) -> None:
        small = f"{self.database.path} is too small to train on"
        remedy = "other training documents; prepare a corpus of at least three documents"
        require(
            not model.reads_neighbors or table.has_neighbors,
            f"{small}: no chunk has a neighbour, as those come from {remedy}",
        )
        require(
            not model.suffix_head or self.joined_text or table.source.num_present > 1,
            f"{small}: suffixes are looked up in {remedy}",
        )

    def _splits(self) -> tuple[str, ...]:
        """Return the database's splits that are read."""
        return ("validation",) if self.joined_text else ("train", "validation")

    def find_neighbors(self, model: RetroConfig) -> None:
        """Search the splits again if `model` needs that, unless `neighbors_folder` has them."""
        for split in self._splits():
            self._table(split, model)
        if model.suffix_head:  # here, so that only the first rank has to upgrade the database
            self.database.suffix_index()

    def _table(self, split: str, model: RetroConfig) -> RetrievalTable:
        count = neighbors_read_by(model)
        if not self.database.tables.needs_search(split, count):
            return self.database.tables.of_split(split)
        if self.neighbors_folder is None:
            self.neighbors_folder = Path(self._scratch.name)
        return self.database.tables.for_model(
            split, count, self.neighbors_folder / f"{split}-{count}"
        )

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="retro-", ignore_cleanup_errors=True)

    def _share_neighbors(self, model: RetroConfig) -> None:
        """Let the first rank search for all. One that cannot see its disk searches for itself."""
        count = neighbors_read_by(model)
        if not any(self.database.tables.needs_search(split, count) for split in self._splits()):
            return
        if self.trainer.is_global_zero:
            self.find_neighbors(model)
        folder = self.trainer.strategy.broadcast(self.neighbors_folder)
        if folder and folder.is_dir():
            self.neighbors_folder = folder

    def training_sequences(self, model: RetroConfig) -> PackedDataset:
        if self.joined_text:
            table = self.database.tables.open_documents(self.joined_text)
        else:
            table = self._table("train", model)
        self._require_something_to_read(table, model)
        return PackedDataset(table, self.config.sequence_length, model)

    def state_dict(self) -> dict[str, Any]:
        return {"neighbors": self._neighbors_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        is_resuming = self.trainer.state.fn == "fit"  # a checkpoint may be validated on anything
        require(
            not is_resuming or state_dict["neighbors"] == self._neighbors_id,
            f"cannot resume: {OTHER_NEIGHBORS}; restore them, or load only the weights",
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        model = self._module.config
        self._share_neighbors(model)
        table = self._table("validation", model)
        self._validation = PackedDataset(table, self.config.sequence_length, model)
        if not len(self._validation):
            self.trainer.limit_val_batches = 0

    def val_dataloader(self) -> ValidationBatches:
        return ValidationBatches(self._validation, self._batching, self._group)


class ExamplesDataModule(BatchingDataModule):
    """A data module that feeds a `RetroModule` pairs or questions. Nothing is held out."""

    def __init__(self, examples: ExampleDataset, config: DataConfig, seed: int) -> None:
        super().__init__(config, seed)
        self.examples, self.database = examples, examples.database
        examples.require_fit(
            config.sequence_length, "data.sequence_length", "shorten it, or raise that"
        )

    @classmethod
    def of(
        cls,
        examples: Examples,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        database: Database | None,
    ) -> Self:
        """Return the data module of a run that starts from a model with `tokenizer`."""
        dataset: ExampleDataset
        if isinstance(examples, Pairs):
            dataset = PairDataset(examples, config.model, tokenizer, database)
        else:
            dataset = QuestionDataset(examples, config.model, tokenizer, database)
        return cls(dataset, config.data, config.seed)

    @property
    def token_database(self) -> Database | None:
        return self.database if self.examples.takes_db_tokenizer else None

    def use_database(self, database: Database) -> None:
        self.database = database
        self.examples.use_database(database)

    def training_sequences(self, model: RetroConfig) -> ExampleDataset:
        return self.examples

    def val_dataloader(self) -> list[object]:
        return []

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.trainer.limit_val_batches = 0
        groups = self._module.groups
        splits_lengths = groups.pipeline.size * groups.context.size * groups.sequence.size > 1
        if self._module.compiles == "auto":  # padding short examples would cost more than it saves
            self._module.compiles = False
        if splits_lengths or self._module.compiles:  # which need one shape
            self.examples.length = self.config.sequence_length
