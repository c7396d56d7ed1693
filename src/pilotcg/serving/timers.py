"""Callbacks at set times, on a clock that tests can replace."""

from __future__ import annotations

import heapq
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
Callback = Callable[[], object]
log = logging.getLogger("pilotcg")
_RETRY_SECONDS = 0.25


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timers:
    """A callback that fails with OSError, for want of descriptors or disk, is called again shortly."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._last_error = ""
        self._pulse: tuple[float, Callback] | None = None
        self._next_pulse = 0.0

    @property
    def next_due(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def after(self, seconds: float, callback: Callback) -> Timer:
        return self._schedule(seconds, Timer(callback))

    def _schedule(self, seconds: float, timer: Timer) -> Timer:
        due = self.now() + seconds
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
        if self._pulse and (now := self.now()) >= self._next_pulse:
            seconds, callback = self._pulse
            self._next_pulse = now + seconds / 2
            callback()

    def with_pulse(self, items: Iterable[T]) -> Iterator[T]:
        """For a callback that goes through every payload."""
        for item in items:
            self._pulse_if_due()
            yield item

    def run_due(self) -> None:
        now = self.now()
        while self._timers and self._timers[0][0] <= now:
            timer = heapq.heappop(self._timers)[2]
            if timer.callback and not self._attempt(timer.callback):
                self._schedule(_RETRY_SECONDS, timer)
            if self.now() > now + 0.02:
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

    def __init__(self, timers: Timers, callback: Callback) -> None:
        self._timers, self._callback = timers, callback
        self._timer: Timer | None = None
        self._due = 0.0

    def within(self, seconds: float) -> None:
        due = self._timers.now() + seconds
        if self._timer is None or due < self._due:
            self.cancel()
            self._timer, self._due = self._timers.after(seconds, self._ring), due

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        rung, self._timer = self._timer, None
        try:
            self._callback()
        except OSError:
            self.cancel()
            self._timer = rung  # it will be tried again, unless it is cancelled first
            raise
