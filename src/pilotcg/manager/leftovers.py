"""Keeps count of the memory that ended payloads left in the pool: tmpfs files, segments, stuck processes."""

from __future__ import annotations

import collections

from pilotcg.base.units import MIB, format_size
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads

_WORTH_NAMING = 4 * MIB


class Leftovers:
    """Nothing is deleted, because pilotcg cannot prove that no running program wants it."""

    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self._at_most = 2**62 if context.totals["managers"] > 1 else 0
        self._recent: collections.deque[int] = collections.deque(maxlen=3)
        self._culprits: collections.deque[str] = collections.deque(maxlen=5)
        self.size = 0

    def note(self, ended: Payload) -> None:
        if ended.parent is None:
            self._at_most += ended.used
            self._recent.clear()
            if ended.used >= _WORTH_NAMING:
                self._culprits.append(f"{ended.demand.name} ({format_size(ended.used)})")

    def count(self) -> None:
        if self._at_most < _WORTH_NAMING:
            self.size = 0
            return
        backend, before = self._context.backend, self._context.backend.pool_used()
        running = self._context.timers.with_pulse(self._payloads.top_level())
        theirs = sum(self._payloads.measure(payload).used for payload in running)
        self.size = max(0, min(self._at_most, min(before, backend.pool_used()) - theirs))
        self._recent.append(self.size)
        if len(self._recent) == self._recent.maxlen:  # one count can be low, if a payload's use was moving
            self._at_most = max(self._recent)
        if self._at_most < _WORTH_NAMING:
            self._culprits.clear()

    @property
    def problem(self) -> str | None:
        if self.size < _WORTH_NAMING:
            return None
        by = f", by {', '.join(self._culprits)}" if self._culprits else ""
        return (
            f"{format_size(self.size)} was left behind in tmpfs, shared memory or stuck processes{by}. "
            "Look in /dev/shm and at `ipcs -m`"
        )
