"""One line that says which pilot this is and how it overbooks, so that a pilot which dies can still be counted.

`start` logs it, and the startd's ad has it, from where a schedd can copy it into each job that runs there.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from pilotcg.wire.documents import Factors, Status

IN_LOG = "this pilot's label is "
ATTRIBUTE = "PilotcgPilot"
_NUMBER, _FACTOR = r"(\d{1,10}(?:\.\d+)?)", r"(auto|[1-9]\d{0,2}(?:\.\d+)?)"
_FORM = re.compile(
    rf"(\w+)\|{_NUMBER}\|{_NUMBER}\|{_NUMBER}\|(\w+)\|(observing|enforcing)\|{_FACTOR}\|{_FACTOR}"
    rf"\|{_NUMBER}\|([^|]*)\|(.*)"
)


class Label(NamedTuple):
    id: str
    started_at: float
    lifetime: float | None
    cpus: float
    mode: str
    factors: Factors
    written_at: float  # in a job's ad, when the job started there
    site: str
    entry: str


def fixed_part(status: Status, factors: Factors, lifetime: str | None = None) -> str:
    """The time, the site and the entry follow it, with `|` between them."""
    pool, stance = status["pool"], "observing" if factors["observing"] else "enforcing"
    return (
        f"{status['pilot_id']}|{status['totals']['started_at']:.0f}|{lifetime or round(pool['lifetime'] or 0)}|"
        f"{pool['cpus']:g}|{status['mode']}|{stance}|{factors['overbook']}|{factors['overbook_cpus']}|"
    )


def parse(text: str) -> Label | None:
    if not (found := _FORM.fullmatch(text.strip())):
        return None
    id, started_at, lifetime, cpus, mode, stance, memory, cores, written_at, site, entry = found.groups()
    factors: Factors = {"observing": stance == "observing", "overbook": memory, "overbook_cpus": cores}
    return Label(
        id,
        float(started_at),
        float(lifetime) or None,
        float(cpus),
        mode,
        factors,
        float(written_at),
        site,
        entry,
    )


def factor_name(factors: Factors) -> str:
    named = f"memory {factors['overbook']}, cores {factors['overbook_cpus']}"
    return "observing" if factors["observing"] else named
