"""What the manager needs from a backend. It never asks which one it has.

The core is given only the readers, so mypy keeps it from acting. The defaults are what holds without cgroups.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Protocol, Union

import attrs

from pilotcg.decide.budget import Budget, Surroundings
from pilotcg.decide.limits import Limits
from pilotcg.decide.sampling import Pace
from pilotcg.decide.thrashing import Strain
from pilotcg.decide.verdict import Evidence
from pilotcg.linux import mounts, proc
from pilotcg.linux.proc import Process
from pilotcg.wire.documents import ProcessUse

_OfThePilot = Literal["start", "tick", "stop", "drain", "wind down", "suspension", "score refused"]
_OfThePool = Literal["measure pool", "shortage", "queue", "paused", "classes"]
_OfAPayload = Literal[
    "sample memory", "brake", "measured", "check threads", "files", "stall", "side task", "supervisor"
]
Topic = Union[_OfThePilot, _OfThePool, _OfAPayload, Literal["clear out"]]


class Wakeup(NamedTuple):
    """Word from a brake, a timer or a signal that the pool, or the payload with this id, needs attention."""

    topic: Topic
    id: str | None = None


class InPayload(NamedTuple):
    id: str


Place = Union[InPayload, Literal["pilot", "outside", "other pool"]]


@attrs.frozen
class Usage:
    used: int = 0
    cache: int = 0
    swapped: int = 0  # what a pause moved to swap, and has not come back
    reclaimable: int = 0  # the cache, and whatever else the kernel can take back
    cpu_seconds: float | None = None
    mapped: int = 0  # the part of the cache that it has mapped, where a limit would count that
    peak_with_reclaimable: int | None = None
    tmpfs: int | None = None
    lasting: int = attrs.field(default=0, eq=False)  # what a kill would not free, when last measured exactly
    unowned: int = 0  # what a kill would free as well, although it is not known to be its own
    is_refused_swap: bool = attrs.field(default=False, eq=False)  # in a pause, the kernel moves no more of it
    is_in_doubt: bool = attrs.field(default=False, eq=False)  # an exact figure is still awaited

    @property
    def size(self) -> int:
        return self.used + self.swapped


@attrs.frozen
class Spec:
    id: str
    main: Process
    supervisor: Process | None  # None if nobody adopts its orphans for it
    parent: GroupReader | None = None
    has_other_children: bool = False  # its supervisor may adopt orphans that are not the payload's


class GroupReader(Protocol):
    """The processes of one payload, hook or salvage, as the core sees them."""

    path: str | None = None

    def measure(self, *, exact: bool = False) -> Usage:
        """Ask for an `exact` figure before harming a payload for it."""

    def is_past(self, limits: Limits, now: float) -> bool:
        """After a measurement: whether it is past its own limit, and the kernel will not kill it for that."""

    def pids(self) -> list[int]: ...
    def thread_ids(self) -> list[int]: ...
    def holds(self, pid: int) -> bool: ...
    def is_empty(self, *, nested: bool = True) -> bool: ...

    def has_run(self) -> bool:
        """False only if it has certainly not run since the last call."""
        return True

    def users_changes(self) -> dict[str, str]:
        """The user-writable files that are no longer as `apply` left them."""
        return {}

    def pressure(self) -> float | None:
        return None

    def strain(self) -> Strain | None:
        """Its counters as of the last measurement. None where nothing limits its page cache."""
        return None

    def files_in_use(self) -> dict[str, int]:
        """For each file that it maps or reads, how many bytes of it at least."""
        return {}

    def janitors(self, main: Process) -> list[int]:
        return [pid for pid in proc.janitors(self.pids()) if pid != main.pid]

    def evidence(self) -> Evidence:
        return Evidence()


class PayloadGroup(GroupReader, Protocol):
    """The same processes, as the driver acts on them."""

    def confine(self, limits: Limits) -> None:
        """Set the limits, then put the main process under them. Safe to repeat."""
        self.apply(limits)

    def apply(self, limits: Limits) -> None:
        """Bring the limits in force in line with these. Safe to repeat."""

    def squeeze(self, limit: int) -> bool:
        """Take back its page cache, and say whether a limit this low would kill nothing. Called apart from the loop."""
        return True

    def repair(self) -> list[str]:
        """Undo tampering, and name what was tampered with."""
        return []

    def write(self, file: str, value: str) -> None: ...
    def kill(self, *, nested: bool = True, spare_janitors: bool = False) -> None:
        """Kill its processes, with or without the payloads nested in it. Repeat this until `is_empty`.

        Janitors are spared only if there is shared memory for them to remove.
        """

    def kill_one(self, pid: int) -> None:
        proc.signal_if(pid, 9, lambda: self.holds(pid))

    def remove(self) -> bool:
        """False while something in it cannot die."""


class PoolReader(Protocol):
    pool_path: str | None = None

    def group(self, spec: Spec) -> GroupReader:
        """A handle on a payload's processes, whether or not it has been confined yet."""

    def limitations(self) -> list[str]: ...
    def measure_pool(self) -> Surroundings: ...
    def pool_used(self) -> int: ...
    def intervals(self, pace: Pace) -> tuple[float, float]:
        """The seconds between a payload's looks, and between its inspections."""

    def whereabouts(self, pid: int) -> Place: ...

    def pool_is_at_brake(self) -> bool:
        """Whether the last measurement found the pool at its brake. A backend whose brake sends a wake-up may say no."""
        return False

    def unowned(self) -> int | None:
        """What the pool uses beyond its running payloads. None if only measuring them all can tell."""
        return None

    def has_cpu_weights(self) -> bool:
        """Whether a payload's share of the cores can be lowered, and raised again."""
        return False

    def free_swap(self) -> int:
        """How much a paused payload could move to swap."""
        return 0

    def launchers(self) -> set[int]:
        """The pids of the pilot's `pilotcg run` processes, where their memory comes out of the pool's."""
        return set()

    def pool_ooms(self) -> int:
        return 0

    def is_free_to_move(self, child: int, parent: int) -> bool:
        """False if confining the child would take it out of another payload."""
        return True

    def pilot_is_present(self) -> bool:
        return True

    def is_alive(self, process: Process) -> bool:
        return process.is_alive()

    def is_stopped(self, process: Process) -> bool:
        return proc.is_stopped(process.pid)

    def is_out_of_reach(self, pid: int) -> bool:
        """Whether it runs as another user, and cannot be killed for that reason."""
        return self.pool_path is None and proc.is_out_of_reach(pid)

    def largest(self, pids: list[int]) -> list[ProcessUse]:
        return [{"pid": pid, "name": name, "used": used} for pid, name, used in proc.largest(pids)]

    def blocked_threads(self, tids: Iterable[int]) -> dict[int, tuple[str, int]]:
        return {tid: wait for tid in tids if (wait := proc.blocked_thread(tid))}

    def thread_times(self, tids: Iterable[int]) -> dict[int, tuple[float, float]]:
        return {tid: times for tid in tids if (times := proc.thread_times(tid))}

    def pending_signals(self, pids: Iterable[int]) -> set[tuple[int, int]]:
        return {(pid, number) for pid in pids for number in proc.pending_signals(pid)}

    def nfs_traffic(self, tid: int) -> Mapping[str, tuple[int, int]]:
        return mounts.nfs_traffic(tid)


class Backend(PoolReader, Protocol):
    def set_pool(self, budget: Budget, brake: int) -> None: ...

    def restrain_pilot(self, has_payloads: bool) -> bool:
        """Keep the pilot's own processes out of the pool's memory. True if that needs frequent surveys."""
        return False

    def sweep(self, known_ids: set[str]) -> None:
        """End whatever is in the pool and is not among `known_ids`."""
        return

    def dismantle(self) -> None:
        """Give the slot back."""
        return
