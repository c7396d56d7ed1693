"""Which payload each process on the host belongs to.

A payload is what descends from its main process. Its supervisor adopts its orphans, so that they can still be placed.
"""

from __future__ import annotations

import os
import time
from typing import Protocol

from pilotcg.linux import proc

_SCAN_SHARE_OF_TIME = 0.05
_SCAN_WINDOW_SECONDS = 5.0


class Tree(Protocol):
    id: str
    members: dict[int, int]  # pid: start time

    def owns_orphan(self, pid: int) -> bool: ...


class Census:
    def __init__(self) -> None:
        self.owners: dict[int, Tree | None] = dict.fromkeys((os.getpid(), os.getppid()))  # the keepers
        self.adopters: dict[int, Tree] = {}  # by supervisor
        self._newest_pid = ""
        self._next_scan = 0.0

    def scan(self, *, now: bool = False) -> None:
        """Place the processes that are new since the last scan."""
        start = time.monotonic()
        if not now and start < self._next_scan:
            return
        newest = proc.newest_pid()
        if newest != self._newest_pid:
            pids = set(proc.all_pids())
            for pid in self.owners.keys() - pids:
                self.assign(pid, None, 0)
                del self.owners[pid]
            for pid in pids - self.owners.keys():
                self.place(pid)
            self._newest_pid = newest
        # Scans are not delayed until they have used up their share of the last few seconds.
        earned = max(self._next_scan, start - _SCAN_WINDOW_SECONDS)
        self._next_scan = min(start + 1, earned + (time.monotonic() - start) / _SCAN_SHARE_OF_TIME)

    def assign(self, pid: int, tree: Tree | None, start: int) -> None:
        if previous := self.owners.get(pid):
            previous.members.pop(pid, None)
        self.owners[pid] = tree
        if tree:
            tree.members[pid] = start

    def place(self, pid: int) -> Tree | None:
        unplaced: list[tuple[int, proc.Stat]] = []
        while pid not in self.owners and (stat := proc.stat(pid)):
            unplaced.append((pid, stat))
            pid = stat.parent
        if unplaced and pid != 0 and pid not in self.owners:
            # The parent ended as we looked. By now its child has a new one, unless /proc hides it.
            again = proc.stat(unplaced[-1][0])
            if again and again.parent != pid:
                return self.place(unplaced[0][0])
        tree = self.owners.get(pid)
        for child, stat in reversed(unplaced):
            adopter = self.adopters.get(stat.parent)
            if adopter and adopter.owns_orphan(child):
                tree = adopter
            self.assign(child, tree, stat.start)
        return tree
