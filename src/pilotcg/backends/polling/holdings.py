"""Whose shared memory is whose. Without cgroups the kernel keeps no record of that, so it has to be shown.

A payload is charged for its anonymous mappings and for the segments that it created. Of a file in memory it is charged
for the growth that its own counters account for, while it held the file, less all that another holder may have written.
Say that a payload holds a file of 200 MiB. If it has since written 50 MiB while the file grew to 300, 50 are its own.
The other 250 are *unowned*: they count against the pool, and against no payload.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from typing import NamedTuple

from pilotcg.base.units import MIB
from pilotcg.linux import proc, shared_memory
from pilotcg.linux.shared_memory import Key

HIDDEN = -2  # stands for a device, in the key of what processes hold that /proc will not describe
_CLOCK_TICK = 0.01  # files are stamped by a coarse clock
_MOST_REMEMBERED = 4096


class Piece(NamedTuple):
    size: int
    path: str = ""
    is_lasting: bool = False
    explained: int = 0  # the growth that the payload's counters account for
    by_others: int = 0  # the most that its other holders can have made
    before_the_pilot: int = 0  # what an older piece had when first seen, which is not the pool's

    @property
    def own(self) -> int:
        return max(0, min(self.explained, self.size - self.by_others))

    @property
    def in_pool(self) -> int:
        return max(self.own, self.size - self.before_the_pilot)


class _Counter:
    """What a rising count has gained since the last look. A gain is kept for one more look, as sizes may lag behind it."""

    def __init__(self) -> None:
        self._count = self._gain = self._unspent = 0

    def advance(self, count: int) -> None:
        kept, self._gain, self._count = min(self._unspent, self._gain), max(0, count - self._count), count
        self._unspent = kept + self._gain

    def spend(self, most: int) -> int:
        spent = min(most, self._unspent)
        self._unspent -= spent
        return spent


class Holdings:
    """The shared memory that one payload can write to."""

    def __init__(self, pilot_started: float) -> None:
        self.pieces: dict[Key, Piece] = {}
        self._pilot_started = pilot_started - _CLOCK_TICK
        self._pids: set[int] = set()  # that it has lately had
        self._written, self._faulted, self._mapped = _Counter(), _Counter(), _Counter()

    def look(self, faults: Mapping[int, int], since: float, hidden: Mapping[Key, int]) -> None:
        """`faults` has each process's count of page faults. The last look was at the time of day `since`."""
        self._pids = {*faults, *(self._pids if len(self._pids) < _MOST_REMEMBERED else ())}
        lasting = [(key, piece.path) for key, piece in self.pieces.items() if piece.is_lasting]
        found = shared_memory.find(faults, self._pids, dict(lasting[:_MOST_REMEMBERED]))
        self._written.advance(sum(proc.bytes_written(pid, to_disks=False) for pid in faults))
        # Reading maps many pages with each fault, so only writing brings both of these counts up together.
        self._faulted.advance(sum(faults.values()) * mmap.PAGESIZE)
        self._mapped.advance(sum(proc.resident(pid)[1] for pid in faults) if found else 0)

        pieces, grown = {key: Piece(size) for key, size in hidden.items()}, []
        for key, seen in found.items():
            old = self.pieces.get(key)
            more = self._explain(seen, old, since)
            if old is None:
                is_older = seen.born < self._pilot_started if seen.born else key[0] == shared_memory.SEGMENT
                old = Piece(0, before_the_pilot=seen.size if is_older and not seen.is_theirs else 0)
            explained = seen.size if seen.is_theirs else min(seen.size, old.explained + more)
            pieces[key] = old._replace(
                size=seen.size, path=seen.path, is_lasting=seen.is_lasting, explained=explained
            )
            if explained // MIB > old.explained // MIB and not seen.is_theirs:
                grown.append(key)
        for key, most in shared_memory.most_made_by_others(grown, faults).items() if grown else ():
            pieces[key] = pieces[key]._replace(by_others=max(most, pieces[key].by_others))
        self.pieces = pieces

    def _explain(self, seen: shared_memory.Sighting, old: Piece | None, since: float) -> int:
        """How much of the piece's growth is the payload's doing. A mapping shows that only between two looks."""
        is_new = old is None and (seen.born or 0) >= since - _CLOCK_TICK
        growth = max(0, seen.size - old.size) if old else seen.size if is_new else 0
        written = self._written.spend(growth) if seen.is_open else 0
        if old and seen.is_mapped:
            return written + self._mapped.spend(self._faulted.spend(growth - written))
        return written


class Unowned:
    """The shared memory in the pool that no running payload is charged for."""

    def __init__(self) -> None:
        self.size = 0
        self._held: dict[str, dict[Key, Piece]] = {}  # by top-level payload
        self._left: dict[Key, Piece] = {}  # by ended ones

    def note(self, payload: str, pieces: dict[Key, Piece]) -> None:
        if pieces != self._held.get(payload, {}):
            self._held[payload] = pieces
            self._add_up()

    def note_ended(self, payload: str) -> None:
        if pieces := self._held.pop(payload, None):
            self._left |= {key: piece for key, piece in pieces.items() if piece.is_lasting and piece.in_pool}
            self.recount()

    def recount(self) -> None:
        """See what has become of the pieces that ended payloads left."""
        sizes = {key: shared_memory.lasting_size(key, piece.path) for key, piece in self._left.items()}
        self._left = {
            key: self._left[key]._replace(size=size, explained=0) for key, size in sizes.items() if size
        }
        self._add_up()

    def _add_up(self) -> None:
        in_pool, owned = {key: piece.in_pool for key, piece in self._left.items()}, 0
        for pieces in self._held.values():
            for key, piece in pieces.items():
                in_pool[key], owned = max(in_pool.get(key, 0), piece.in_pool), owned + piece.own
        self.size = max(0, sum(in_pool.values()) - owned)
