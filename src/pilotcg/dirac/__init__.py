"""The DIRAC extension. Nothing else in pilotcg imports it, and this module imports nothing of DIRAC.

The computing element starts a manager and advertises its room. In each job's wrapper, `wrapper.py`
puts `pilotcg run` before the job's command. So a kill takes the job, and spares the wrapper that reports it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import pilotcg

# The computing element's parameters reach each job's wrapper. These three are pilotcg's.
STATE_DIR, MIB_PER_CORE, LARGEST_MIB = "PilotcgStateDir", "PilotcgRAMPerProcessor", "PilotcgLargestRAM"


def extension_metadata() -> dict[str, object]:
    """DIRAC looks for an extension's modules directly below its top package, so that is made to reach in here."""
    if __path__[0] not in pilotcg.__path__:
        pilotcg.__path__.append(__path__[0])
    return {"primary_extension": False, "priority": 1}  # above DIRAC, and below a community's own extension


class Needs(NamedTuple):
    mib: int
    is_estimate: bool  # the job named no MaxRAM, so it gets no limit of its own
    processors: int


def _count(job: Mapping[str, Any], *names: str) -> int:
    texts = (str(job.get(name, "")).strip().partition(".")[0] for name in names)
    return next((int(text) for text in texts if text.isdecimal() and int(text)), 0)


def needs_of(job: Mapping[str, Any], element: Mapping[str, Any]) -> Needs:
    """DIRAC matches by MinRAM alone. A MaxRAM above what the pilot has is no reason to turn the job away."""
    processors, most = _count(job, "NumberOfProcessors", "MinNumberOfProcessors") or 1, _count(job, "MaxRAM")
    mib = most or _count(job, "MinRAM") or processors * int(element[MIB_PER_CORE])
    largest = int(element[LARGEST_MIB])
    return Needs(min(mib, largest), not most or most > largest, processors)


def payload_name(job_id: object) -> str:
    return f"dirac-{job_id}"


def report_path(element: Mapping[str, Any], job_id: object) -> str:
    return os.path.join(element[STATE_DIR], f"{payload_name(job_id)}.json")
