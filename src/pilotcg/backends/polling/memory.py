"""Adds up the memory that a process tree has made. Pages that it shares count once, and lazily freed ones not at all.

Resident sizes are cheap to read, but count both. The exact figures take a walk through every page table, which for a
large tree can last seconds. So a walk yields each process's *discount*, the part of its anonymous memory that is not its
own use, and looks in between take that off fresh resident sizes. Anonymous memory that has grown since the walk counts at
once, and shared memory from the next walk.
Uncertain pages are not counted, so that no payload is killed on an overestimate.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping

import attrs

from pilotcg.backends.polling.holdings import HIDDEN, Holdings
from pilotcg.base.units import GIB, MIB
from pilotcg.linux import proc

_QUICK_WALK = (32, GIB)  # processes and resident bytes that take some 10 ms, and are walked on the spot
_WALKING_SHARES_OF_TIME = 0.02, 0.1  # the second where much is shared, and so may grow unseen between walks
_MUCH_SHARED = 16 * MIB
_LONGEST_DOUBT_SECONDS = 0.5
_FRESH_SECONDS = 0.2
_FRESH_LOOKS = 3  # an exact figure counts for this many looks, however far apart a busy machine makes them


@attrs.define
class _Reading:
    activity: tuple[float, ...]
    anonymous: int
    shared: int
    files: int
    faults: int
    discount: int = 0
    lazily_freed: int = 0


@attrs.define
class _Walk:
    began: float
    sizes: dict[int, int]  # each process's anonymous memory, as last read
    faults: dict[int, int]
    quiet_until: float  # the time of day at which the tree was last known to have made nothing new
    found: dict[int, tuple[int, int]] = attrs.field(factory=dict)  # its discount, and its lazily freed bytes
    met_a_closed_process: bool = False

    def run(self, holdings: Holdings) -> None:
        walked, hidden = {}, {}
        for pid in self.sizes:
            before, shared, _ = proc.resident(pid)
            if figures := proc.proportional(pid):
                share, lazily_freed = figures
                walked[pid] = max(0, min(before, proc.resident(pid)[0]) - share) + lazily_freed, lazily_freed
            elif shared:
                hidden[pid] = shared
        most_hidden = {(HIDDEN, min(hidden)): max(hidden.values())} if hidden else {}
        holdings.look(self.faults, self.quiet_until, most_hidden)
        for pid, size in self.sizes.items():
            # What a process let go of meanwhile may be in the shares of those that were read after it.
            left = proc.resident(pid)[0]
            if pid in walked or not left:
                discount, lazily_freed = walked.get(pid, (0, 0))
                self.found[pid] = discount + max(0, size - left), lazily_freed
            elif left + hidden.get(pid, 0) > _MUCH_SHARED:
                self.met_a_closed_process = True


class TreeMemory:
    def __init__(self, started: float, pilot_started: float = 0.0) -> None:
        self.holdings = Holdings(pilot_started)
        self.met_a_closed_process = False  # one whose page tables /proc would not show
        self._readings: dict[int, _Reading] = {}
        self._has_changed, self._quiet_until = False, started
        self._walk = _Walk(0.0, {}, {}, started)
        self._walker: threading.Thread | None = None
        self._next_walk = 0.0
        self._last_whole_walk = -1.0  # when it began
        self._doubt_began = self._doubt_renewed = -1.0
        self._looks_left = 0  # until an unsettled doubt lapses

    def measure(self, living: Mapping[int, proc.Stat], *, exact: bool) -> tuple[int, int, bool]:
        """Bytes of anonymous memory, bytes of mapped files, and whether an exact figure is still awaited."""
        now = time.monotonic()
        if exact and now > self._doubt_renewed + _FRESH_SECONDS and self._looks_left <= 0:
            self._doubt_began = now
        self._read(living)
        self._collect()
        if not self._has_changed:
            self._quiet_until = time.time()
        if not self._walker and (exact or (self._has_changed and (now >= self._next_walk or not living))):
            self._start_walk(now)
        is_overdue = now > self._doubt_began + _LONGEST_DOUBT_SECONDS
        is_settled = self._last_whole_walk >= self._doubt_began or is_overdue
        self._looks_left -= 1
        if exact:
            self._doubt_renewed, self._looks_left = now, 0 if is_settled else _FRESH_LOOKS
        owners = [self._readings[pid] for pid, stat in living.items() if not self._borrows_memory(pid, stat)]
        used = max(
            sum(max(0, reading.anonymous - reading.discount) for reading in owners),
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
            reading = self._readings[pid] = _Reading(activity, *proc.resident(pid), stat.minor_faults)
            if old and old.activity[:2] == activity[:2]:
                reading.discount = min(old.discount, reading.anonymous)
                reading.lazily_freed = min(old.lazily_freed, reading.anonymous)
            else:
                self._walk.found.pop(pid, None)
                if stat.only_forked:
                    # Only a walk can tell how much it inherited: its parent may have shrunk or ended since.
                    reading.discount = reading.anonymous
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
        sizes = {pid: reading.anonymous for pid, reading in self._readings.items()}
        faults = {pid: reading.faults for pid, reading in self._readings.items()}
        self._walk = _Walk(now, sizes, faults, self._quiet_until)
        self._has_changed, self._quiet_until = False, time.time()
        most_processes, most_bytes = _QUICK_WALK
        mapped = sum(
            reading.anonymous + reading.shared + reading.files for reading in self._readings.values()
        )
        if len(sizes) > most_processes or mapped > most_bytes:
            walker = threading.Thread(target=self._walk.run, args=(self.holdings,), daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread is to be had, so the manager walks itself
                walker.start()
                self._walker = walker
                return
        self._walk.run(self.holdings)
        self._take_results()

    def _collect(self) -> None:
        if self._walker and not self._walker.is_alive():
            self._walker = None
            self._take_results()

    def _take_results(self) -> None:
        walk = self._walk
        for pid, (discount, lazily_freed) in walk.found.items():
            if reading := self._readings.get(pid):
                reading.discount, reading.lazily_freed = discount, lazily_freed
        self.met_a_closed_process |= walk.met_a_closed_process
        shared = sum(reading.discount + reading.shared for reading in self._readings.values())
        share_of_time = _WALKING_SHARES_OF_TIME[shared > _MUCH_SHARED]
        self._last_whole_walk = walk.began
        self._next_walk = walk.began + (time.monotonic() - walk.began) / share_of_time
