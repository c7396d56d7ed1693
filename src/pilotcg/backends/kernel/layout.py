"""Where a pool goes in its slot, and how the slot is put back afterwards.

A pool is a child of its slot, except where a Slurm step has `task_special`. The pilot then moves there, and the pool goes
inside the pilot's task. `batch.slurm` says why.
"""

from __future__ import annotations

from pilotcg.batch import slurm
from pilotcg.errors import PilotcgError
from pilotcg.linux import ownership, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.wire.documents import Plan


def home_of_a_pool(in_slot: Cgroup, pilot_pid: int) -> Cgroup:
    """Where an admin-mode pool goes."""
    if slurm.step_of(in_slot.path) != in_slot.parent.path:
        return in_slot
    if task := slurm.task_of(in_slot, pilot_pid):
        return task
    raise PilotcgError(
        "it cannot be told which of Slurm's tasks the pilot is, so its accounting would be lost"
    )


def slot_of(plan: Plan) -> Cgroup:
    home = Cgroup(plan["pool"] or "").parent
    return slurm.slot_around(home) if plan["mode"] == "admin" else home


def carve(in_slot: Cgroup, pool: Cgroup, *, every_controller: bool) -> int:
    """Make the pool, with the slot locked. While the returned descriptor is open, the pool counts as having a manager."""
    if pool.parent.path != in_slot.path:
        slot.pass_on_memory(pool.parent, in_slot.child(slurm.SPECIAL_TASK))
    return slot.carve(in_slot, pool, every_controller=every_controller)


def pilots_pids(in_slot: Cgroup, pool: Cgroup, pilots: Cgroup | None = None) -> list[int]:
    """The processes that keep a pool alive. Other tasks of a Slurm step may outlast its own."""
    if pool.parent.path == in_slot.path:
        return slot.pids_outside_pools(pilots or in_slot)
    tasks = {pid: slurm.task_of(in_slot, pid) for pid in in_slot.child(slurm.SPECIAL_TASK).own_pids()}
    return [pid for pid, task in tasks.items() if task is None or task.path == pool.parent.path]


def dismantle(in_slot: Cgroup, pool: Cgroup, controllers_before: list[str], records: str | None) -> bool:
    """With the slot locked, remove the pool, and put the slot back if it was the last. False while the pool stays."""
    pool.kill()
    is_gone = pool.remove()
    others = [each for each in slot.pools_in(in_slot) if each.path != pool.path]
    others = [each for each in others if slot.is_tended(each) or not each.remove()]
    task = pool.parent
    if task.path != in_slot.path and not any(each.parent.path == task.path for each in others):
        _give_back_task(in_slot, task, pool)
    if not others:
        slot.put_back(in_slot, controllers_before)
        if records:
            ownership.give_back(in_slot, records)
    return is_gone


def _give_back_task(in_slot: Cgroup, task: Cgroup, pool: Cgroup) -> None:
    """What the job does from here on must be accounted for again."""
    special, managers = in_slot.child(slurm.SPECIAL_TASK), task.child(slot.MANAGER_LEAF)
    slot.move_all(managers, special)
    managers.remove()
    for name in task.words("cgroup.subtree_control"):
        task.try_write("cgroup.subtree_control", f"-{name}")
    for _ in range(10):  # the pilot forks while it is moved
        own = [pid for pid in pilots_pids(in_slot, pool) if slurm.task_of(in_slot, pid)]
        if not sum(task.try_write("cgroup.procs", pid) for pid in own):
            return
