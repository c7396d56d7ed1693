"""Callbacks at set times, on a clock that tests can replace."""

from __future__ import annotations

import heapq
import itertools
import logging
import time
from collections.abc import Callable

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

    def __init__(self, now: Callable[[], float], cpu_seconds: Callable[[], float] = time.thread_time) -> None:
        self.now, self.cpu_seconds = now, cpu_seconds
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._last_error = ""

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
            self.note_failure(error)
            return False
        return True

    def note_failure(self, error: OSError) -> None:
        if error.strerror != self._last_error:
            self._last_error = error.strerror or ""
            log.warning("will try again after: %s", error)


class Alarm:
    """A callback with at most one call pending: the earliest that was asked for."""

    def __init__(self, timers: Timers, callback: Callback, share_of_time: float | None = None) -> None:
        """With `share_of_time`, a call that was costly delays the next."""
        self._timers, self._callback, self._share_of_time = timers, callback, share_of_time
        self._timer: Timer | None = None
        self._due = self._rest = 0.0

    def within(self, seconds: float) -> None:
        due = self._timers.now() + (seconds := max(seconds, self._rest))
        if self._timer is None or due < self._due:
            self.cancel()
            self._timer, self._due = self._timers.after(seconds, self._ring), due

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        rung, self._timer = self._timer, None
        began = self._timers.cpu_seconds()
        try:
            self._callback()
            cost = self._timers.cpu_seconds() - began
            self._rest = cost / self._share_of_time if self._share_of_time else 0
        except OSError:
            self.cancel()
            self._timer = rung  # it will be tried again, unless it is cancelled first
            raise
