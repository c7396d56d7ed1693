"""A small epoll loop. asyncio cannot wait for EPOLLPRI, which is how cgroup files signal a change."""

from __future__ import annotations

import collections
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterable

from pilotcg.base.clock import Clock
from pilotcg.serving.timers import Callback, Timers

_EVENTS_PER_TURN = 8  # so that a crowd of callers does not hold up the timers


class Loop(Timers):
    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        super().__init__(self.clock.now)
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._running = True
        self._on_signal: Callable[[int], object] = lambda _: None
        self._from_threads: collections.deque[Callback] = collections.deque()
        # What comes through this pipe is a signal's number, or 0 from a thread.
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._woken, self._wake_up)

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._epoll.unregister(fd)

    def on_signals(self, numbers: Iterable[int], handler: Callable[[int], object]) -> None:
        self._on_signal = handler
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def call_from_thread(self, callback: Callback) -> None:
        self._from_threads.append(callback)
        os.write(self._wake, b"\0")

    def _wake_up(self) -> None:
        for number in filter(None, os.read(self._woken, 64)):
            self._on_signal(number)
        while self._from_threads:
            self.after(0, self._from_threads.popleft())

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            wait = math.inf if self.next_due is None else max(0.0, self.next_due - self.now())
            ready = self._epoll.poll(None if wait == math.inf else wait, _EVENTS_PER_TURN)
            self.clock.now(slept=wait)
            for fd, _ in ready:
                if self._running and (watcher := self._watchers.get(fd)) and not self._attempt(watcher):
                    time.sleep(0.01)  # it is still ready, and would spin
            if self._running:
                self.run_due()
