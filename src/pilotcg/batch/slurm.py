"""Slurm, as the batch system that runs the pilot.

slurmstepd.scope/<job>/step_<id>/user/task_<n>
"""

from __future__ import annotations

import os
import time

from pilotcg.base.units import MIB
from pilotcg.batch.base import Site
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts


def _number(name: str) -> int:
    """0 if unset, which is also how Slurm says `the whole node`."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else 0


def step_of(path: str) -> str | None:
    """The step's cgroup, if `path` is among its user's processes."""
    names = path.split("/")
    steps = (i for i in range(len(names) - 1) if names[i].startswith("step_") and names[i + 1] == "user")
    index = next(steps, None)
    return None if index is None else "/".join(names[: index + 1])


def _tasks_sharing_the_grant() -> int:
    """srun's tasks on this node. A batch script may have inherited those variables from its submitter."""
    step = step_of(Mounts().cgroup_of() or "") or ""
    if "SLURM_STEP_ID" not in os.environ or step.endswith("step_batch"):
        return 1
    node = _number("SLURM_NODEID")
    for group in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):  # such as 4(x2),3
        tasks, _, nodes = group.rstrip(")").partition("(x")
        if not (tasks + nodes).isdecimal() or len(group) > 20:
            break
        if (node := node - int(nodes or 1)) < 0:
            return max(1, int(tasks or 1))
    return 1


class Slurm(Site):
    def memory(self) -> int | None:
        """A job can inherit its submitter's variable beside its own, so the lowest figure counts."""
        from pilotcg.linux import slot

        cpus = _number("SLURM_CPUS_ON_NODE") or _number("SLURM_CPUS_PER_TASK") or 1
        figures = _number("SLURM_MEM_PER_NODE"), _number("SLURM_MEM_PER_CPU") * cpus
        stated = [mib * MIB for mib in figures if mib]
        tasks = _tasks_sharing_the_grant()
        if not stated and tasks == 1:
            return None
        is_enforced = step_of(Mounts().cgroup_of() or "") is not None
        return min([*stated, slot.memory_ceiling()] if is_enforced or not stated else stated) // tasks

    def cpus(self) -> float | None:
        share_of_node = _number("SLURM_CPUS_ON_NODE") / _tasks_sharing_the_grant()
        return share_of_node or _number("SLURM_CPUS_PER_TASK") or None

    def lifetimes(self) -> list[float]:
        return [_number("SLURM_JOB_END_TIME") - time.time()]

    def marks_kernel_kills(self) -> bool:
        return "SLURM_JOB_ID" in os.environ


def runs_apart_from(pool: str | None) -> bool:
    """Whether this process is in another step of the pool's job, and so in a cgroup that the pool cannot reach."""
    if not (pool and "SLURM_STEP_ID" in os.environ and (own := step_of(Mounts().cgroup_of() or ""))):
        return False
    pools = step_of(pool)
    return pools is not None and pools != own and os.path.dirname(pools) == os.path.dirname(own)


def caution_about(command: list[str]) -> str | None:
    if "SLURM_JOB_ID" in os.environ and os.path.basename(command[0]) == "srun":
        return "srun's tasks run in a step of their own, outside this limit and this report. Write: srun pilotcg run ..."
    return None


def is_step_daemon(pid: int) -> bool:
    """When that signals a whole job, it misses the payloads in the pool."""
    return proc.status(pid).get("Name") == "slurmstepd"


def safe_slot(listed: Cgroup) -> Cgroup:
    """Slurm signals only what is in a task's own cgroup, so the pool goes beside the task, never inside it."""
    is_task = listed.name.startswith("task_") and step_of(listed.path) == listed.parent.parent.path
    return listed.parent if is_task else listed


def remove_remains(slot: Cgroup) -> bool:
    """Slurm gives up on a step's cgroups if a pool is still in them. False while the step goes on."""
    if (path := step_of(slot.path)) is None:
        return True
    step = Cgroup(path)
    if step.is_populated() or not step.remove():
        return False
    if not step.parent.is_populated():
        step.parent.remove()
    return True


def generalise(names: list[str]) -> list[str]:
    """A cgroup's path as a glob. Debian puts the node's name before the scope's, and a job's may have no prefix."""
    scope = next((index for index, name in enumerate(names[:-1]) if name.endswith("slurmstepd.scope")), None)
    return names if scope is None else [*names[:scope], "*slurmstepd.scope", "*", *names[scope + 2 :]]
