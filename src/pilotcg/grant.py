"""What the batch system says that it granted the pilot."""

from __future__ import annotations

import os

from pilotcg.htcondor.ads import Ad
from pilotcg.units import MIB


def _slurm(name: str) -> int:
    """0 if unset, which is also how Slurm says `the whole node`."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else 0


def _slurm_cpus() -> int:
    return _slurm("SLURM_CPUS_ON_NODE") or _slurm("SLURM_CPUS_PER_TASK")


def memory() -> int | None:
    mib = (
        Ad.named_by("_CONDOR_MACHINE_AD").positive_number("Memory")
        or _slurm("SLURM_MEM_PER_NODE")
        or _slurm("SLURM_MEM_PER_CPU") * (_slurm_cpus() or 1)
    )
    return int(mib * MIB) or None


def cpus() -> float:
    from_ad = Ad.named_by("_CONDOR_MACHINE_AD").positive_number("Cpus")
    return min(max(from_ad or _slurm_cpus() or len(os.sched_getaffinity(0)), 0.01), 100_000)
