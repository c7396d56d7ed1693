"""The pool, as the sum of its payloads' samples."""

from __future__ import annotations

import time
from collections.abc import Callable

from pilotcg.backends.base import Backend, InPayload, Place, Spec, Wakeup
from pilotcg.backends.polling.census import Census
from pilotcg.backends.polling.nices import Nices
from pilotcg.backends.polling.tree import ProcessTree, Shared
from pilotcg.decide import sampling
from pilotcg.decide.budget import Budget, Surroundings
from pilotcg.linux import proc, slot
from pilotcg.serving.timers import Timers
from pilotcg.wire.documents import Plan

BEST_EFFORT = (
    "polling is best effort: limits are checked by sampling, so fast growth can overshoot them, "
    "and swap, process counts and tmpfs files that were never seen open are not limited"
)
_CLOSED_PROCESS = (
    "/proc hides the details of a payload's process, as it does for a setuid or undumpable one: "
    "its shared memory counts only against the pool, and what it changes after a fork is not counted"
)


class PollingBackend(Backend):
    def __init__(self, timers: Timers, plan: Plan, wakeup: Callable[[Wakeup], None]) -> None:
        self._ceiling = slot.memory_ceiling()
        # A private pool stands for one payload's limit, and not for an allocation that others could fill.
        self._shared = Shared(
            Census(), Nices(timers), plan["started_at"], counts_unowned=not plan["is_private"]
        )
        self._timers, self._wake = timers, wakeup
        self._plan_wake_check()

    def _plan_wake_check(self) -> None:
        self._timers.after(sampling.between_wake_checks(len(self._shared.trees)), self._find_woken)

    def _find_woken(self) -> None:
        idle_before = time.monotonic() - sampling.IDLE_AFTER_SECONDS / 2
        for tree in [
            tree for tree in self._shared.trees if tree.changed_at < idle_before and tree.has_woken()
        ]:
            self._wake(Wakeup("sample memory", tree.id))
        self._plan_wake_check()

    def limitations(self) -> list[str]:
        return [BEST_EFFORT, _CLOSED_PROCESS] if self._shared.met_a_closed_process else [BEST_EFFORT]

    def measure_pool(self) -> Surroundings:
        return Surroundings(self._ceiling, *proc.host_memory(), pool_used=self._shared.used)

    def pool_used(self) -> int:
        return self._shared.used

    def unowned(self) -> int:
        self._shared.unowned.recount()
        return self._shared.used - self._shared.owned

    def pool_is_at_brake(self) -> bool:
        return self._shared.used >= self._shared.brake

    def set_pool(self, budget: Budget, brake: int) -> None:
        self._shared.brake = brake

    def group(self, spec: Spec) -> ProcessTree:
        return ProcessTree(self._shared, spec)

    def intervals(self, pace: sampling.Pace) -> tuple[float, float]:
        return sampling.when_polling(pace, self._shared.brake - self._shared.used)

    def whereabouts(self, pid: int) -> Place:
        tree = self._shared.census.place(pid)
        return InPayload(tree.id) if tree else "pilot"
