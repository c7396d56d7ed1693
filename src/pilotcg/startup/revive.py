"""The helper behind `wire.revival`: `revive DIRECTORY` starts a watchdog for the pilot whose plan is there."""

from __future__ import annotations

import contextlib
import os
import sys

from pilotcg.base.clock import attempts
from pilotcg.errors import Invalid
from pilotcg.linux import files, libc, proc, process_limits, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.startup.launch import start_watchdog
from pilotcg.wire import client, protocol, statedir
from pilotcg.wire import plan as plans
from pilotcg.wire.documents import Plan
from pilotcg.wire.ledger import Ledger


def _is_one_of_the_pilots(plan: Plan) -> bool:
    """Whether the pilot still lives, and keepers that start from this process would be where the first ones were."""
    pilots, own = plan["process_limits"], Mounts().cgroup_of() or ""
    if pilots["place"] != process_limits.place() or (
        plan["pilot"] and not proc.Process(*plan["pilot"]).is_alive()
    ):
        return False
    if not (pool := plan["pool"]):
        return pilots["cgroups"] == files.try_read("/proc/self/cgroup")
    is_in_slot = (
        plan["mode"] == "admin" or is_within(own, os.path.dirname(pool)) or not plan["started_in_slot"]
    )
    return is_in_slot and os.path.isdir(pool) and not is_within(own, pool)


def _ledger_of(plan: Plan) -> int:
    """The one that a supervisor or a keeper still holds. Otherwise no payload runs, and the checkpoint is all there is."""
    name = protocol.LEDGER_PREFIX + plan["id"]
    for path in proc.holders(f"/memfd:{name} (deleted)"):
        with contextlib.suppress(OSError):
            if os.stat(path).st_uid == os.geteuid():
                return os.open(path, os.O_RDWR)
    ledger = Ledger(fd := libc.memory_file(name))
    with contextlib.suppress(Invalid):
        checkpoint = files.try_read(os.path.join(plan["directory"], statedir.CHECKPOINT))
        for key, record in protocol.decode(checkpoint or "").items():
            ledger.save(key, record)
    return fd


def main() -> int:
    files.fill_standard_fds()
    directory = sys.argv[1]
    with open(os.path.join(directory, statedir.PLAN), "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            return 1
        plan = plans.read(file.fileno())
    if not _is_one_of_the_pilots(plan):
        return 1
    pilots, info = plan["process_limits"], statedir.read_info(directory)
    plan["is_narrowed"] = not process_limits.restore(pilots["resources"], pilots["nice"], pilots["cpus"])
    files.try_write("/proc/self/oom_score_adj", plan["oom_floor"])
    ledger = _ledger_of(plan)
    if is_replacing := info.get("is_narrowed") and not plan["is_narrowed"]:
        proc.kill_together([proc.Process(*identity) for identity in info["keepers"]])
    # The keepers hold the ledger's lock. On a full disk that is the only sign of them while the manager restarts.
    for _ in attempts(client.PATIENCE_SECONDS, 0.05):
        if files.lock(ledger):
            break
        if not is_replacing and client.answers(directory):
            return 0
    else:
        return 1
    held = []
    if pool := plan["pool"]:
        if (lock := files.try_lock(pool)) is None:
            return 1
        held.append(lock)
        if plan["mode"] == "admin":  # root's manager is charged to the pilot, and ends with its job
            (managers := Cgroup(pool).parent.child(slot.MANAGER_LEAF)).create()
            managers.write("cgroup.procs", 0)
    start_watchdog(plan, ledger, held)
    return 0
