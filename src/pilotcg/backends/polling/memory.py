"""Adds up a process tree's memory, with shared pages counted once and lazily freed pages not at all.

Resident sizes are cheap to read, but count both. The exact figures take a walk through every page
table, which for a large tree can last seconds. So a walk yields each process's *discount*, the part of
its resident size that is not its own use, and looks in between take that off fresh resident sizes.
What has grown since the walk counts at once, and a doubt always makes the sum smaller.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping

import attrs

from pilotcg.base.units import GIB
from pilotcg.linux import proc

_QUICK_WALK = (32, GIB)  # processes and resident bytes that take some 10 ms, and are walked on the spot
_WALKING_SHARE_OF_TIME = 0.1
_LONGEST_DOUBT_SECONDS = 0.5
_FRESH_SECONDS = 0.2
_FRESH_LOOKS = 3  # on a busy machine looks are far apart, and a doubt that each one renewed would never end


@attrs.define
class _Reading:
    activity: tuple[float, ...]
    anonymous: int
    shared: int
    files: int
    discount: int = 0
    lazily_freed: int = 0

    @property
    def resident(self) -> int:
        return self.anonymous + self.shared


def _resident(pid: int) -> int:
    return sum(proc.resident(pid)[:2])


def _walk(sizes: dict[int, int], found: dict[int, tuple[int, int]]) -> None:
    """From each process's last resident size to its discount and its lazily freed bytes."""
    walked = {}
    for pid in sizes:
        before = _resident(pid)
        if figures := proc.proportional(pid):
            share, lazily_freed = figures
            walked[pid] = max(0, min(before, _resident(pid)) - share) + lazily_freed, lazily_freed
    for pid, size in sizes.items():
        # What a process let go of meanwhile may be in the shares of those that were read after it.
        left = _resident(pid)
        if pid in walked or not left:
            discount, lazily_freed = walked.get(pid, (0, 0))
            found[pid] = discount + max(0, size - left), lazily_freed


class TreeMemory:
    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}
        self._has_changed = False
        self._walker: threading.Thread | None = None
        self._found: dict[int, tuple[int, int]] = {}
        self._walk_began = self._next_walk = 0.0
        self._last_whole_walk = -1.0  # when it began
        self._doubt_began = self._doubt_renewed = -1.0
        self._looks_left = 0  # until an unsettled doubt lapses

    def measure(self, living: Mapping[int, proc.Stat], *, exact: bool) -> tuple[int, int, bool]:
        """Bytes in use, bytes of mapped files, and whether an exact figure is still awaited."""
        now = time.monotonic()
        if exact and now > self._doubt_renewed + _FRESH_SECONDS and self._looks_left <= 0:
            self._doubt_began = now
        self._read(living)
        self._collect()
        if not self._walker and (exact or (self._has_changed and now >= self._next_walk)):
            self._start_walk(now)
        is_overdue = now > self._doubt_began + _LONGEST_DOUBT_SECONDS
        is_settled = self._last_whole_walk >= self._doubt_began or is_overdue
        self._looks_left -= 1
        if exact:
            self._doubt_renewed, self._looks_left = now, 0 if is_settled else _FRESH_LOOKS
        owners = [self._readings[pid] for pid, stat in living.items() if not self._borrows_memory(pid, stat)]
        used = max(
            sum(max(0, reading.resident - reading.discount) for reading in owners),
            max((reading.anonymous - reading.lazily_freed for reading in owners), default=0),
        )
        return used, max((reading.files for reading in owners), default=0), exact and not is_settled

    def _read(self, living: Mapping[int, proc.Stat]) -> None:
        before, self._readings = self._readings, {}
        self._has_changed |= before.keys() != living.keys()
        for pid, stat in living.items():
            activity = stat.start, stat.only_forked, stat.cpu_seconds, stat.minor_faults, stat.resident_pages
            old = before.get(pid)
            if old and old.activity == activity:
                self._readings[pid] = old
                continue
            self._has_changed = True
            reading = self._readings[pid] = _Reading(activity, *proc.resident(pid))
            if old and old.activity[:2] == activity[:2]:
                # Shared memory that it has mapped since may be in others' sizes, or in its own, already.
                more_shared = max(0, reading.shared - old.shared)
                reading.discount = min(old.discount + more_shared, reading.resident)
                reading.lazily_freed = min(old.lazily_freed, reading.anonymous)
            else:
                self._found.pop(pid, None)
                reading.discount = reading.shared
                if stat.only_forked:  # a daemon has lost the parent that it shares its pages with
                    inherited = proc.resident(stat.parent)[0] if stat.parent in living else 0
                    reading.discount += min(reading.anonymous, inherited) or reading.anonymous
                    reading.lazily_freed = before[stat.parent].lazily_freed if stat.parent in before else 0

    def _borrows_memory(self, pid: int, stat: proc.Stat) -> bool:
        """A child of vfork has its parent's memory, not a share of it, until it calls exec.

        A true fork copies no mappings of files, so only such a child has as many of those as its parent.
        """
        parent, child = self._readings.get(stat.parent), self._readings[pid]
        if not (stat.only_forked and parent):
            return False
        is_as_large = abs(child.anonymous - parent.anonymous) <= parent.anonymous // 8
        return is_as_large and child.files == parent.files

    def _start_walk(self, now: float) -> None:
        self._has_changed, self._walk_began, self._found = False, now, {}
        sizes = {pid: reading.resident for pid, reading in self._readings.items()}
        most_processes, most_bytes = _QUICK_WALK
        mapped = sum(reading.resident + reading.files for reading in self._readings.values())
        if len(sizes) <= most_processes and mapped <= most_bytes:
            _walk(sizes, self._found)
            self._take_results()
            return
        walker = threading.Thread(target=_walk, args=(sizes, self._found), daemon=True)
        try:
            walker.start()
        except RuntimeError:  # at the limit on processes; the discounts stay as they are
            return
        self._walker = walker

    def _collect(self) -> None:
        if self._walker and not self._walker.is_alive():
            self._walker = None
            self._take_results()

    def _take_results(self) -> None:
        for pid, (discount, lazily_freed) in self._found.items():
            if reading := self._readings.get(pid):
                reading.discount, reading.lazily_freed = discount, lazily_freed
        self._last_whole_walk = self._walk_began
        self._next_walk = self._walk_began + (time.monotonic() - self._walk_began) / _WALKING_SHARE_OF_TIME
