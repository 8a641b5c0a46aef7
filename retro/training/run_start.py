"""Making a run's folder, or checking that it holds the run that is asked for."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.checkpoint.checkpoint_model import CheckpointModel, LightningModel
from retro.checkpoint.model_folder import write_model_folder
from retro.checkpoint.run_folder import RUN_FORMAT, Presets, RunFolder, RunRecord, checkpoints_in
from retro.checkpoint.stored_model import DerivedModel, StoredModel
from retro.config import RetroConfig, RunConfig
from retro.config.run import default_identity
from retro.corpus.corpus import Document
from retro.corpus.formats import READERS
from retro.datasets.blend.corpora import Blend, BlendText, blend_change
from retro.errors import RetroError, require
from retro.retrieval.neighbors import neighbors_read_by
from retro.retrieval.snapshot import DatabaseState
from retro.storage import (
    delete,
    fingerprint,
    is_vacant,
    locked,
    nearest_folder,
    replacing,
    staged_folder,
)
from retro.store.segments import Segment
from retro.store.spool import Spool, spooled
from retro.tokenizer import TOKENIZER_FORMAT, open_tokenizer
from retro.training.data import (
    OTHER_NEIGHBORS,
    BatchingDataModule,
    ExamplesDataModule,
    RetroDataModule,
)

log = logging.getLogger(__name__)

_NEIGHBORS = "neighbors"  # the folder for tables that the database does not store
_BLEND = "data.blend"

Text = Spool | BlendText  # that a run trains on in place of the training split


@dataclass(frozen=True)
class RunOrigin:
    """How a run was asked for."""

    presets: Presets  # that its settings were composed from
    init: str | None = None  # `init` as it was given
    logger: object = None  # the settings of a further logger
    uses_current_db: bool = False  # on resuming, in place of the state that it began with
    superseded: Sequence[str] = ()  # overrides whose keys were given again


@dataclass(frozen=True)
class RunStart:
    """The first rank's preparation of a run's folder, before any other rank touches it."""

    run: RunFolder
    config: RunConfig
    origin: RunOrigin
    data: BatchingDataModule
    corpus: Iterable[Document] | Blend | None
    initial: StoredModel | None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Create or resume the run, and keep it locked. `data` is set to the run's database."""
        out = self.run.path
        RUN_FORMAT.require_room(out)
        with ExitStack() as lock:
            with ExitStack() as stack:
                text: Text | None = None
                if isinstance(self.corpus, Blend):
                    text = stack.enter_context(self.corpus.read(nearest_folder(out)))
                elif self.corpus is not None:
                    text = stack.enter_context(spooled(self.corpus, nearest_folder(out)))
                record = self._record(text)
                if is_vacant(out):
                    self._create(record, text)
                lock.enter_context(locked(out))
                stored = RunRecord.read(out)
                if self.run.has_weights:
                    self._resume(stored, record, text)
                elif stored != record:  # and it has nothing to lose
                    RunRecord(settings={}).write(out)
                    delete(self.run.text, self.run.splits, self.run.init)
                    self._create(record, text)
            if text and isinstance(self.data, RetroDataModule):
                self.data.joined_text = self.run.text
            self.run.checkpoints.mkdir(exist_ok=True)
            self._find_neighbors()
            yield

    def _find_neighbors(self) -> None:
        """Search into the run's folder, if the stored neighbours do not suit its model."""
        if not isinstance(self.data, RetroDataModule):
            return
        # A table holds for one state of the database, which `use_current_db` may have changed.
        record, tables = RunRecord.read(self.run.path), self.run.path.absolute() / _NEIGHBORS
        folder = tables / fingerprint(record.database, record.settings.get("--neighbors"))
        delete(*(path for path in tables.glob("[!.]*") if path != folder))
        self.data.neighbors_folder = folder
        self.data.find_neighbors(self.config.model)

    def _record(self, text: Text | None) -> RunRecord:
        """Return the `run.json` that a new run would have."""
        initial, database = self.initial, self.data.database
        weights = initial.fingerprint() if initial else None
        frozen_base = None
        if initial and weights and self.config.freezes_base:
            name = os.path.abspath(initial.name) if os.path.exists(initial.name) else initial.name
            frozen_base = {"name": initial.pinned_name or name, "fingerprint": weights}
        settings = {
            "--data": _data_fingerprint(text, self.data),
            "--init": weights,
            **self.config.identity(),
        }
        if isinstance(text, BlendText):
            settings[_BLEND] = text.identity()
        if database and database.tables.neighbors_id:
            settings["--neighbors"] = database.tables.neighbors_id
        return RunRecord(
            settings=settings,
            database=database.state.to_dict() if database else None,
            model=final_config(self.config, initial).to_dict(),
            init=self.origin.init,
            pinned_init=initial.pinned_name if initial else None,
            frozen_base=frozen_base,
            presets=self.origin.presets,
        )

    def _create(self, record: RunRecord, text: Text | None) -> None:
        """Write the folder of a new run, which appears only once it is complete."""
        with staged_folder(self.run.path) as folder:
            staging = RunFolder(folder)
            if text:
                self._join(text, staging.text, staging)
            self.data.check(self.config.model)
            initial = self.initial
            if initial and _may_be_replaced(initial):
                weights = initial.tensors(None)
                write_model_folder(
                    staging.init, initial.config, weights, initial.tokenizer, initial.recipe
                )
            self._describe(staging, record)

    def _describe(self, run: RunFolder, record: RunRecord) -> None:
        """Write the tokenizer, unless it is there, and then `record`."""
        database = self.data.token_database
        tokenizer = self.initial.tokenizer if self.initial else None
        if database:
            tokenizer = database.tokenizer.with_chat_from(tokenizer)
        if tokenizer and not TOKENIZER_FORMAT.is_in(run.path):
            tokenizer.save(run.path)
        record.write(run.path)

    def _join(self, text: Text, folder: Path, run: RunFolder) -> None:
        """Store `text` with its neighbours in `folder`, and train on that.

        A blend keeps the splits that `run` has trained with, if it has trained.
        """
        assert isinstance(self.data, RetroDataModule)
        self.data.joined_text = folder
        tables, count = self.data.database.tables, neighbors_read_by(self.config.model)
        if isinstance(text, BlendText):
            splits = text.split(tables, text.read_splits(run.splits) if run.has_weights else None)
            text.write_splits(splits, run.splits)
            text.join(splits, tables, folder, count)
        else:
            tables.for_documents(text, folder, count)

    def _resume(self, stored: RunRecord, record: RunRecord, text: Text | None) -> None:
        """Refuse a `record` that differs from the `stored` one, or else bring that up to date."""
        run = self.run
        if self.initial and self.initial.name == str(run.init):  # a copy has another fingerprint
            settings = record.settings | {"--init": stored.settings["--init"]}
            record = dataclasses.replace(record, settings=settings, frozen_base=stored.frozen_base)
        began_with = stored.settings
        is_old = stored.presets is None
        if is_old and isinstance(text, Spool) and _differs_only_by_extraction(text, run):
            began_with = began_with | {"--data": text.fingerprint}  # and goes on with its own copy
        blends = began_with.get(_BLEND), record.settings.get(_BLEND)
        changed = blend_change(*blends, self.config.data.blend)
        if changed := changed or _first_change(began_with, record.settings):
            raise RetroError(
                f"cannot resume {run.path}: {changed}; restore it, or give another `out`, and "
                f"`init={str(run.path)!r}` to go on from its weights"
            )
        require(
            checkpoints_in(run.checkpoints),
            f"{run.path} has a finished model and no checkpoint to resume from; choose another "
            "`out`",
        )
        state = self._resumed_state(stored, text)
        self._describe(
            run, dataclasses.replace(record, database=state, model_step=stored.model_step)
        )

    def _resumed_state(self, stored: RunRecord, text: Text | None) -> dict[str, Any] | None:
        """Choose the state of the database to go on with, and give it to `data`."""
        database, out = self.data.database, self.run.path
        had_one = bool(stored.database or stored.database_revision)
        require(
            had_one == bool(database),
            f"cannot resume {out}: it began with {'a' if had_one else 'no'} `db`; do so again",
        )
        if database is None:
            return None
        state = database.state.to_dict()
        if state == stored.database or database.fingerprint == stored.database_revision:
            return state
        if self.origin.uses_current_db:
            for folder in filter(TOKENIZER_FORMAT.is_in, (out, self.run.model)):
                if self.data.token_database:
                    database.check_model(self.config.model, open_tokenizer(folder), str(out))
            if text:
                with replacing(self.run.text) as staging:
                    self._join(text, staging, self.run)
                    delete(self.run.text)
            return state
        earlier = None
        if stored.database:
            earlier = database.pinned_at(DatabaseState(**stored.database))
        if earlier is None:
            raise RetroError(
                f"cannot resume {out}: db holds other text than the run began with, or was "
                f"compacted; restore it, or add `use_current_db=True` to go on with "
                f"{database.path} as it is"
            )
        log.info(
            "%s was edited after the run began, which goes on without the edits; to take them, "
            "add `use_current_db=True`",
            database.path,
        )
        self.data.use_database(earlier)
        return stored.database


