"""Running on ranks that already exist."""

from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from retro.inference.runner import Runner
from retro.inference.step import Outcome, Piece
from retro.parallel.groups import Group
from retro.parallel.transfers import from_first_rank

_IDLE_LIMIT = timedelta(days=3650)  # a server may wait any time for its next request


class Peers:
    """Every rank plans the same steps, and all keep the first one's tokens."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model

    def run(self, pieces: list[Piece]) -> list[Outcome]:
        return from_first_rank(self.runner.run(pieces), self.model.groups.tensor)

    def close(self) -> None:
        """The ranks are their launcher's to end."""


class Led:
    """Only the first of all ranks plans steps, as only it has the requests. The others `follow`."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model
        self._orders = Group.of(dist.new_group(backend="gloo", timeout=_IDLE_LIMIT))

    def run(self, pieces: list[Piece]) -> list[Outcome]:
        return self.runner.run(from_first_rank(pieces, self._orders))

    def follow(self) -> None:
        while (pieces := from_first_rank(None, self._orders)) is not None:
            self.runner.run(pieces)

    def close(self) -> None:
        with suppress(RuntimeError):  # they may be gone already
            from_first_rank(None, self._orders)
