"""A small epoll loop. asyncio cannot wait for EPOLLPRI, which is how cgroup files signal a change."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
Callback = Callable[[], object]
log = logging.getLogger("pilotcg")
_RETRY_SECONDS = 0.25
_EVENTS_PER_TURN = 8  # so that a crowd of callers does not hold up the timers


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """A callback that fails with OSError, for want of descriptors or disk, is called again shortly."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._running = True
        self._last_error = ""
        self._pulse: tuple[float, Callback] | None = None
        self._next_pulse = 0.0

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._epoll.unregister(fd)

    def after(self, seconds: float, callback: Callback) -> Timer:
        return self._schedule(seconds, Timer(callback))

    def _schedule(self, seconds: float, timer: Timer) -> Timer:
        due = time.monotonic() + seconds
        if seconds >= 1:
            due -= due % 0.5  # unhurried timers share their wake-ups
        heapq.heappush(self._timers, (due, next(self._order), timer))
        return timer

    def every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            callback()
            self.after(seconds, repeat)

        self.after(seconds, repeat)

    def pulse_every(self, seconds: float, callback: Callback) -> None:
        """A sign of life. Unlike a timer, it does not queue behind a backlog of work."""
        self._pulse = seconds, callback
        self.every(seconds, self._pulse_if_due)

    def _pulse_if_due(self) -> None:
        if self._pulse and (now := time.monotonic()) >= self._next_pulse:
            seconds, callback = self._pulse
            self._next_pulse = now + seconds / 2
            callback()

    def with_pulse(self, items: Iterable[T]) -> Iterator[T]:
        """For a callback that goes through every payload."""
        for item in items:
            self._pulse_if_due()
            yield item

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
            wait = max(0.0, self._timers[0][0] - time.monotonic()) if self._timers else -1
            for fd, _ in self._epoll.poll(wait, _EVENTS_PER_TURN):
                if (watcher := self._watchers.get(fd)) and not self._attempt(watcher):
                    time.sleep(0.01)  # it is still ready, and would spin
            self._run_timers()
            self._pulse_if_due()

    def _run_timers(self) -> None:
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            timer = heapq.heappop(self._timers)[2]
            if timer.callback and not self._attempt(timer.callback):
                self._schedule(_RETRY_SECONDS, timer)
            if time.monotonic() > now + 0.02:
                break  # a brake may be waiting

    def _attempt(self, callback: Callback) -> bool:
        try:
            callback()
        except OSError as error:
            if error.strerror != self._last_error:
                self._last_error = error.strerror or ""
                log.warning("will try again after: %s", error)
            return False
        return True


class Alarm:
    """A callback with at most one call pending: the earliest that was asked for."""

    def __init__(self, loop: Loop, callback: Callback) -> None:
        self._loop, self._callback = loop, callback
        self._timer: Timer | None = None
        self._due = 0.0

    def within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        if self._timer is None or due < self._due:
            self.cancel()
            self._timer, self._due = self._loop.after(seconds, self._ring), due

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        self._callback()