def final_config(config: RunConfig, initial: StoredModel | None) -> RetroConfig:
    """Return the config of the model that the run writes."""
    if initial is None:
        return config.model
    adds_retrieval = config.model.retrieves and not initial.config.retrieves
    if not (adds_retrieval or config.freezes_base):
        return config.model
    # The base reads as far as it did, so both are scored in the same windows.
    length = max(initial.config.sequence_length, config.model.sequence_length)
    return dataclasses.replace(config.model, sequence_length=length)


def _may_be_replaced(initial: StoredModel) -> bool:
    """Return whether further training of another run would delete or overwrite these weights."""
    if isinstance(initial, DerivedModel):
        return _may_be_replaced(initial.base)
    path = Path(initial.name).absolute()
    is_in_run = path.is_dir() and RUN_FORMAT.is_in(path.parent)
    return is_in_run or isinstance(initial, CheckpointModel | LightningModel)


def _differs_only_by_extraction(text: Spool, run: RunFolder) -> bool:
    """Return whether `text` is the run's but for what 0.1.0 read otherwise.

    That is the text of HTML, DOCX and PDF files, and the ids of what came through a pipe. Ids are
    not compared at all if the texts are the same.
    """
    segments = map(Segment, run.text.glob("segments/[0-9]*"))
    old = {pair for x in segments for pair in zip(x.ids, x.digests.tolist(), strict=True)}
    new = set(zip(text.ids(), text.digests.tolist(), strict=True))
    if {digest for _, digest in old} == {digest for _, digest in new}:
        return True
    suffixes = (Path(name.lower()).suffixes for name, _ in old ^ new)
    return bool(old) and all(READERS.keys() & found for found in suffixes)


def _data_fingerprint(text: Text | None, data: BatchingDataModule) -> str | None:
    if isinstance(text, Spool):
        return text.fingerprint
    return data.examples.fingerprint if isinstance(data, ExamplesDataModule) else None


def _first_change(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """Describe the first setting that differs, or return None if none does."""
    # A key that the run did not store had its default. Those that it stored are compared first.
    defaults = default_identity() | {"--neighbors": None}
    began_with = stored | {key: value for key, value in defaults.items() if key not in stored}
    for key, value in began_with.items():
        if wanted.get(key) != value:
            if key == "--init":
                return f"it began with {'another' if value else 'no'} `init`"
            if key == "--neighbors":
                return OTHER_NEIGHBORS
            if key == "--data":
                return "`data` holds other text than the run began with"
            return f"{key} was {value!r} and is now {wanted.get(key)!r}"
    return None
