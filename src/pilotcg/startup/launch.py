"""Makes the plan and the pool, and starts the watchdog. `start` and the site service both end up here."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time

from pilotcg import batch, boot
from pilotcg.backends.kernel import layout
from pilotcg.base.units import format_size
from pilotcg.batch import slurm
from pilotcg.decide import budget
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import files, libc, ownership, proc, process_limits, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy.keys import Policy
from pilotcg.wire import plan as plans
from pilotcg.wire import protocol, statedir
from pilotcg.wire.documents import Mode, Plan
from pilotcg.wire.messages import Start

_watchdogs: list[subprocess.Popen[bytes]] = []  # kept until they have ended, so that they can be reaped


def make_plan(
    request: Start,
    mode: Mode,
    directory: str,
    user: tuple[int, int],
    in_slot: Cgroup | None,
    records: str | None = None,
    home: Cgroup | None = None,
) -> Plan:
    """`records` is where root notes how a slot that it takes from its user was before.

    The pool is made in `home`, which is the slot itself unless it is named.
    """
    policy = Policy.of(request["settings"])
    ceiling = slot.memory_ceiling(in_slot)
    allocation = request.get("allocation") or ceiling
    cpus, kill_first, slot_cpus = request["cpus"], request.get("kill_first", False), None
    if mode == "admin" and in_slot:  # or a pilot could overbook by overstating what it was granted
        slot_cpus = batch.cores_of(in_slot)
        allocation, cpus = min(allocation, ceiling), min(cpus, slot_cpus)
        kill_first |= slurm.job_in(in_slot.path) is not None
    pilot = None
    if (pid := request.get("pilot_pid")) and (pilot := proc.Process.find(pid)) is None:
        raise Invalid(f"there is no process {pid}. Give --pilot-pid the pilot's pid, such as $$")
    claim = budget.claim_for(policy, allocation)
    if private_request := request.get("private_request"):
        claim = budget.private_claim(policy, private_request)
        claim = min(claim, ceiling) if mode == "admin" else claim
    elif (room := min(allocation, ceiling)) - budget.planned_reserve(policy, room, 1) < budget.SMALLEST_POOL:
        raise Invalid(
            f"{format_size(room)} leaves nothing for payloads after the pilot's reserve. "
            "Raise --memory, or lower pool.reserve"
        )
    starter = None if in_slot or pilot else proc.Process.find(request.get("starter_pid") or 0)
    pilot_id = os.urandom(4).hex()
    return {
        "version": plans.VERSION,
        "id": pilot_id,
        "mode": mode,
        "directory": directory,
        "state_dir": request["state_dir"],
        "settings": request["settings"],
        "uid": user[0],
        "gid": user[1],
        "allocation": allocation,
        "claim": claim >> 20 << 20,  # whole MiB, as neighbours read it from the pool's name
        "cpus": cpus,
        "slot_cpus": slot_cpus,
        "lifetime": request.get("lifetime"),
        "oom_floor": proc.oom_score(os.getpid()),
        "pilot": pilot.identity if pilot else None,
        "starter": starter.identity if starter else None,
        "started_at": time.time(),
        "process_limits": {
            "place": process_limits.place(),
            "cgroups": files.try_read("/proc/self/cgroup") or "",
            "resources": process_limits.resources(),
            "nice": os.getpriority(os.PRIO_PROCESS, 0),
            "cpus": sorted(os.sched_getaffinity(0)),
        },
        "is_narrowed": False,
        "within": os.environ.get(protocol.ID_VARIABLE),
        "is_private": request.get("private_request") is not None,
        "pilots_job_ad": request.get("pilots_job_ad"),
        "pool": (home or in_slot).child(slot.pool_name(pilot_id, claim)).path if in_slot else None,
        "started_in_slot": in_slot is not None and is_within(Mounts().cgroup_of() or "", in_slot.path),
        "ownership_records": records,
        "owns_payload_brakes": not policy.user_may_write("memory.high"),
        "controllers_before": [],
        "kill_first": in_slot is not None and kill_first,
        "pilot_cgroup": None,
        "manager_cgroup": None,
    }


def launch(plan: Plan, *, log_to_stderr: bool = False) -> None:
    """Return once the manager is ready. On failure the slot is as it was."""
    with contextlib.ExitStack() as cleanup:
        held = []
        try:
            if plan["pool"]:
                pool_lock = _carve(plan, Cgroup(plan["pool"]))
                cleanup.callback(os.close, pool_lock)
                held.append(pool_lock)
            ledger = libc.memory_file(protocol.LEDGER_PREFIX + plan["id"])
            cleanup.callback(os.close, ledger)
            files.lock(ledger)
            start_watchdog(plan, ledger, held, log_to_stderr=log_to_stderr)
        except BaseException:
            if plan["pool"]:
                _undo(plan, Cgroup(plan["pool"]))
            raise


def _carve(plan: Plan, pool: Cgroup) -> int:
    in_slot = layout.slot_of(plan)
    with slot.locked(in_slot.path):
        if plan["ownership_records"]:
            before = ownership.take(in_slot, plan["ownership_records"])
            _require_roots_leaves(in_slot)
        else:
            before = in_slot.words("cgroup.subtree_control")
        plan["controllers_before"] = before
        lock = layout.carve(in_slot, pool, every_controller=plan["mode"] == "admin")
        if not (plan["is_private"] or Policy.of(plan["settings"]).observe):
            _plan_the_pilots_brake(plan, in_slot, pool)
        return lock


def _plan_the_pilots_brake(plan: Plan, in_slot: Cgroup, pool: Cgroup) -> None:
    own = Mounts().cgroup_of() or ""
    pilots = next((c for c in in_slot.children() if is_within(own, c.path)), in_slot.child(slot.PILOT_LEAF))
    if pilots.exists():
        plan["pilot_cgroup"] = pilots.path
    if pilots.may_write("memory.high"):
        managers = pool.parent.child(slot.MANAGER_LEAF)
        managers.create()
        plan["manager_cgroup"] = managers.path


def _require_roots_leaves(taken: Cgroup) -> None:
    """The service has checked, but until the slot was taken the user could still make one."""
    for leaf in map(taken.child, slot.LEAVES):
        if leaf.exists() and os.stat(leaf.path).st_uid != 0:
            advice = "Start pilotcg before the pilot makes cgroups of its own"
            raise PilotcgError(f"{leaf.path} is not root's. {advice}")


def _undo(plan: Plan, pool: Cgroup) -> None:
    in_slot, records = layout.slot_of(plan), plan["ownership_records"]
    was_carved = pool.exists() or in_slot.child(slot.PILOT_LEAF).exists() or pool.parent.path != in_slot.path
    with slot.locked(in_slot.path, patience=1, insist=False):
        if was_carved:
            layout.dismantle(in_slot, pool, plan["controllers_before"], records)
        elif records and not slot.pools_in(in_slot):
            ownership.give_back(in_slot, records)


def reap_watchdogs() -> None:
    _watchdogs[:] = [watchdog for watchdog in _watchdogs if watchdog.poll() is None]


def start_watchdog(plan: Plan, ledger: int, held: list[int], *, log_to_stderr: bool = False) -> None:
    """It stays a child of this process, because some pilots kill the orphans that they find.

    Its plan and its ledger are in memory, since the state directory may fill up, hang or be deleted.
    """
    log_path = os.path.join(plan["directory"], statedir.LOG)
    is_writable = os.access(log_path if os.path.exists(log_path) else plan["directory"], os.W_OK)
    with (
        open(log_path if is_writable else os.devnull, "ab") as log,
        open(libc.memory_file("pilotcg-plan"), "wb", buffering=0) as plan_file,
    ):
        plan_file.write(protocol.encode(plan))
        shared = [plan_file.fileno(), ledger]
        watchdog = subprocess.Popen(
            [*boot.command_for("pilotcg.manager.watchdog"), *map(str, shared)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if log_to_stderr else log,
            pass_fds=shared + held,
            cwd="/",
            start_new_session=True,
        )
    _watchdogs.append(watchdog)
    assert watchdog.stdout
    with watchdog.stdout:
        is_ready = watchdog.stdout.readline() == b"ready\n"
    if not is_ready:
        with open(log_path, errors="replace") as lines:
            last_words = ["no message", *lines.read().strip().splitlines()][-1]
        raise PilotcgError(f"the manager did not start ({last_words}). See {log_path}")
