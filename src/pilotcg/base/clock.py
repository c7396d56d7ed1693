"""The clock that deadlines are set on."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_SLACK_SECONDS = 0.5  # for the work between two readings


class Clock:
    """The monotonic clock, less the time in which this process could not run.

    A batch system suspends a pilot by stopping or freezing all of its processes, and tells none of them.
    So a gap between two readings that is longer than the process meant to sleep is taken for a suspension.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self.read_at = source()
        self.lag = 0.0  # all the time that has not been counted

    def now(self, slept: float = 0.0) -> float:
        """`slept` is the longest that the caller meant to sleep since the last reading."""
        before, self.read_at = self.read_at, self._source()
        if (unexplained := self.read_at - before - slept - _SLACK_SECONDS) > 0:
            self.lag += unexplained
        return self.read_at - self.lag


def attempts(seconds: float, pause: float) -> Iterator[None]:
    """For a loop that checks something, with a pause after each check, for at most `seconds`."""
    clock = Clock()
    deadline = clock.now() + seconds
    while clock.now(pause) < deadline:
        yield
        time.sleep(pause)
