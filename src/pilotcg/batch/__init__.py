"""HTCondor and Slurm, behind the interface in `base`. Standard library only."""

from __future__ import annotations

import os

from pilotcg.batch import slurm
from pilotcg.batch.base import Job, Site
from pilotcg.batch.slurm import Slurm, generalise, remove_remains, safe_slot
from pilotcg.linux.mounts import Mounts

__all__ = ["generalise", "remove_remains", "safe_slot"]


def _sites() -> list[Site]:
    from pilotcg.batch.htcondor.site import HTCondor

    return [HTCondor(), Slurm()]


def granted_memory() -> int | None:
    return next(filter(None, (site.memory() for site in _sites())), None)


def granted_cpus() -> float:
    cpus = next(filter(None, (site.cpus() for site in _sites())), len(os.sched_getaffinity(0)))
    return min(max(cpus, 0.01), 100_000)


def cautions() -> list[str]:
    return [text for site in _sites() for text in site.cautions()]


def own_job() -> str | None:
    return next(filter(None, (site.own_job() for site in _sites())), None)


def wrapped_job(pilots_own: str | None, *, is_certain: bool) -> Job:
    """`pilots_own` is what `own_job` said when the pilot started. A job wrapper `is_certain` that there is a job."""
    if not any(name.startswith("_CONDOR_") for name in os.environ):
        return Job()
    from pilotcg.batch.htcondor.job import HTCondorJob

    return HTCondorJob(pilots_own, is_certain=is_certain)


def signals_only_its_own_cgroup(sender: int) -> bool:
    """Whether this process, when it signals a whole job, misses the payloads in the pool."""
    return slurm.is_step_daemon(sender)


def marks_kernel_kills() -> bool:
    return any(site.marks_kernel_kills() for site in _sites())


def runs_apart_from(pool: str | None) -> bool:
    """Whether this process is in a part of the job that has its own cgroup, as an `srun` step does."""
    if not (pool and "SLURM_STEP_ID" in os.environ and (own := slurm.step_of(Mounts().cgroup_of() or ""))):
        return False
    pools = slurm.step_of(pool)
    return pools is not None and pools != own and os.path.dirname(pools) == os.path.dirname(own)


def caution_about(command: list[str]) -> str | None:
    if "SLURM_JOB_ID" in os.environ and os.path.basename(command[0]) == "srun":
        return "srun's tasks run in a step of their own, outside this limit and this report. Write: srun pilotcg run ..."
    return None
