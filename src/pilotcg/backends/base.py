"""What the manager needs from a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import attrs

from pilotcg.linux.proc import Process
from pilotcg.policy.budget import Surroundings
from pilotcg.policy.verdict import Evidence


@attrs.frozen
class Usage:
    used: int = 0
    cache: int = 0
    cpu_seconds: float | None = None
    major_faults: int = 0
    refaults: int | None = None
    peak_with_cache: int | None = None
    tmpfs: int | None = None


@attrs.frozen
class Spec:
    id: str
    limit: int | None
    weight: int
    main: Process
    supervisor: Process | None  # None for an aide, whose orphans are left to its payload
    parent: Enclosure | None = None


class Enclosure(Protocol):
    """The processes of one payload, or of one aide: a hook or a salvage."""

    path: str | None
    spec: Spec

    def confine(self) -> None:
        """Set the limits, then put the main process under them. Safe to repeat."""

    def guard(self, on_tampering: Callable[[], object]) -> None: ...
    def repair(self) -> list[str]:
        """Undo tampering, and name what was tampered with."""

    def pids(self) -> list[int]: ...
    def thread_ids(self) -> list[int]: ...
    def holds(self, pid: int) -> bool: ...
    def has_run(self) -> bool:
        """False only if it has certainly not run since the last call."""

    def measure(self) -> Usage: ...
    def pressure(self) -> float | None: ...
    def evidence(self) -> Evidence: ...
    def read(self, file: str) -> str | None: ...
    def write(self, file: str, value: str) -> None: ...
    def set_brake(self, level: int | None, on_brake: Callable[[], object]) -> None: ...
    def freeze(self, frozen: bool) -> None: ...
    def kill(self) -> None:
        """Call it until `is_empty`."""

    def is_empty(self) -> bool: ...
    def remove(self) -> bool:
        """False while something in it cannot die."""


class Backend(Protocol):
    is_kernel: bool
    pool_path: str | None

    def limitations(self) -> list[str]: ...
    def survey(self) -> Surroundings: ...
    def pool_used(self) -> int: ...
    def pool_ooms(self) -> int: ...
    def set_pool(self, brake: int, backstop: int, on_brake: Callable[[], object]) -> None: ...
    def enclosure(self, spec: Spec) -> Enclosure:
        """A handle on it, whether or not it has been confined yet."""

    def whereabouts(self, pid: int) -> str:
        """The id of the payload that the process is in, or PILOT, OUTSIDE or OTHER_POOL."""

    def pilot_is_present(self) -> bool: ...
    def sweep(self, known_ids: set[str]) -> None:
        """End whatever is in the pool and is not among `known_ids`."""

    def dismantle(self) -> None: ...


PILOT, OUTSIDE, OTHER_POOL = "pilot", "outside", "other pool"
