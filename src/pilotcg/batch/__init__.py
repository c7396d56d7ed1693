"""HTCondor and Slurm, behind the interface in `base`. Standard library only."""

from __future__ import annotations

import os

from pilotcg.batch.base import Job, Site
from pilotcg.batch.slurm import Slurm
from pilotcg.linux.cgroup import Cgroup


def _sites() -> list[Site]:
    from pilotcg.batch.htcondor.site import HTCondor

    return [HTCondor(), Slurm()]


def granted_memory() -> int | None:
    return next(filter(None, (site.memory() for site in _sites())), None)


def granted_cpus() -> float:
    cpus = next(filter(None, (site.cpus() for site in _sites())), len(os.sched_getaffinity(0)))
    return min(max(cpus, 0.01), 100_000)


def granted_lifetime() -> float | None:
    """A limit of more than a month stands for none."""
    limits = (seconds for site in _sites() for seconds in site.lifetimes())
    return min((seconds for seconds in limits if 1 <= seconds <= 31 * 24 * 3600), default=None)


def cautions() -> list[str]:
    return [text for site in _sites() for text in site.cautions()]


def own_job() -> str | None:
    return next(filter(None, (site.own_job() for site in _sites())), None)


def job_id() -> str | None:
    return next((id[:256] for site in _sites() if (id := site.job_id())), None)


def cores_of(slot: Cgroup) -> float:
    """The most cores that the slot really has, by what only root can set."""
    in_cpusets = (cgroup.read("cpuset.cpus.effective") for cgroup in slot.lineage())
    spans = [span.split("-") for span in next(filter(None, in_cpusets), "").split(",") if span]
    bounds: list[float] = [sum(int(span[-1]) - int(span[0]) + 1 for span in spans) or os.cpu_count() or 1]
    if capped := slot.tightest_cpu_quota():
        quota, period = map(int, capped.words("cpu.max"))
        bounds.append(quota / period)
    weight = slot.number("cpu.weight") or 0
    if slot.parent.name == "htcondor" and 0 < weight < 10_000:  # it gives 100 for each core, and no cpuset
        bounds.append(weight / 100)
    return min(bounds)


def wrapped_job(pilots_own: str | None, *, is_certain: bool) -> Job:
    """`pilots_own` is what `own_job` said when the pilot started. A job wrapper `is_certain` that there is a job."""
    if not any(name.startswith("_CONDOR_") for name in os.environ):
        return Job()
    from pilotcg.batch.htcondor.job import HTCondorJob

    return HTCondorJob(pilots_own, is_certain=is_certain)


def marks_kernel_kills() -> bool:
    return any(site.marks_kernel_kills() for site in _sites())
