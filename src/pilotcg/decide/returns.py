"""Jobs that were sent back to their queue, and how long each must stay away from this pilot."""

from __future__ import annotations

import attrs

from pilotcg.decide import victims
from pilotcg.wire.documents import Outcome

MOST_REMEMBERED = 24
_SHORTEST_BAR_SECONDS = 10.0
_LONGEST_BAR_SECONDS = 600.0


@attrs.frozen
class SentBack:
    job_id: str
    outcome: Outcome
    since: float
    room_was_made: bool = False
    peak: int = 0


def is_barred(job: SentBack, now: float, attainable: int, *, pool_is_idle: bool) -> bool:
    """It stays away until there is reason to think that it would fare better."""
    age = now - job.since
    if job.outcome == "stalled" or victims.fills(job.peak, attainable) or age < _SHORTEST_BAR_SECONDS:
        return True
    may_fare_better = job.room_was_made or (pool_is_idle and job.outcome != "refused")
    return age < _LONGEST_BAR_SECONDS and not may_fare_better
