"""Jobs that were sent back to their queue, and how long each must stay away from this pilot."""

from __future__ import annotations

import attrs

from pilotcg.decide import victims
from pilotcg.decide.budget import Budget
from pilotcg.wire.documents import Outcome
from pilotcg.wire.report import fills

MOST_REMEMBERED = 24
_SHORTEST_BAR_SECONDS = 10.0
_UNEXPLAINED_BAR_SECONDS = 600.0


@attrs.frozen
class SentBack:
    job_id: str
    outcome: Outcome
    since: float
    peak: int = 0
    request: int = 0
    claim: str | None = None
    lacked_room: bool = True  # it left for want of room in the pool, and not for a cause outside it


def is_hopeless(job: SentBack, budget: Budget) -> bool:
    return job.outcome == "stalled" or fills(job.peak, budget.attainable)


def barred_requests(sent_back: list[SentBack], now: float) -> list[int]:
    """A negotiator knows a job only by its request. Others with the same one do not stay away long for a stall."""
    is_over = now - _UNEXPLAINED_BAR_SECONDS
    return sorted({job.request for job in sent_back if job.outcome != "stalled" or job.since > is_over})


def must_leave(sent_back: list[SentBack], job_id: str | None, claim: str | None) -> bool:
    """A job that checkpoints when it is evicted restarts in its slot. After a second eviction it goes back to its queue."""
    return sum((j.job_id, j.claim, j.outcome) == (job_id, claim, "evicted") for j in sent_back) > 1


def is_barred(job: SentBack, now: float, budget: Budget, admit_below: float, used: int) -> bool:
    """A job stays away while what it is known to need does not fit beside what the pool uses."""
    age = now - job.since
    if is_hopeless(job, budget) or age < _SHORTEST_BAR_SECONDS:
        return True
    if not job.lacked_room:
        return age < _UNEXPLAINED_BAR_SECONDS
    is_alone = used <= budget.leftovers + victims.eviction_margin(budget.limit)
    return not is_alone and used + (job.peak or job.request) > admit_below * budget.limit
