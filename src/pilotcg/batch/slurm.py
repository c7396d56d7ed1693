"""Slurm, as the batch system that runs the pilot."""

from __future__ import annotations

import os

from pilotcg.base.units import MIB
from pilotcg.batch.base import Site
from pilotcg.linux import proc


def _number(name: str) -> int:
    """0 if unset, which is also how Slurm says `the whole node`."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else 0


class Slurm(Site):
    @staticmethod
    def is_step_daemon(pid: int) -> bool:
        return proc.status(pid).get("Name") == "slurmstepd"

    def marks_kernel_kills(self) -> bool:
        return "SLURM_JOB_ID" in os.environ

    def memory(self) -> int | None:
        return (
            _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * (self.cpus() or 1)
        ) * MIB or None

    def cpus(self) -> int | None:
        return _number("SLURM_CPUS_ON_NODE") or _number("SLURM_CPUS_PER_TASK") or None
