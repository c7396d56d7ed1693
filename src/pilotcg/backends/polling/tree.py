"""One payload's processes, and the manager standing in for the kernel: it freezes, and finds what is past its limit."""

from __future__ import annotations

import signal
import time

import attrs

from pilotcg.backends.base import Enclosure, Spec, Usage
from pilotcg.backends.polling.census import Census
from pilotcg.backends.polling.memory import TreeMemory
from pilotcg.backends.polling.nices import Nices
from pilotcg.decide.limits import Limits
from pilotcg.errors import Invalid
from pilotcg.linux import proc, shared_memory
from pilotcg.wire.messages import SharedPiece
from pilotcg.wire.protocol import ID_VARIABLE

_SMALL_OVERSHOOT = 1.25
_SECONDS_TO_STOP = 0.05
_SECONDS_TO_GROW = 0.002  # by some 4 MiB


@attrs.define
class Shared:
    """What all the trees of one pool share."""

    census: Census
    nices: Nices
    used: int = 0
    brake: int = 2**62
    # For each piece of shared memory, the top-level payloads that seem to have made it.
    makers: dict[shared_memory.Key, set[ProcessTree]] = attrs.field(factory=dict)
    met_a_closed_process: bool = False
    trees: set[ProcessTree] = attrs.field(factory=set)


class ProcessTree(Enclosure):
    def __init__(self, shared: Shared, spec: Spec) -> None:
        self.id, self._spec, self._shared, self._census = spec.id, spec, shared, shared.census
        self.members: dict[int, int] = {}  # pid: start time
        self._parent = spec.parent if isinstance(spec.parent, ProcessTree) else None
        self._nested: list[ProcessTree] = []
        self._limits: Limits | None = None
        self._memory, self._usage = TreeMemory(shared_memory.start_of(spec.main)), Usage()
        self._claims: set[shared_memory.Key] = set()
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
        self._clock_when_measured = self._cpu_clock()
        living = self._living()
        if self._stopped:
            self._stop([pid for pid, stat in living.items() if stat.parent in self._stopped], living)
        used, files, is_in_doubt = self._memory.measure(living, exact=exact)
        cpu = max(self._usage.cpu_seconds or 0, sum(stat.cpu_seconds for stat in living.values()))
        self._shared.met_a_closed_process |= self._memory.met_a_closed_process
        pieces = self._own_pieces().values()
        made, lasting = (
            sum(each.size for each in pieces),
            sum(each.size for each in pieces if each.is_lasting),
        )
        self._record(
            Usage(used + made, files, cpu_seconds=cpu, tmpfs=lasting or None, is_in_doubt=is_in_doubt)
        )
        return self._usage

    def _cpu_clock(self) -> float:
        return sum(map(proc.cpu_clock, self.members)) + sum([tree._cpu_clock() for tree in self._nested])

    def has_woken(self) -> bool:
        """Whether it has run for long enough to grow since it was measured. This costs far less than measuring."""
        if self._cpu_clock() == self._clock_when_measured:
            return False
        self._census.scan()  # it may only have forked
        return abs(self._cpu_clock() - self._clock_when_measured) >= _SECONDS_TO_GROW

    def _own_pieces(self) -> dict[shared_memory.Key, shared_memory.Piece]:
        """A piece that two payloads could both have made counts for neither."""
        pieces, makers = self._memory.holdings.pieces, self._shared.makers
        if self._parent is None:
            self._claim(set(pieces))
        return {key: piece for key, piece in pieces.items() if len(makers.get(key, ())) <= 1}

    def _claim(self, keys: set[shared_memory.Key]) -> None:
        makers = self._shared.makers
        for key in keys - self._claims:
            makers.setdefault(key, set()).add(self)
        for key in self._claims - keys:
            if not any(key in other._claims for other in makers[key] - {self}):
                del makers[key]  # any sooner, and its last holder would be charged for it
        self._claims = keys

    def shared_memory(self) -> list[SharedPiece]:
        return shared_memory.removable(self._own_pieces())

    def _record(self, usage: Usage) -> None:
        if self._parent is None:
            self._shared.used += usage.used - self._usage.used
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
        self._spared.update(filter(proc.serves_fuse, new))
        for pid in (stopping := [pid for pid in new if pid not in self._spared]):
            self._stopped[pid] = proc.Process(pid, living[pid].start)
            self._stopped[pid].signal(signal.SIGSTOP)
        return stopping

    def _thaw(self) -> None:
        for process in reversed(self._stopped.values()):
            process.signal(signal.SIGCONT)
        self._stopped = {}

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
        self._claim(set())
        self._shared.trees.discard(self)
        for pid in list(self.members):
            self._census.assign(pid, None, 0)
        self._shared.nices.forget(self.thread_ids)
        if self._parent and self in self._parent._nested:
            self._parent._nested.remove(self)
        return True
