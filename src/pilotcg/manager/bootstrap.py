"""Makes the plan and the pool, and starts the watchdog. `start` and the site service both end up here."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess

import attrs

from pilotcg import boot, statedir
from pilotcg.config import Policy
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.linux import custody, host, proc, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.plan import Plan, Wish
from pilotcg.policy import budget
from pilotcg.units import format_size


def make_plan(
    wish: Wish,
    mode: str,
    home: str,
    user: tuple[int, int],
    in_slot: Cgroup | None,
    custody_records: str | None = None,
) -> Plan:
    policy = Policy.of(wish.settings)
    ceiling = host.memory_ceiling(in_slot)
    allocation = wish.allocation or ceiling
    if mode == "admin":  # or a pilot could overbook by overstating what it was granted
        allocation = min(allocation, ceiling)
    pilot = None
    if wish.pilot_pid and (pilot := proc.Process.find(wish.pilot_pid)) is None:
        raise Invalid(f"there is no process {wish.pilot_pid}. Give --pilot-pid the pilot's pid, such as $$")
    claim = budget.claim_for(policy, allocation)
    if wish.private_request:
        claim = budget.private_claim(policy, wish.private_request)
    elif (room := min(allocation, ceiling)) - budget.planned_reserve(policy, room, 1) < budget.SMALLEST_POOL:
        raise Invalid(
            f"{format_size(room)} leaves nothing for payloads after the pilot's reserve. "
            "Raise --memory, or lower pool.reserve"
        )
    pilot_id = os.urandom(4).hex()
    return Plan(
        id=pilot_id,
        mode=mode,
        home=home,
        state_dir=wish.state_dir,
        settings=wish.settings,
        uid=user[0],
        gid=user[1],
        allocation=allocation,
        claim=claim >> 20 << 20,  # whole MiB, as neighbours read it from the pool's name
        cpus=wish.cpus,
        oom_floor=proc.oom_score(os.getpid()),
        pilot=list(pilot.identity) if pilot else None,
        is_private=wish.private_request is not None,
        pilots_job_ad=wish.pilots_job_ad,
        pool=in_slot.child(slot.pool_name(pilot_id, claim)).path if in_slot else None,
        started_in_slot=in_slot is not None and is_within(Mounts().cgroup_of() or "", in_slot.path),
        custody_records=custody_records,
        owns_payload_brakes=not policy.user_may_write("memory.high"),
    )


def launch(plan: Plan, *, log_to_stderr: bool = False) -> None:
    """Return once the manager is ready. On failure the slot is as it was."""
    with contextlib.ExitStack() as cleanup:
        held = []
        try:
            if plan.pool:
                plan, pool_lock = _carve(plan, Cgroup(plan.pool))
                cleanup.callback(os.close, pool_lock)
                held.append(pool_lock)
            if plan.mode == "admin":
                _require_roots_cgroup()
            _start_watchdog(plan, held, log_to_stderr)
        except BaseException:
            if plan.pool:
                _undo(plan, Cgroup(plan.pool))
            raise


def _carve(plan: Plan, pool: Cgroup) -> tuple[Plan, int]:
    with slot.locked(pool.parent.path):
        if plan.custody_records:
            before = custody.take(pool.parent, plan.custody_records)
        else:
            before = pool.parent.words("cgroup.subtree_control")
        lock = slot.carve(pool.parent, pool.name, every_controller=plan.mode == "admin")
    return attrs.evolve(plan, controllers_before=before), lock


def _require_roots_cgroup() -> None:
    """The manager will live where this process is, and a cgroup's owner can freeze or kill what is in it."""
    for cgroup in Cgroup(Mounts().cgroup_of() or "").lineage():
        if os.stat(cgroup.path).st_uid != 0:
            raise PilotcgError(
                f"the manager would run in {cgroup.path}, which is not root's. "
                "Start pilotcg before the pilot makes cgroups of its own"
            )


def _undo(plan: Plan, pool: Cgroup) -> None:
    was_carved = pool.exists() or pool.parent.child(slot.PILOT_LEAF).exists()
    with slot.locked(pool.parent.path, patience=1, insist=False):
        pool.remove()
        if not slot.pools_in(pool.parent):
            if was_carved:
                slot.put_back(pool.parent, plan.controllers_before)
            if plan.custody_records:
                custody.give_back(pool.parent, plan.custody_records)


def _start_watchdog(plan: Plan, held: list[int], log_to_stderr: bool) -> None:
    # In memory, not in the state directory, which may fill up or be deleted.
    with contextlib.ExitStack() as stack:
        plan_file = stack.enter_context(open(os.memfd_create("pilotcg-plan"), "w"))
        ledger = stack.enter_context(open(os.memfd_create("pilotcg-ledger"), "wb"))
        json.dump(attrs.asdict(plan), plan_file)
        plan_file.flush()
        log_path = os.path.join(plan.home, statedir.LOG)
        log = stack.enter_context(open(log_path, "ab"))
        shared = [plan_file.fileno(), ledger.fileno()]
        watchdog = subprocess.Popen(
            [*boot.command_for("pilotcg.manager.watchdog"), *map(str, shared)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if log_to_stderr else log,
            pass_fds=shared + held,
            cwd="/",
            start_new_session=True,
        )
        assert watchdog.stdout
        with watchdog.stdout:
            is_ready = watchdog.stdout.readline() == b"ready\n"
    if not is_ready:
        watchdog.wait()
        with open(log_path, errors="replace") as lines:
            last_words = ["no message", *lines.read().strip().splitlines()][-1]
        raise PilotcgError(f"the manager did not start ({last_words}). See {log_path}")
    watchdog.returncode = 0  # it outlives this process, so there is nothing to wait for
