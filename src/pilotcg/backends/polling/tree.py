"""One payload's processes, and the manager standing in for the kernel: it freezes, and finds what is past its limit."""

from __future__ import annotations

import contextlib
import signal
import threading
import time

import attrs

from pilotcg.backends.base import PayloadGroup, Spec, Usage
from pilotcg.backends.polling.census import Census
from pilotcg.backends.polling.holdings import Unowned
from pilotcg.backends.polling.memory import TreeMemory
from pilotcg.backends.polling.nices import Nices
from pilotcg.decide.limits import Limits
from pilotcg.errors import Invalid
from pilotcg.linux import libc, proc
from pilotcg.wire import orphans
from pilotcg.wire.protocol import ID_VARIABLE

_SMALL_OVERSHOOT = 1.25
_SECONDS_TO_STOP = 0.05
_SECONDS_TO_GROW = 0.002  # by some 4 MiB


@attrs.define
class Shared:
    """What all the trees of one pool share."""

    census: Census
    nices: Nices
    pilot_started: float
    owned: int = 0
    unowned: Unowned = attrs.field(factory=Unowned)
    counts_unowned: bool = True
    brake: int = 2**62
    met_a_closed_process: bool = False
    trees: set[ProcessTree] = attrs.field(factory=set)

    @property
    def used(self) -> int:
        return self.owned + (self.unowned.size if self.counts_unowned else 0)


