"""Reads a cgroup's use, corrected for memory that only looks reclaimable."""

from __future__ import annotations

import time

from pilotcg.decide.thrashing import Strain
from pilotcg.linux.cgroup import Cgroup, MemoryStat

_PROOF_SECONDS = 1.0


def strain_of(cgroup: Cgroup, stat: MemoryStat, brake_touches: int) -> Strain:
    waited = cgroup.seconds_waited("memory")
    return Strain(waited, stat.major_faults, brake_touches, stat.reread, stat.cache, stat.mapped)


class Gauge:
    """The kernel lists the directory entries of tmpfs files as reclaimable, but cannot free them.

    Only a brake shows the difference: whatever stays above it for a second has withstood reclaim.
    """

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._over_since: float | None = None
        self.pinned = 0

    def read(self, brake: int | None) -> MemoryStat:
        stat, now = self._cgroup.memory(), time.monotonic()
        if brake is None or stat.used + stat.slab <= brake * 1.002 + 256 * 1024:
            self._over_since = None
        elif self._over_since is None:
            self._over_since = now
        elif now >= self._over_since + _PROOF_SECONDS:
            self.pinned = stat.slab
        self.pinned = min(self.pinned, stat.slab)
        stat.used += self.pinned
        stat.reclaimable -= self.pinned
        return stat
