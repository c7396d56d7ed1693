"""A small epoll loop. asyncio cannot wait for EPOLLPRI, which is how cgroup files signal a change."""

from __future__ import annotations

import os
import select
import signal
import time

from pilotcg.serving.timers import Callback, Timers

_EVENTS_PER_TURN = 8  # so that a crowd of callers does not hold up the timers


class Loop(Timers):
    def __init__(self) -> None:
        super().__init__()
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._running = True

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._epoll.unregister(fd)

    def on_signals(self, handlers: dict[int, Callback]) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in handlers:
            signal.signal(number, lambda *_: None)
        self.watch(reader, lambda: [handlers[n]() for n in os.read(reader, 64) if n in handlers])

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            wait = -1 if self.next_due is None else max(0.0, self.next_due - self.now())
            for fd, _ in self._epoll.poll(wait, _EVENTS_PER_TURN):
                if (watcher := self._watchers.get(fd)) and not self._attempt(watcher):
                    time.sleep(0.01)  # it is still ready, and would spin
            self.run_due()
            self._pulse_if_due()