class ProcessTree(PayloadGroup):
    def __init__(self, shared: Shared, spec: Spec) -> None:
        self.id, self._spec, self._shared, self._census = spec.id, spec, shared, shared.census
        self.members: dict[int, int] = {}  # pid: start time
        self._parent = spec.parent if isinstance(spec.parent, ProcessTree) else None
        self._nested: list[ProcessTree] = []
        self._limits: Limits | None = None
        self._memory, self._usage = TreeMemory(spec.main.started_at, shared.pilot_started), Usage()
        self._has_janitor = False
        self._stopped: dict[int, proc.Process] = {}  # parents before their children
        self._spared: set[int] = set()
        self._searched_for_orphans = False
        self._clock_when_measured, self.changed_at = 0.0, time.monotonic()
        shared.trees.add(self)
        if self._parent:
            self._parent._nested.append(self)
        if spec.supervisor and spec.supervisor.is_alive():
            self._census.adopters[spec.supervisor.pid] = self
        if spec.main.is_alive():
            self._census.assign(spec.main.pid, self, spec.main.start)

    def owns_orphan(self, pid: int) -> bool:
        supervisor, is_shared = self._spec.supervisor, self._spec.has_other_children
        return bool(
            supervisor and orphans.is_payloads(pid, supervisor.pid, self.id, has_other_children=is_shared)
        )

    def apply(self, limits: Limits) -> None:
        if limits.is_frozen != bool(self._limits and self._limits.is_frozen):
            (self._freeze if limits.is_frozen else self._thaw)()
        if limits.weight and self._spec.supervisor and not self._parent:
            self._shared.nices.weigh(self.thread_ids, limits.relative_weight)
        self._limits = limits

    def is_past(self, limits: Limits, now: float) -> bool:
        if not limits.own or self._usage.used <= limits.own:
            return False
        usage = self.measure(exact=True)
        reprieve = limits.reprieve[usage.used > limits.own * _SMALL_OVERSHOOT]
        return usage.used > limits.own and not usage.is_in_doubt and now >= reprieve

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
        self._clock_when_measured = self._cpu_clock()
        living = self._living()
        if self._stopped:
            self._stop([pid for pid, stat in living.items() if stat.parent in self._stopped], living)
        main = living.get(self._spec.main.pid)
        # Until its exec it is a copy of the supervisor.
        if main and main.only_forked and self._spec.supervisor:
            del living[self._spec.main.pid]
        used, files, is_in_doubt = self._memory.measure(living, exact=exact)
        cpu = max(self._usage.cpu_seconds or 0, sum(stat.cpu_seconds for stat in living.values()))
        self._shared.met_a_closed_process |= self._memory.met_a_closed_process
        pieces = self._memory.holdings.pieces.values()
        own, named = sum(each.own for each in pieces), sum(each.own for each in pieces if each.is_lasting)
        if exact and any(each.is_lasting for each in pieces):
            self._has_janitor = bool(self.janitors(self._spec.main))
        freed = [each for each in pieces if self._has_janitor or not each.is_lasting]
        usage = Usage(
            used + own,
            files,
            cpu_seconds=cpu,
            tmpfs=named or None,
            lasting=0 if self._has_janitor else named,
            unowned=sum(each.in_pool - each.own for each in freed),
            is_in_doubt=is_in_doubt,
        )
        self._record(usage)
        return usage

    def _cpu_clock(self) -> float:
        seconds = sum(map(proc.cpu_clock, self.members))
        for tree in self._nested:
            seconds += tree._cpu_clock()
        return seconds

    def has_woken(self) -> bool:
        """Whether it has run for long enough to grow since it was measured. This costs far less than measuring."""
        if self._cpu_clock() == self._clock_when_measured:
            return False
        self._census.scan()  # it may only have forked
        return abs(self._cpu_clock() - self._clock_when_measured) >= _SECONDS_TO_GROW

    def _record(self, usage: Usage) -> None:
        if self._parent is None:
            self._shared.owned += usage.used - self._usage.used
            self._shared.unowned.note(self.id, self._memory.holdings.pieces)
        if usage != self._usage:
            self.changed_at = time.monotonic()
        self._usage = usage

    def write(self, file: str, value: str) -> None:
        if file != "cpu.weight":
            raise Invalid(f"there is no {file} in polling mode. Only cpu.weight can be set")

    def _processes(self, nested: bool = True) -> list[proc.Process]:
        self._census.scan(now=True)
        return [proc.Process(pid, stat.start) for pid, stat in self._living(nested).items()]

    def _freeze(self) -> None:
        """What the payload has stopped itself must stay stopped afterwards, and a hook needs its FUSE mounts."""
        self._census.scan(now=True)
        living = self._living()
        is_taken_over = self._limits is None  # then it was an earlier manager that stopped them
        self._spared = {pid for pid, stat in living.items() if stat.state == "T" and not is_taken_over}
        generation = [pid for pid, stat in living.items() if stat.parent not in living]
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while generation:  # a parent that saw its child stop might take that for its end
            stopping, parents = self._stop(generation, living), set(generation)
            generation = [pid for pid, stat in living.items() if stat.parent in parents]
            while generation and time.monotonic() < deadline and not all(map(proc.is_stopped, stopping)):
                time.sleep(0.001)

    def _stop(self, pids: list[int], living: dict[int, proc.Stat]) -> list[int]:
        """Each measurement calls this too, for children that were forked as the freeze began."""
        new = [pid for pid in pids if pid not in self._stopped and pid not in self._spared]
        # A debugger would take the signal for its program's end.
        self._spared.update(pid for pid in new if proc.serves_fuse(pid) or proc.is_traced(pid))
        for pid in (stopping := [pid for pid in new if pid not in self._spared]):
            self._stopped[pid] = proc.Process(pid, living[pid].start)
            self._stopped[pid].signal(signal.SIGSTOP)
        return stopping

    def _thaw(self) -> None:
        for process in reversed(self._stopped.values()):
            process.signal(signal.SIGCONT)
        self._stopped = {}

    def kill(self, *, nested: bool = True, spare_janitors: bool = False) -> None:
        self._claim_orphans()
        processes = self._processes(nested)
        has_named_memory = any(piece.is_lasting for piece in self._memory.holdings.pieces.values())
        spared = self.janitors(self._spec.main) if spare_janitors and has_named_memory else []
        proc.kill_together(victims := [process for process in processes if process.pid not in spared])
        if self._shared.nices.is_reniced(self.thread_ids):  # no user can undo that, and dying takes CPU time
            with contextlib.suppress(RuntimeError):
                pids = [process.pid for process in victims]
                threading.Thread(target=libc.release_memory, args=(pids,), daemon=True).start()

    def _claim_orphans(self) -> None:
        """A dead supervisor's orphans go to init, and only their environment tells whose they are."""
        supervisor = self._spec.supervisor
        if supervisor is None or self._searched_for_orphans or supervisor.is_alive():
            return
        self._searched_for_orphans = True
        mark = f"{ID_VARIABLE}={self._spec.id}"
        for process in filter(None, map(proc.Process.find, proc.all_pids())):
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
        self._shared.unowned.note_ended(self.id)
        self._shared.trees.discard(self)
        for pid in list(self.members):
            self._census.assign(pid, None, 0)
        self._shared.nices.forget(self.thread_ids)
        if self._parent and self in self._parent._nested:
            self._parent._nested.remove(self)
        return True
