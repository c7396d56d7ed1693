"""One payload's processes, and the manager standing in for the kernel: it freezes, and finds what is past its limit."""

from __future__ import annotations

import signal

import attrs
import psutil

from pilotcg.backends.base import Enclosure, Spec, Usage
from pilotcg.backends.polling.census import Census
from pilotcg.backends.polling.memory import TreeMemory
from pilotcg.backends.polling.nices import Nices
from pilotcg.decide.limits import Limits
from pilotcg.errors import Invalid
from pilotcg.linux import proc
from pilotcg.wire.protocol import ID_VARIABLE

_SMALL_OVERSHOOT = 1.25


@attrs.define
class Shared:
    """What all the trees of one pool share."""

    census: Census
    nices: Nices
    used: int = 0
    brake: int = 2**62


class ProcessTree(Enclosure):
    def __init__(self, shared: Shared, spec: Spec) -> None:
        self.id, self._spec, self._shared, self._census = spec.id, spec, shared, shared.census
        self.members: dict[int, int] = {}  # pid: start time
        self._parent = spec.parent if isinstance(spec.parent, ProcessTree) else None
        self._nested: list[ProcessTree] = []
        self._limits: Limits | None = None
        self._memory, self._usage = TreeMemory(), Usage()
        self._stopped: dict[int, proc.Process] = {}
        self._searched_for_orphans = False
        if self._parent:
            self._parent._nested.append(self)
        if spec.supervisor and spec.supervisor.is_alive():
            self._census.adopters[spec.supervisor.pid] = self
        if spec.main.is_alive():
            self._census.assign(spec.main.pid, self, spec.main.start)

    def apply(self, limits: Limits) -> None:
        if limits.is_frozen != bool(self._limits and self._limits.is_frozen):
            self._freeze(limits.is_frozen)
        if limits.weight and self._spec.supervisor and not self._parent:
            self._shared.nices.weigh(self.thread_ids, limits.weight)
        self._limits = limits

    def is_past(self, limits: Limits, now: float) -> bool:
        if not limits.own or self._usage.used <= limits.own:
            return False
        usage = self.measure(exact=True)
        reprieve = limits.reprieve[usage.used > limits.own * _SMALL_OVERSHOOT]
        return usage.used > limits.own and not usage.is_in_doubt and now >= reprieve

    def fits_in(self, limit: int) -> bool:
        return self.measure(exact=True).used <= limit

    def _living(self, nested: bool = True) -> dict[int, proc.Stat]:
        living = {}
        for pid, start in list(self.members.items()):
            stat = proc.stat(pid)
            if stat is None or stat.start != start:
                del self.members[pid]
                self._census.owners.pop(pid, None)
            elif not stat.ended:
                living[pid] = stat
        for tree in self._nested if nested else ():
            living.update(tree._living())
        return living

    def pids(self) -> list[int]:
        self._census.scan()
        return list(self._living())

    def thread_ids(self) -> list[int]:
        return [tid for pid in self._living() for tid in proc.thread_ids(pid)]

    def holds(self, pid: int) -> bool:
        if pid in self.members:
            return proc.Process(pid, self.members[pid]).is_alive()
        return any(tree.holds(pid) for tree in self._nested)

    def measure(self, *, exact: bool = False) -> Usage:
        self._census.scan()
        living = self._living()
        if self._stopped:
            self._stop_newborn(living)
        used, files, is_in_doubt = self._memory.measure(living, exact=exact)
        cpu = max(self._usage.cpu_seconds or 0, sum(stat.cpu_seconds for stat in living.values()))
        faults = sum(stat.major_faults for stat in living.values())
        self._record(Usage(used, files, cpu_seconds=cpu, major_faults=faults, is_in_doubt=is_in_doubt))
        return self._usage

    def _record(self, usage: Usage) -> None:
        if self._parent is None:
            self._shared.used += usage.used - self._usage.used
        self._usage = usage

    def write(self, file: str, value: str) -> None:
        if file != "cpu.weight":
            raise Invalid(f"there is no {file} in polling mode. Only cpu.weight can be set")

    def _processes(self, nested: bool = True) -> list[proc.Process]:
        self._census.scan(now=True)
        return [proc.Process(pid, stat.start) for pid, stat in self._living(nested).items()]

    def _freeze(self, frozen: bool) -> None:
        if frozen:
            self._stopped = {process.pid: process for process in self._processes()}
        for process in self._stopped.values():
            process.signal(signal.SIGSTOP if frozen else signal.SIGCONT)
        if not frozen:
            self._stopped = {}

    def _stop_newborn(self, living: dict[int, proc.Stat]) -> None:
        """Children forked as the freeze began. The hook is new too, but its parent was not stopped."""
        for pid, stat in living.items():
            if pid not in self._stopped and stat.parent in self._stopped:
                self._stopped[pid] = proc.Process(pid, stat.start)
                self._stopped[pid].signal(signal.SIGSTOP)

    def kill(self, *, nested: bool = True) -> None:
        self._claim_orphans()
        processes = self._processes(nested)
        # All stop before any dies, so that no shell gets to act on the death of its child.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.signal(number)

    def _claim_orphans(self) -> None:
        """A dead supervisor's orphans go to init, and only their environment tells whose they are."""
        supervisor = self._spec.supervisor
        if supervisor is None or self._searched_for_orphans or supervisor.is_alive():
            return
        self._searched_for_orphans = True
        mark = f"{ID_VARIABLE}={self._spec.id}"
        for process in filter(None, map(proc.Process.find, psutil.pids())):
            if process.start >= supervisor.start and mark in proc.environment(process.pid):
                self._census.assign(process.pid, self, process.start)

    def is_empty(self, *, nested: bool = True) -> bool:
        self._claim_orphans()
        return not self._processes(nested)

    def remove(self) -> bool:
        supervisor = self._spec.supervisor
        if supervisor and self._census.adopters.get(supervisor.pid) is self:
            del self._census.adopters[supervisor.pid]
        if self._living():
            self.measure()  # survivors still count
            return False
        self._record(Usage())
        for pid in list(self.members):
            self._census.assign(pid, None, 0)
        self._shared.nices.forget(self.thread_ids)
        if self._parent and self in self._parent._nested:
            self._parent._nested.remove(self)
        return True
