"""The memory that ended payloads left in the pool: tmpfs files, segments and stuck processes."""

from __future__ import annotations

import collections

from pilotcg.base.units import MIB, format_size

_WORTH_NAMING = 4 * MIB


class LeftBehind:
    """Nothing is deleted, because pilotcg cannot prove that no running program wants it."""

    def __init__(self, *, is_unknown: bool) -> None:
        self._at_most = 2**62 if is_unknown else 0
        self._recent: collections.deque[int] = collections.deque(maxlen=3)
        self._culprits: collections.deque[str] = collections.deque(maxlen=5)
        self.size = 0

    @property
    def is_worth_counting(self) -> bool:
        return self._at_most >= _WORTH_NAMING

    def note_ended(self, name: str, still_used: int) -> None:
        self._at_most += still_used
        self._recent.clear()
        if still_used >= _WORTH_NAMING:
            self._culprits.append(f"{name} ({format_size(still_used)})")

    def know(self, size: int) -> None:
        """For a backend that keeps the count itself."""
        self._at_most = size
        self._recent.clear()
        self.count(size)

    def count(self, unexplained: int) -> None:
        """`unexplained` is what the pool uses beyond its running payloads."""
        self.size = max(0, min(self._at_most, unexplained))
        self._recent.append(self.size)
        if len(self._recent) == self._recent.maxlen:  # one count can be low, if a payload's use was moving
            self._at_most = max(self._recent)
        if not self.is_worth_counting:
            self.size = 0
            self._culprits.clear()

    @property
    def problem(self) -> str | None:
        if self.size < _WORTH_NAMING:
            return None
        by = f", by {', '.join(self._culprits)}" if self._culprits else ""
        return (
            f"{format_size(self.size)} was left behind in tmpfs, shared memory or stuck processes{by}. "
            "That includes shared memory of no known owner. Look in /dev/shm and at `ipcs -m`"
        )
