"""What the manager needs from a backend. It never asks which one it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, Union

import attrs

from pilotcg.decide.budget import Budget, Surroundings
from pilotcg.decide.limits import Limits
from pilotcg.decide.sampling import Pace
from pilotcg.decide.verdict import Evidence
from pilotcg.linux.proc import Process

Callback = Callable[[], object]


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
    major_faults: int = 0
    refaults: int | None = None
    peak_with_reclaimable: int | None = None
    tmpfs: int | None = None
    lasting: int = attrs.field(
        default=0, eq=False
    )  # what a kill would not free, as of the last exact measurement
    is_in_doubt: bool = attrs.field(
        default=False, eq=False
    )  # an exact figure was asked for, and is not in yet


def _ignore(*_: object) -> None:
    pass


@attrs.frozen
class Spec:
    id: str
    main: Process
    supervisor: Process | None  # None for a hook or a salvage, whose orphans are left to its payload
    parent: Enclosure | None = None
    on_brake: Callback = _ignore
    on_write: Callback = _ignore  # someone wrote one of its cgroup files
    # The backend is about to kill this process, or with None all of them, for passing the limit.
    before_kill: Callable[[int | None], object] = _ignore


class Enclosure(Protocol):
    """The processes of one payload, hook or salvage."""

    path: str | None

    def confine(self, limits: Limits) -> None:
        """Set the limits, then put the main process under them. Safe to repeat."""

    def apply(self, limits: Limits) -> None:
        """Bring the limits in force in line with these. Safe to repeat."""

    def enforce(self) -> None:
        """After each measurement, do what the kernel does not do by itself."""

    def fits_in(self, limit: int) -> bool:
        """Whether a limit this low would kill nothing."""

    def repair(self) -> list[str]:
        """Undo tampering, and name what was tampered with."""

    def users_changes(self) -> dict[str, str]:
        """The user-writable files that are no longer as `apply` left them."""

    def write(self, file: str, value: str) -> None: ...
    def pids(self) -> list[int]: ...
    def holds(self, pid: int) -> bool: ...
    def has_run(self) -> bool:
        """False only if it has certainly not run since the last call."""

    def measure(self, *, exact: bool = False) -> Usage:
        """Ask for an `exact` figure before harming a payload for it."""

    def thread_ids(self) -> list[int]: ...
    def pressure(self) -> float | None: ...
    def evidence(self) -> Evidence: ...
    def kill(self, *, nested: bool = True) -> None:
        """With or without the payloads that run inside it. Call it until `is_empty`."""

    def is_empty(self, *, nested: bool = True) -> bool: ...
    def remove(self) -> bool:
        """False while something in it cannot die."""


class Backend(Protocol):
    pool_path: str | None

    def limitations(self) -> list[str]: ...
    def survey(self) -> Surroundings: ...
    def pool_used(self) -> int: ...
    def free_swap(self) -> int:
        """How much a paused payload could move to swap."""

    def cpu_seconds_waited(self) -> float: ...
    def pool_ooms(self) -> int: ...
    def set_pool(self, budget: Budget, brake: int, on_brake: Callback) -> None:
        """Have `on_brake` called when the pool's use may have reached `brake`."""

    def restrain_pilot(self, has_payloads: bool, on_growth: Callback) -> bool:
        """Keep the pilot's own processes out of the pool's memory. True if that needs frequent surveys."""

    def launchers(self) -> set[int]:
        """The pids of the pilot's `pilotcg run` processes, where their memory comes out of the pool's."""

    def enclosure(self, spec: Spec) -> Enclosure:
        """A handle on it, whether or not it has been confined yet."""

    def look_interval(self, pace: Pace) -> float: ...
    def inspection_interval(self, pace: Pace) -> float: ...
    def is_alive(self, process: Process) -> bool: ...
    def whereabouts(self, pid: int) -> Place: ...
    def is_free_to_move(self, child: int, parent: int) -> bool:
        """False if confining the child would take it out of another payload."""

    def pilot_is_present(self) -> bool: ...
    def sweep(self, known_ids: set[str]) -> None:
        """End whatever is in the pool and is not among `known_ids`."""

    def dismantle(self) -> None: ...
