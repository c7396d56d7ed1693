"""Work that may hang, such as any write to a disk, done apart from the loop."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading

from pilotcg.base.text import write_stderr
from pilotcg.serving.timers import Callback

_MOST_WAITING = 1000


class Worker:
    """Does its tasks in order, in a thread of its own. Where no thread can be had, it does them at once."""

    def __init__(self) -> None:
        self._tasks = queue.Queue[Callback](_MOST_WAITING)
        self._thread = threading.Thread(target=self._work, daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def _work(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._tasks.get()()

    def submit(self, task: Callback) -> None:
        """A task that finds too many ahead of it is dropped."""
        with contextlib.suppress(queue.Full, OSError):
            if self._thread.is_alive():
                self._tasks.put_nowait(task)
            else:
                task()

    def wait(self, seconds: float) -> None:
        """Wait for the tasks that were submitted so far."""
        done = threading.Event()
        self.submit(done.set)
        done.wait(seconds)


class LogHandler(logging.Handler):
    """Writes to standard error from a worker. Formatting a traceback reads files, so that happens there too."""

    def __init__(self) -> None:
        super().__init__()
        self.worker = Worker()

    def emit(self, record: logging.LogRecord) -> None:
        self.worker.submit(lambda: write_stderr(self.format(record) + "\n"))
