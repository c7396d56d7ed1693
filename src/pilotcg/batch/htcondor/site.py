"""HTCondor, as the batch system that runs the pilot."""

from __future__ import annotations

import os
import re
import time

from pilotcg.base.units import MIB
from pilotcg.batch.base import Site
from pilotcg.batch.htcondor.ads import Ad


def htcondor_warning(version_string: str | None) -> str | None:
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", version_string or "")
    version = tuple(map(int, match.groups())) if match else None
    if version is None or version >= (24, 7, 3) or (24, 0, 7) <= version < (24, 1, 0):
        return None
    return (
        f"the site runs HTCondor {'.'.join(map(str, version))}. Before 24.0.7 and 24.7.3, it holds or "
        "requeues a pilot at its exit if the kernel killed anything inside it for memory. "
        "pilotcg kills first to avoid that, but cannot while its manager is away. Ask the site to upgrade"
    )


class HTCondor(Site):
    def __init__(self) -> None:
        self._machine = Ad.named_by("_CONDOR_MACHINE_AD")

    def memory(self) -> int | None:
        return int((self._machine.positive_number("Memory") or 0) * MIB) or None

    def cpus(self) -> float | None:
        return self._machine.positive_number("Cpus")

    def lifetimes(self) -> list[float]:
        """If the site's startd is itself a glidein, the pilot ends when that glidein does."""
        machine, job = self._machine, Ad.named_by("_CONDOR_JOB_AD")
        limits = [job.positive_number(name) for name in ("AllowedJobDuration", "AllowedExecuteDuration")]
        limits += [
            machine.positive_number("TimeToLive"),
            (machine.positive_number("GLIDEIN_ToDie") or 0) - time.time(),
        ]
        return list(filter(None, limits))

    def cautions(self) -> list[str]:
        return list(filter(None, [htcondor_warning(self._machine.string("CondorVersion"))]))

    def marks_kernel_kills(self) -> bool:
        return htcondor_warning(self._machine.string("CondorVersion")) is not None

    def job_id(self) -> str | None:
        return Ad.named_by("_CONDOR_JOB_AD").string("GlobalJobId")

    def own_job(self) -> str | None:
        return os.environ.get("_CONDOR_JOB_AD") or None
