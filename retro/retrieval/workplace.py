"""Where `prepare` builds: a folder that keeps its finished steps until the database is whole."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retro.errors import RetroError, require
from retro.retrieval.manifest import DATABASE_FORMAT, EDITED_FOLDERS, EMBEDDER, EXCLUDED, Manifest
from retro.storage import (
    INNER_STAGING,
    Format,
    delete,
    empty_trash,
    is_our_output,
    locked,
    made_folder,
    partial_name,
    sync,
)
from retro.tokenizer import TOKENIZER_FORMAT
from retro.tokenizer.loading import TOKENIZER_FILES

log = logging.getLogger(__name__)

BUILD_FORMAT = Format("unfinished database", "build.json", 1, made_by="retro prepare")
_BUILT = (*EDITED_FOLDERS, EMBEDDER, EXCLUDED, TOKENIZER_FORMAT.manifest, *TOKENIZER_FILES)


class Workplace:
    """A folder that exists may be a mount point or in use, so it is filled and not replaced."""

    def __init__(self, out: Path) -> None:
        self.out, self._target = out, out.resolve()
        self.folder = self._target if self._target.is_dir() else partial_name(self._target)
        self.scratch = self.folder / INNER_STAGING

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Bad input leaves nothing of its own behind. After other failures, the steps stay."""
        if not (BUILD_FORMAT.is_in(self.out) and is_our_output(self.out)):
            DATABASE_FORMAT.require_room(self.out)
        with made_folder(self.folder), locked(self.folder, shown_as=self.out):
            require(
                not DATABASE_FORMAT.is_in(self.out),
                f"another process has just written {self.out}; repeat the command",
            )
            earlier = self._inputs()
            self.scratch.mkdir(exist_ok=True)
            try:
                yield
            except BaseException as error:
                if isinstance(error, RetroError) and self._inputs() != earlier:
                    self._clear()
                    delete(self.folder / BUILD_FORMAT.manifest)
                if self._inputs():
                    log.info(
                        "%s keeps the finished steps; repeat the command to go on", self.folder
                    )
                delete(self.scratch)
                raise

    def _inputs(self) -> str | None:
        with suppress(RetroError):
            return BUILD_FORMAT.read(self.folder).get("inputs")
        return None

    def _clear(self) -> None:
        paths = [self.folder / name for name in (DATABASE_FORMAT.manifest, *_BUILT)]
        delete(*paths, *map(partial_name, paths))

    def begin(self, inputs: str) -> None:
        """Steps that were taken for other `inputs` are thrown away."""
        if self._inputs() == inputs:
            log.info("Going on with the build in %s", self.folder)
            return
        for content in (None, inputs):  # so that half-cleared steps never pass for anyone's
            BUILD_FORMAT.write(self.scratch, {"inputs": content})
            (self.scratch / BUILD_FORMAT.manifest).replace(self.folder / BUILD_FORMAT.manifest)
            self._clear()

    def publish(self, manifest: Manifest) -> None:
        delete(self.scratch)
        manifest.commit(self.folder)
        empty_trash(self.folder, *self.folder.glob("*/*/"))
        if self.folder != self._target:
            self.folder.rename(self._target)
            sync(self._target.parent)
        self.tidy()

    def tidy(self) -> None:
        if BUILD_FORMAT.is_in(self._target):
            delete(self._target / BUILD_FORMAT.manifest)
