"""Threads for searches, which exist only while there is work.

`ThreadPoolExecutor` keeps idle threads. Those would hang a forked copy of an engine, and it refuses
work once the main thread has ended, and waits for a stuck search when the program exits.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch

T = TypeVar("T")


class Threads:
    """Runs jobs in the order in which they come, up to `count` at a time."""

    def __init__(self, count: int) -> None:
        self._room = count
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Call `function` on another thread, with this thread's current GPU."""
        future: Future[T] = Future()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        with self._lock:
            self._jobs.append(partial(_run, function, gpu, future))
            if self._room:
                self._room -= 1
                threading.Thread(target=self._work, name="retro-search", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._room += 1
                    return
                job = self._jobs.popleft()
            job()


def _run(function: Callable[[], T], gpu: int | None, future: Future[T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
