"""Grid Engine, LSF, PBS and Torque, and an outer pilot. They state a job's size in its environment and its limits."""

from __future__ import annotations

import os
import resource

from pilotcg.batch.base import Site, whole_number

_CORES = ("NSLOTS", "LSB_DJOB_NUMPROC", "NCPUS", "PBS_NUM_PPN")
_LSF_MEMORY = "LSB_CG_MEMLIMIT"  # bytes, in hexadecimal


def _memory_limits() -> list[int]:
    """Linux ignores RLIMIT_RSS, so it can only be there to state a size. Grid Engine states h_vmem in RLIMIT_AS."""
    kinds = [resource.RLIMIT_RSS, *([resource.RLIMIT_AS] if "NSLOTS" in os.environ else [])]
    return [soft for kind in kinds if (soft := resource.getrlimit(kind)[0]) > 0]


class Others(Site):
    def memory(self) -> int | None:
        stated = whole_number(_LSF_MEMORY, base=16), whole_number("PILOTCG_MEMORY_LIMIT")
        return min(filter(None, (*stated, *_memory_limits())), default=None)

    def cpus(self) -> float | None:
        return min(filter(None, map(whole_number, _CORES)), default=None)

    def restate(self, environment: dict[str, str], memory: int, cpus: int | None) -> dict[str, str]:
        """Dask, for one, takes the hard RLIMIT_RSS for its own size."""
        if stated := [limit for limit in resource.getrlimit(resource.RLIMIT_RSS) if limit > 0]:
            resource.setrlimit(resource.RLIMIT_RSS, (min(memory, stated[-1]),) * 2)
        return {_LSF_MEMORY: hex(memory), **(dict.fromkeys((*_CORES, "PBS_NP"), str(cpus)) if cpus else {})}
