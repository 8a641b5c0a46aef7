"""The Lightning data modules."""

import dataclasses
import logging
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import pytorch_lightning as pl

from retro.config import DataConfig, RetroConfig, RunConfig
from retro.config.blend import names_of, quotas_of
from retro.corpus.inputs import Examples
from retro.corpus.pairs import Pairs
from retro.datasets.blend.corpora import (
    Blend,
    BlendIdentity,
    blend_change,
    is_database,
    joined_folder,
)
from retro.datasets.blend.dataset import BlendedDataset
from retro.datasets.blend.passes import count_passes, planned_steps
from retro.datasets.examples import ExampleDataset
from retro.datasets.packed import PackedDataset
from retro.datasets.pairs import PairDataset
from retro.datasets.questions import QuestionDataset
from retro.errors import require
from retro.retrieval.database import Database
from retro.retrieval.manifest import SPLITS
from retro.retrieval.neighbors import neighbors_read_by
from retro.retrieval.tables import RetrievalTable
from retro.storage import StrPath, fingerprint, replacing
from retro.tokenizer import Tokenizer
from retro.training.batches import (
    BlendValidationBatches,
    Sequences,
    TrainingBatches,
    ValidationBatches,
)
from retro.training.module import RetroModule

log = logging.getLogger(__name__)

OTHER_NEIGHBORS = "training began with other neighbours, from other arrays or another retriever"
_NOTHING_HELD_OUT = (
    "%s has no validation loss, as it has no document to hold out; that takes two distinct ones "
    "that no other corpus trains on"
)


class _JoinedBlend(NamedTuple):
    """A blend that a data module has read for itself."""

    folder: Path
    width: int  # of its tables
    identity: BlendIdentity
    splits: str  # a fingerprint of which documents are held out


