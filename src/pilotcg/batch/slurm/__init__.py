"""Slurm, as the batch system that runs the pilot.

    slurmstepd.scope/<job>/step_<id>/user/task_<n>

Slurm signals only the processes that are directly in a task's cgroup, and accounts for all that is in or below it.
So a pool must go inside the pilot's task, and the pilot must then leave that cgroup. From 25.05 it can move to
`user/task_special`, whose processes Slurm signals but does not account for. Before that it moves below its task, and `relay`
passes the signals on.
"""

from __future__ import annotations

import os
import time

from pilotcg.base.units import MIB
from pilotcg.batch.base import Site, whole_number
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts

SPECIAL_TASK = "task_special"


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
    node = whole_number("SLURM_NODEID")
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

        cpus = whole_number("SLURM_CPUS_ON_NODE") or whole_number("SLURM_CPUS_PER_TASK") or 1
        figures = whole_number("SLURM_MEM_PER_NODE"), whole_number("SLURM_MEM_PER_CPU") * cpus
        stated = [mib * MIB for mib in figures if 0 < mib < 2**36]
        tasks = _tasks_sharing_the_grant()
        if not stated and tasks == 1:
            return None
        is_enforced = step_of(Mounts().cgroup_of() or "") is not None
        return min([*stated, slot.memory_ceiling()] if is_enforced or not stated else stated) // tasks

    def cpus(self) -> float | None:
        share_of_node = whole_number("SLURM_CPUS_ON_NODE") / _tasks_sharing_the_grant()
        return share_of_node or whole_number("SLURM_CPUS_PER_TASK") or None

    def restate(self, environment: dict[str, str], memory: int, cpus: int | None) -> dict[str, str]:
        """srun refuses to start if SLURM_CPUS_PER_TASK and SLURM_TRES_PER_TASK disagree."""
        mib = max(1, memory // MIB)
        per_cpu = max(1, mib // (cpus or whole_number("SLURM_CPUS_ON_NODE") or 1))
        sizes = {"SLURM_MEM_PER_NODE": str(mib), "SLURM_MEM_PER_CPU": str(per_cpu)}
        if cpus:
            parts = environment.get("SLURM_TRES_PER_TASK", "").split(",")
            resources = (f"{part[:4]}{cpus}" if part[:4] in ("cpu=", "cpu:") else part for part in parts)
            sizes["SLURM_TRES_PER_TASK"] = ",".join(resources)
            sizes |= dict.fromkeys(
                ("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK", "SLURM_JOB_CPUS_PER_NODE"), str(cpus)
            )
        return sizes

    def lifetimes(self) -> list[float]:
        return [whole_number("SLURM_JOB_END_TIME") - time.time()]

    def job_id(self) -> str | None:
        return os.environ.get("SLURM_JOB_ID")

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
    """Whether it is slurmstepd, whose signals to a whole job miss the payloads in the pool."""
    return proc.status(pid).get("Name") == "slurmstepd"


def is_relay(pid: int) -> bool:
    """Whether it is `relay`, whose signals reach the payloads too."""
    return f"{__name__}.relay" in proc.command_line(pid)


def is_task(cgroup: Cgroup) -> bool:
    return cgroup.name.startswith("task_") and step_of(cgroup.path) == cgroup.parent.parent.path


def slot_around(home: Cgroup) -> Cgroup:
    """The slot of a pool that is in `home`. It includes `task_special`, where a step has that."""
    return home.parent if is_task(home) and home.parent.child(SPECIAL_TASK).exists() else home


def slot_for(listed: Cgroup, own: Cgroup) -> Cgroup:
    """The slot of a pilot in `own`, which the site serves because it is in or below `listed`."""
    return slot_around(next(filter(is_task, own.lineage()), listed))


def task_of(slot: Cgroup, pid: int) -> Cgroup | None:
    """The task that a process of this step is in, or has come from. None if that cannot be told.

    The process chooses its own environment, but that can only name another task of its own step.
    """
    tasks = {task.name: task for task in slot.children() if task.name.removeprefix("task_").isdecimal()}
    own = os.path.basename(Mounts().cgroup_of(pid) or "")
    if own != SPECIAL_TASK:
        return tasks.get(own)
    if len(tasks) == 1:
        return tasks.popitem()[1]
    named = (entry.replace("SLURM_PROCID=", "task_") for entry in proc.environment(pid))
    return next((tasks[name] for name in named if name in tasks), None)


def step_daemon(path: str) -> int | None:
    """Only root can put a process where it is looked for."""
    step = step_of(path)
    return next(filter(is_step_daemon, Cgroup(f"{step}/slurm").own_pids() if step else ()), None)


def job_in(path: str) -> str | None:
    """The job and the step, such as `17.batch`, as root's step daemon names them. A cgroup's name may not tell."""
    title = " ".join(proc.command_line(pid)) if (pid := step_daemon(path)) else ""
    return title.partition("[")[2].partition("]")[0].partition(" ")[0] or None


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
