"""Noting SIGTERM and Ctrl-C, so that a run can save before it stops."""

import os
import signal
import threading
from typing import Any

import pytorch_lightning as pl


class StoppedBySignal(SystemExit):
    """Training has saved and stopped. Its `code` is the status that a shell would give."""


class Interrupts:
    """Holds the signal that asks training to stop, once `listen` has been called."""

    def __init__(self, saves: bool) -> None:
        self._verb = b"Saving" if saves else b"Stopping"
        self.received: int | None = None
        self._can_save = self._speaks = False
        self._earlier_handler: Any = None

    def catch_ctrl_c(self, trainer: pl.Trainer) -> None:
        """Take Ctrl-C from Lightning, which would save nothing and exit with status 1."""
        self._speaks = trainer.is_global_zero
        if threading.current_thread() is threading.main_thread():
            self._earlier_handler = signal.signal(signal.SIGINT, self._on_ctrl_c)

    def listen(self, trainer: pl.Trainer) -> None:
        """From now on, note a signal and go on."""
        self._can_save = True
        # Lightning's own handler would stop ranks at different moments, and communicate in the
        # midst of whatever they were doing.
        trainer._signal_connector._sigterm_notifier_fn = self._note  # type: ignore[method-assign]

    def release(self) -> None:
        if self._earlier_handler is not None:
            signal.signal(signal.SIGINT, self._earlier_handler)
        self._earlier_handler = None

    def _note(self, signum: Any, _: Any) -> None:
        self.received = self.received or signum

    def _on_ctrl_c(self, signum: int, frame: Any) -> None:
        if not self._can_save:
            raise SystemExit(128 + signum)
        if self.received == signal.SIGINT:
            os._exit(128 + signum)  # a checkpoint appears whole or not at all
        self.received = signum
        if self._speaks:  # not through a stream, which this may have interrupted
            os.write(2, b"\n%s after this step; press Ctrl-C again to stop at once\n" % self._verb)