class BatchingDataModule(pl.LightningDataModule):
    """A data module that feeds a `RetroModule` the sequences that a subclass gives.

    It sets the trainer's gradient accumulation, which follows from the batch sizes in `config`.
    """

    trainer: pl.Trainer
    database: Database | None

    def __init__(self, config: DataConfig | None, seed: int) -> None:
        super().__init__()
        self.config, self.seed = config or DataConfig(), seed

    def training_sequences(self, model: RetroConfig) -> Sequences:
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

    With `config.blend`, it feeds those corpora. They are read, and their neighbours are found,
    into a temporary folder when the trainer starts.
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
        self._own_blend: _JoinedBlend | None = None  # unless a run has read the blend
        self._lengths: list[int] = []  # of a blend's corpora, in training sequences

    def check(self, model: RetroConfig) -> None:
        tables, count = self.database.tables, neighbors_read_by(model)
        for split in self._splits():
            tables.check_num_neighbors(split, count)
        would_search = "train" in self._splits() and tables.needs_search("train", count)
        is_unread = self._blends_text and not self.joined_text
        if not (would_search or is_unread):
            self._require_something_to_read(self._tables("train", model), model)

    def _require_something_to_read(self, tables: list[RetrievalTable], model: RetroConfig) -> None:
        small = f"{self.database.path} is too small to train on"
        remedy = "other training documents; prepare a corpus of at least three documents"
        for entry, table in zip(self.config.blend or (), tables, strict=False):
            require(
                table.text.num_chunks, f"{entry} has no text to train on; take it out of data.blend"
            )
        has_other_text = self._blends_text if self.config.blend else self.joined_text
        require(
            not model.reads_neighbors or any(table.has_neighbors for table in tables),
            f"{small}: no chunk has a neighbour, as those come from {remedy}",
        )
        require(
            not model.suffix_head or has_other_text or tables[0].source.num_present > 1,
            f"{small}: suffixes are looked up in {remedy}",
        )

    @property
    def _blends_text(self) -> bool:
        """Whether there is a blend with any other corpus than the database."""
        return not all(map(is_database, self.config.blend or ()))

    def _splits(self) -> tuple[str, ...]:
        """Return the database's splits that are read."""
        if self.config.blend:
            return SPLITS if any(map(is_database, self.config.blend)) else ()
        return ("validation",) if self.joined_text else SPLITS

    def find_neighbors(self, model: RetroConfig) -> None:
        """Search the splits again if `model` needs that, unless `neighbors_folder` has them."""
        for split in self._splits():
            self._table(split, model)
        if model.suffix_head:  # here, so that only the first rank has to upgrade the database
            self.database.suffix_index()

    def _tables(self, split: str, model: RetroConfig) -> list[RetrievalTable]:
        """Return the table that is read as `split`, or one for each corpus of a blend."""
        if self.config.blend:
            numbers = range(len(self.config.blend))
            return [self._corpus_table(number, split, model) for number in numbers]
        if self.joined_text and split == "train":
            return [self.database.tables.open_documents(self.joined_text)]
        return [self._table(split, model)]

    def _corpus_table(self, number: int, split: str, model: RetroConfig) -> RetrievalTable:
        assert self.config.blend
        if is_database(self.config.blend[number]):
            return self._table(split, model)
        assert self.joined_text, "`setup` reads the blend"
        return self.database.tables.open_documents(joined_folder(self.joined_text, number, split))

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

    def _share_blend(self, model: RetroConfig) -> None:
        """Let the first rank read the blend for all, as in `_share_neighbors`, unless a run has."""
        width = self.database.tables.width_for(neighbors_read_by(model))
        is_too_narrow = self._own_blend and self._own_blend.width < width
        if self.joined_text and not is_too_narrow:
            return
        joined = self._join_blend(width) if self.trainer.is_global_zero else None
        joined = self.trainer.strategy.broadcast(joined)
        if not (joined and joined.folder.is_dir()):
            joined = self._join_blend(width)
        self._own_blend, self.joined_text = joined, joined.folder

    def _join_blend(self, width: int) -> _JoinedBlend:
        assert self.config.blend
        scratch, tables = Path(self._scratch.name), self.database.tables
        folder = scratch / f"blend-{width}"
        with Blend.open(self.config.blend, self.database).read(scratch) as text:
            splits = text.split(tables)
            with replacing(folder) as staging:
                text.join(splits, tables, staging, width)
            digest = fingerprint(*(splits[n]["train"].tobytes() for n in sorted(splits)))
            return _JoinedBlend(folder, width, text.identity(), digest)

    def training_sequences(self, model: RetroConfig) -> PackedDataset | BlendedDataset:
        tables = self._tables("train", model)
        self._require_something_to_read(tables, model)
        corpora = [PackedDataset(table, self.config.sequence_length, model) for table in tables]
        if self.config.blend:
            return BlendedDataset(corpora, quotas_of(self.config.blend))
        return corpora[0]

    def train_dataloader(self) -> TrainingBatches:
        batches, trainer = super().train_dataloader(), self.trainer
        if isinstance(batches.sequences, BlendedDataset) and trainer.is_global_zero:
            self._lengths = [len(corpus) for corpus in batches.sequences.corpora]
            limits = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
            steps = planned_steps(self.config, self._lengths, limits)
            self.log_passes(None if self._module.minutes else steps)
            self._warn_of_unscored_corpora()
        return batches

    def log_passes(self, steps: int | None) -> None:
        """Say how many passes `steps` steps make over each corpus, or else how long one takes."""
        for passes in count_passes(self.config, self._lengths, steps):
            log.info("%s", passes)

    def _warn_of_unscored_corpora(self) -> None:
        names = names_of(self.config.blend or ())
        for name, held_out in zip(names, self._validation, strict=True):
            if not len(held_out):
                log.warning(_NOTHING_HELD_OUT, name)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"neighbors": self._neighbors_id}
        if self._own_blend:
            state |= {"blend": self._own_blend.identity, "splits": self._own_blend.splits}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer.state.fn != "fit":  # a checkpoint may be validated on anything
            return
        require(
            state_dict["neighbors"] == self._neighbors_id,
            f"cannot resume: {OTHER_NEIGHBORS}; restore them, or load only the weights",
        )
        now = self.state_dict()
        changed = blend_change(state_dict.get("blend"), now.get("blend"), self.config.blend)
        if not changed and state_dict.get("splits") != now.get("splits"):
            changed = "the database has changed, and with it what data.blend holds out"
        require(not changed, f"cannot resume: {changed}; restore it, or load only the weights")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        model = self._module.config
        if self.config.blend:
            self._share_blend(model)
        self._share_neighbors(model)
        length, tables = self.config.sequence_length, self._tables("validation", model)
        self._validation = [PackedDataset(table, length, model) for table in tables]
        if not any(map(len, self._validation)):
            self.trainer.limit_val_batches = 0

    def val_dataloader(self) -> ValidationBatches | BlendValidationBatches:
        if self.config.blend:
            return BlendValidationBatches(self._validation, self._batching, self._group)
        return ValidationBatches(self._validation[0], self._batching, self._group)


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
