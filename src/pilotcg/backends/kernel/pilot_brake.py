"""A brake on the pilot's own processes, so that a burst there costs a payload and not the whole slot."""

from __future__ import annotations

from pilotcg.backends.kernel.gauge import Gauge
from pilotcg.backends.kernel.watches import BrakeWatch
from pilotcg.decide import budget
from pilotcg.decide.sampling import FASTEST_GROWTH_PER_SECOND
from pilotcg.linux import proc, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.serving.loop import Loop
from pilotcg.serving.timers import Callback


def is_managers(pid: int) -> bool:
    """Whether it is a manager, a watchdog, or a part of the relay for Slurm's signals."""
    return any(
        word.startswith(("pilotcg.manager.", "pilotcg.batch.slurm.relay")) for word in proc.command_line(pid)
    )


class PilotBrake:
    """Where the pilot is in a cgroup of the site's, it has to move to one of ours to be braked.

    Only root could move it back, so that waits until the slot is half full. The manager stays behind.
    """

    def __init__(self, loop: Loop, in_slot: Cgroup, pilots: Cgroup) -> None:
        self._loop = loop
        self._sites = None if pilots.may_write("memory.high") else pilots
        self._cgroup = in_slot.child(slot.PILOT_LEAF) if self._sites else pilots
        self._gauge = Gauge(self._cgroup)
        self._watch: BrakeWatch | None = None

    @property
    def pinned(self) -> int:
        return self._gauge.pinned

    def used(self) -> int:
        return self._cgroup.memory().used + self.pinned

    def set(self, around: budget.Surroundings, pools: list[Cgroup], on_growth: Callback) -> bool:
        """True if pilot and pool together could fill the slot unnoticed within a second."""
        in_pools = sum(pool.memory().used for pool in pools)
        if self._sites and not self._cgroup.exists() and around.others_use + in_pools < around.ceiling // 2:
            return around.ceiling // 2 < FASTEST_GROWTH_PER_SECOND
        if self._sites:
            self._cgroup.create()
            for pid in self._sites.own_pids():
                if not is_managers(pid):
                    self._cgroup.try_write("cgroup.procs", pid)
        if self._watch is None and self._cgroup.exists():
            self._watch = BrakeWatch(self._loop, self._cgroup, on_growth)
        now = self._cgroup.number("memory.high")
        own = self._gauge.read(now)
        promised = sum(pool.number("memory.max") or 0 for pool in pools)
        margin = budget.margin_for(around.ceiling, around.pilots_use)
        loan = budget.pilots_loan(promised - in_pools, own.used, own.cache)
        level = budget.pilots_brake(around, promised, loan)
        if level != now:
            self._cgroup.try_write("memory.high", level)
        return loan > margin and promised - in_pools - loan < FASTEST_GROWTH_PER_SECOND

    def lift(self) -> None:
        if self._cgroup.number("memory.high"):
            self._cgroup.try_write("memory.high", "max")
