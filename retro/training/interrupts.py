"""Noting SIGTERM and Ctrl-C, so that training can save and stop between two steps."""

import os
import signal
import threading
from typing import Any

import pytorch_lightning as pl


class StoppedBySignal(SystemExit):
    """Training has saved and stopped, because of SIGTERM or Ctrl-C."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


class AbortedByCtrlC(SystemExit):
    """Training stops without saving. Lightning would turn `KeyboardInterrupt` into `exit(1)`."""


class Interrupts:
    """Notes SIGTERM and Ctrl-C, so that training can stop between two steps.

    `trainer.py` puts the caller's own handlers back when training ends.
    """

    def __init__(self, saves: bool) -> None:
        self._verb = b"Saving" if saves else b"Stopping"
        self.received: int | None = None
        self._can_save = self._is_first_rank = self._is_alone = False

    def catch_ctrl_c(self, trainer: pl.Trainer) -> None:
        """Take Ctrl-C from Lightning, which would save nothing and exit with status 1."""
        self._is_first_rank, self._is_alone = trainer.is_global_zero, trainer.world_size == 1
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def listen(self, trainer: pl.Trainer) -> None:
        """Note any signal from now on, and go on with the step."""
        self._can_save = True
        # Lightning's own handler would stop ranks at different moments, and communicate in the
        # midst of whatever they were doing.
        trainer._signal_connector._sigterm_notifier_fn = self._note  # type: ignore[method-assign]

    def _note(self, signum: Any, _: Any) -> None:
        self.received = self.received or signum

    def _on_ctrl_c(self, signum: int, frame: Any) -> None:
        is_second = self.received == signal.SIGINT
        if is_second and not self._is_alone:  # an exception might wait for the other ranks
            os._exit(128 + signum)  # a checkpoint appears whole or not at all
        if is_second or not self._can_save:
            raise AbortedByCtrlC(128 + signum)
        self.received = signum
        if self._is_first_rank:  # not through sys.stderr, whose write this may have interrupted
            os.write(2, b"\n%s after this step; press Ctrl-C again to stop at once\n" % self._verb)
