"""What the host and the cgroups above this process allow, in any cgroup version. Only reads."""

from __future__ import annotations

from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts
from pilotcg.linux.slot import PILOT_LEAF


def cgroup_limit(slot: Cgroup | None = None) -> int | None:
    mounts = Mounts()
    if slot is None and (path := mounts.cgroup_of()):
        slot = Cgroup(path.removesuffix(f"/{PILOT_LEAF}"))  # the brake there is no limit of the site's
    tightest = slot.tightest_limit() if slot else None
    return tightest[0] if tightest else mounts.v1_memory_limit()


def memory_ceiling(slot: Cgroup | None = None) -> int:
    total, _ = proc.host_memory()
    return min(total, cgroup_limit(slot) or total)
