"""The helper behind `wire.revival`: `revive PLAN LEDGER` starts a watchdog on those files."""

from __future__ import annotations

import sys

from pilotcg.linux import files, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.startup.launch import start_watchdog
from pilotcg.wire import plan as plans


def main() -> int:
    files.fill_standard_fds()
    with open(sys.argv[1], "r+b") as plan_file, open(sys.argv[2], "r+b") as ledger:
        plan, held = plans.read(plan_file.fileno()), []
        if pool := plan["pool"]:
            if is_within(Mounts().cgroup_of() or "", pool) or (lock := files.try_lock(pool)) is None:
                return 1
            held.append(lock)
            if plan["mode"] == "admin":  # root's manager is charged to the pilot, and ends with its job
                (managers := Cgroup(pool).parent.child(slot.MANAGER_LEAF)).create()
                managers.write("cgroup.procs", 0)
        start_watchdog(plan, [plan_file.fileno(), ledger.fileno()], held)
    return 0
