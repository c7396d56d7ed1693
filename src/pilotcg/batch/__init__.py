"""The batch systems, behind the interface in `base`. Standard library only."""

from __future__ import annotations

import os

from pilotcg.batch.base import Job, Site
from pilotcg.batch.others import Others
from pilotcg.batch.slurm import Slurm
from pilotcg.linux.cgroup import Cgroup


def _sites() -> list[Site]:
    from pilotcg.batch.htcondor.site import HTCondor

    return [HTCondor(), Slurm(), Others()]


def granted_memory() -> int | None:
    return min(filter(None, (site.memory() for site in _sites())), default=None)


def granted_cpus() -> float | None:
    """The fewest cores that a batch system states or a quota allows. Without either, those of its affinity mask."""
    from pilotcg.linux.mounts import Mounts

    stated = filter(None, (*(site.cpus() for site in _sites()), Mounts().cpu_quota()))
    allowed = len(os.sched_getaffinity(0))
    cpus = min(stated, default=allowed if allowed < (os.cpu_count() or 1) else None)
    return cpus and min(max(cpus, 0.01), 100_000)


def notes_on_size(memory: int | None, cpus: float | None) -> list[str]:
    """What to tell an operator whose pilot has found no limit."""
    from pilotcg.linux import proc, slot

    has_memory = memory or slot.memory_ceiling() < proc.host_memory()[0]
    return [
        f"found no limit on this pilot's {what}, so it takes the whole machine's. If it has less, give {flag}"
        for what, flag, is_known in (("memory", "--memory", has_memory), ("cores", "--cpus", cpus))
        if not is_known
    ]


def tell_size(environment: dict[str, str], memory: int, cpus: float | None) -> dict[str, str]:
    """In a payload's process: the variables to replace, so that it does not take the pilot's size for its own."""
    cores = None if cpus is None else -int(-cpus // 1)
    told = Slurm().restate(environment, memory, cores) | Others().restate(environment, memory, cores)
    return {name: value for name, value in told.items() if name in environment}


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
