"""The pool, as the sum of its payloads' samples."""

from __future__ import annotations

from pilotcg.backends.base import Callback, InPayload, Place, Spec
from pilotcg.backends.polling.census import Census
from pilotcg.backends.polling.nices import Nices
from pilotcg.backends.polling.tree import ProcessTree, Shared
from pilotcg.decide import sampling
from pilotcg.decide.budget import Budget, Surroundings
from pilotcg.linux import host, proc
from pilotcg.serving.timers import Timers

BEST_EFFORT = (
    "polling is best effort: limits are checked by sampling, so fast growth can overshoot them, "
    "and unmapped tmpfs files, swap and process counts are not limited"
)


class PollingBackend:
    pool_path: str | None = None

    def __init__(self, timers: Timers, *, observe: bool) -> None:
        self._ceiling = host.memory_ceiling()
        self._shared = Shared(Census(), None if observe else Nices(timers))

    def limitations(self) -> list[str]:
        return [BEST_EFFORT]

    def survey(self) -> Surroundings:
        return Surroundings(self._ceiling, *proc.host_memory(), pool_used=self._shared.used)

    def pool_used(self) -> int:
        return self._shared.used

    def free_swap(self) -> int:
        return 0

    def cpu_seconds_waited(self) -> float:
        return 0.0

    def pool_ooms(self) -> int:
        return 0

    def set_pool(self, budget: Budget, brake: int, on_brake: Callback) -> None:
        self._shared.brake, self._shared.on_brake = brake, on_brake

    def restrain_pilot(self, has_payloads: bool, on_growth: Callback) -> bool:
        """Nothing can."""
        return False

    def launchers(self) -> set[int]:
        return set()

    def enclosure(self, spec: Spec) -> ProcessTree:
        return ProcessTree(self._shared, spec)

    def look_interval(self, pace: sampling.Pace) -> float:
        headroom = min(pace.headroom, self._shared.brake - self._shared.used)
        return sampling.polling_interval(pace.payloads, headroom, pace.idle_for)

    def inspection_interval(self, pace: sampling.Pace) -> float:
        return sampling.inspection_interval(
            pace.payloads, pace.stall_after, is_idle=pace.is_idle, is_kernel=False
        )

    def is_alive(self, process: proc.Process) -> bool:
        return process.is_alive()

    def whereabouts(self, pid: int) -> Place:
        tree = self._shared.census.place(pid)
        return InPayload(tree.id) if tree else "pilot"

    def is_free_to_move(self, child: int, parent: int) -> bool:
        return True

    def pilot_is_present(self) -> bool:
        return True

    def sweep(self, known_ids: set[str]) -> None:
        """Without a record of a payload, nothing marks its processes."""

    def dismantle(self) -> None:
        """Nothing was built."""
