"""The backend for hosts without a usable cgroup v2. It samples processes, and touches no cgroup.

Each supervisor adopts its payload's orphans, so a payload is exactly its supervisor's descendants.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

import psutil

from pilotcg.backends import base
from pilotcg.backends.base import Spec, Usage
from pilotcg.errors import Invalid
from pilotcg.linux import host, proc
from pilotcg.policy.budget import Surroundings
from pilotcg.policy.verdict import Evidence
from pilotcg.protocol import ID_VARIABLE, WITNESS_MARK

BEST_EFFORT = (
    "polling is best effort: limits are checked by sampling, so fast growth can overshoot them, "
    "and unmapped tmpfs files, swap and process counts are not limited"
)
_SCAN_SHARE_OF_TIME = 0.05
_SCAN_WINDOW_SECONDS = 5.0


class PollingBackend:
    is_kernel = False
    pool_path: str | None = None

    def __init__(self) -> None:
        self._ceiling = host.memory_ceiling()
        self.used = 0
        self.owners: dict[int, ProcessTree | None] = {}  # every process on the host
        self.adopters: dict[int, ProcessTree] = {}  # by supervisor
        self._newest_pid = ""
        self._next_scan = 0.0

    def limitations(self) -> list[str]:
        return [BEST_EFFORT]

    def survey(self) -> Surroundings:
        memory = psutil.virtual_memory()
        return Surroundings(self._ceiling, memory.total, memory.available, pool_used=self.used)

    def pool_used(self) -> int:
        return self.used

    def pool_ooms(self) -> int:
        return 0

    def set_pool(self, brake: int, backstop: int, on_brake: Callable[[], object]) -> None:
        """There is no brake: every sample is compared with the budget instead."""

    def enclosure(self, spec: Spec) -> ProcessTree:
        return ProcessTree(self, spec)

    def whereabouts(self, pid: int) -> str:
        tree = self._place(pid)
        return tree.spec.id if tree else base.PILOT

    def pilot_is_present(self) -> bool:
        return True

    def sweep(self, known_ids: set[str]) -> None:
        """Without a record of a payload, nothing marks its processes."""

    def dismantle(self) -> None:
        """Nothing was built."""

    def scan(self, *, now: bool = False) -> None:
        """Place the processes that are new since the last scan."""
        start = time.monotonic()
        if not now and start < self._next_scan:
            return
        newest = proc.newest_pid()
        if newest != self._newest_pid:
            pids = set(psutil.pids())
            for pid in self.owners.keys() - pids:
                self.assign(pid, None, 0)
                del self.owners[pid]
            for pid in pids - self.owners.keys():
                self._place(pid)
            self._newest_pid = newest
        # Scans are free until they have used up their share of the last few seconds.
        earned = max(self._next_scan, start - _SCAN_WINDOW_SECONDS)
        self._next_scan = min(start + 1, earned + (time.monotonic() - start) / _SCAN_SHARE_OF_TIME)

    def assign(self, pid: int, tree: ProcessTree | None, start: int) -> None:
        if previous := self.owners.get(pid):
            previous.members.pop(pid, None)
        self.owners[pid] = tree
        if tree:
            tree.members[pid] = start

    def _place(self, pid: int) -> ProcessTree | None:
        unplaced: list[tuple[int, proc.Stat]] = []
        while pid not in self.owners and (stat := proc.stat(pid)):
            unplaced.append((pid, stat))
            pid = stat.parent
        if unplaced and pid != 0 and pid not in self.owners:
            # The parent ended as we looked. By now its child has a new one, unless /proc hides it.
            again = proc.stat(unplaced[-1][0])
            if again and again.parent != pid:
                return self._place(unplaced[0][0])
        tree = self.owners.get(pid)
        for child, stat in reversed(unplaced):
            adopter = self.adopters.get(stat.parent)
            if adopter and WITNESS_MARK not in proc.environment(child):
                tree = adopter
            self.assign(child, tree, stat.start)
        return tree


class ProcessTree:
    path: str | None = None

    def __init__(self, backend: PollingBackend, spec: Spec) -> None:
        self.spec, self._backend = spec, backend
        self.members: dict[int, int] = {}  # pid: start time
        self.nested: list[ProcessTree] = []
        self._usage = Usage()
        self._activity: object = None
        self._stopped: dict[int, proc.Process] = {}
        self._searched_for_orphans = False
        if isinstance(spec.parent, ProcessTree):
            spec.parent.nested.append(self)
        if spec.supervisor and spec.supervisor.is_alive():
            backend.adopters[spec.supervisor.pid] = self
        if spec.main.is_alive():
            backend.assign(spec.main.pid, self, spec.main.start)

    def confine(self) -> None:
        """Membership began with the handle, and the limit is the monitor's to check."""

    def guard(self, on_tampering: Callable[[], object]) -> None:
        """The limit is in the manager's memory, out of the payload's reach."""

    def repair(self) -> list[str]:
        return []

    def _living(self) -> dict[int, proc.Stat]:
        living = {}
        for pid, start in list(self.members.items()):
            stat = proc.stat(pid)
            if stat is None or stat.start != start:
                del self.members[pid]
                self._backend.owners.pop(pid, None)
            elif not stat.ended:
                living[pid] = stat
        for tree in self.nested:
            living.update(tree._living())
        return living

    def pids(self) -> list[int]:
        self._backend.scan()
        return list(self._living())

    def thread_ids(self) -> list[int]:
        return [tid for pid in self._living() for tid in proc.thread_ids(pid)]

    def holds(self, pid: int) -> bool:
        if pid in self.members:
            return proc.Process(pid, self.members[pid]).is_alive()
        return any(tree.holds(pid) for tree in self.nested)

    def has_run(self) -> bool:
        return True

    def measure(self) -> Usage:
        self._backend.scan()
        living = self._living()
        if self._stopped:
            self._stop_newborn(living)
        activity = [(pid, s.cpu_seconds, s.minor_faults, s.resident_pages) for pid, s in living.items()]
        if activity == self._activity:
            return self._usage
        # A child of vfork has its parent's memory, not a share of it, until it calls exec.
        owners = [
            pid
            for pid, stat in living.items()
            if not (stat.only_forked and stat.parent in living and proc.waits_in_vfork(stat.parent))
        ]
        sizes = list(map(proc.resident if len(owners) == 1 else proc.proportional, owners))
        usage = Usage(
            used=sum(used for used, _ in sizes),
            cache=sum(mapped for _, mapped in sizes),
            cpu_seconds=max(self._usage.cpu_seconds or 0, sum(s.cpu_seconds for s in living.values())),
            major_faults=sum(stat.major_faults for stat in living.values()),
        )
        self._record(usage)
        self._activity = activity
        return usage

    def _record(self, usage: Usage) -> None:
        if self.spec.parent is None:
            self._backend.used += usage.used - self._usage.used
        self._usage = usage

    def pressure(self) -> float | None:
        return None

    def evidence(self) -> Evidence:
        return Evidence()

    def read(self, file: str) -> str | None:
        return None

    def write(self, file: str, value: str) -> None:
        if file != "cpu.weight":
            raise Invalid(f"there is no {file} in polling mode. Only cpu.weight can be set")

    def set_brake(self, level: int | None, on_brake: Callable[[], object]) -> None:
        """There is no brake."""

    def _processes(self) -> list[proc.Process]:
        self._backend.scan(now=True)
        return [proc.Process(pid, stat.start) for pid, stat in self._living().items()]

    def freeze(self, frozen: bool) -> None:
        if frozen:
            self._stopped = {process.pid: process for process in self._processes()}
        # After a restart, the new manager does not know which ones the old one stopped.
        for process in self._stopped.values() or self._processes():
            process.signal(signal.SIGSTOP if frozen else signal.SIGCONT)
        if not frozen:
            self._stopped = {}

    def _stop_newborn(self, living: dict[int, proc.Stat]) -> None:
        """Children forked as the freeze began. The hook is new too, but its parent was not stopped."""
        for pid, stat in living.items():
            if pid not in self._stopped and stat.parent in self._stopped:
                self._stopped[pid] = proc.Process(pid, stat.start)
                self._stopped[pid].signal(signal.SIGSTOP)

    def kill(self) -> None:
        self._claim_orphans()
        processes = self._processes()
        # All stop before any dies, so that no shell gets to act on the death of its child.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.signal(number)

    def _claim_orphans(self) -> None:
        """A dead supervisor's orphans go to init, and only their environment tells whose they are."""
        supervisor = self.spec.supervisor
        if supervisor is None or self._searched_for_orphans or supervisor.is_alive():
            return
        self._searched_for_orphans = True
        mark = f"{ID_VARIABLE}={self.spec.id}"
        for process in filter(None, map(proc.Process.find, psutil.pids())):
            if process.start >= supervisor.start and mark in proc.environment(process.pid):
                self._backend.assign(process.pid, self, process.start)

    def is_empty(self) -> bool:
        self._claim_orphans()
        return not self._processes()

    def remove(self) -> bool:
        supervisor = self.spec.supervisor
        if supervisor and self._backend.adopters.get(supervisor.pid) is self:
            del self._backend.adopters[supervisor.pid]
        if self._living():
            self.measure()  # survivors still count
            return False
        self._record(Usage())
        for pid in list(self.members):
            self._backend.assign(pid, None, 0)
        if isinstance(self.spec.parent, ProcessTree) and self in self.spec.parent.nested:
            self.spec.parent.nested.remove(self)
        return True
