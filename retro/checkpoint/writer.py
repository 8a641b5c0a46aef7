"""Writing a run's checkpoints while training goes on."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from retro.checkpoint.region import Region
from retro.checkpoint.run_folder import checkpoints_in
from retro.checkpoint.training_state import CheckpointRecord, delete_checkpoint, write_checkpoint
from retro.parallel.groups import Group
from retro.tokenizer import Tokenizer


class CheckpointWriter:
    """Writes checkpoints into `folder`, one at a time, and deletes all but the `keep` newest.

    Every rank of `world` has one, and makes the same calls.
    """

    def __init__(self, folder: Path, keep: int, world: Group) -> None:
        self._folder, self._keep = folder, keep
        # A group of its own, or the threads' messages would mix with those of training.
        self._group = Group.of(dist.new_group(backend="gloo")) if world.size > 1 else Group()
        self._buffers: dict[str, torch.Tensor] = {}  # for the copies, by key
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._cancelled = threading.Event()

    def write(
        self, record: CheckpointRecord, tokenizer: Tokenizer | None, regions: Mapping[str, Region]
    ) -> None:
        """Write a checkpoint with this rank's `regions`, and return when it is complete."""
        path = self._folder / f"step-{record.step:08d}"
        write_checkpoint(path, record, tokenizer, regions, self._group, self._cancelled)
        if self._group.rank == 0:
            for outdated in checkpoints_in(self._folder)[: -self._keep]:
                delete_checkpoint(outdated)

    def reserve(self, regions: Mapping[str, Region]) -> None:
        """Have a thread get the memory for `start`, which takes far longer than the copying."""
        self._in_thread(partial(self._allocate, regions))

    def start(
        self, record: CheckpointRecord, tokenizer: Tokenizer | None, regions: Mapping[str, Region]
    ) -> None:
        """Copy `regions` to the host's memory, and have a thread `write` the copies."""
        self.wait()
        self._allocate(regions)
        copies = {
            key: Region(self._buffers[key].copy_(values), starts)
            for key, (values, starts) in regions.items()
        }
        self._in_thread(partial(self.write, record, tokenizer, copies))

    def _allocate(self, regions: Mapping[str, Region]) -> None:
        for key, (values, _) in regions.items():
            if key not in self._buffers:  # zeros, as the system gives memory only once it is used
                self._buffers[key] = torch.zeros(values.shape, dtype=values.dtype, device="cpu")

    def _in_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        """Whether a thread has ended with an error, which `wait` raises."""
        return self._error is not None

    def wait(self) -> None:
        """Wait until the checkpoint that was started is complete, or raise its error."""
        self._join()
        if self._error:
            raise self._error

    def close(self, at_once: bool = False) -> None:
        """Let any thread finish, as its checkpoint is sound whatever has failed since.

        To stop `at_once`, that checkpoint is given up instead.
        """
        if at_once:
            self._cancelled.set()
            return
        self._join()
        self._buffers = {}
        if self._group.handle:
            dist.destroy_process_group(self._group.handle)
            self._group = Group()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
