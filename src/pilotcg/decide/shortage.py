"""What to do when the pool is short of memory: whom to condemn, whom to kill now, and whom to spare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import victims, warnings
from pilotcg.decide.budget import Budget
from pilotcg.decide.life import Life, State
from pilotcg.decide.victims import Candidate
from pilotcg.wire.documents import Cause

_DYING_SECONDS = 3.0  # after this, a killed payload's memory is no longer expected back
_FILLS_THE_POOL = 0.95


@attrs.frozen
class Member:
    """A payload that runs directly in the pool."""

    candidate: Candidate
    life: Life
    usable: int


@attrs.frozen
class Step:
    action: Literal[
        "condemn", "kill", "spare"
    ]  # a condemned payload has its grace first, if it asked for one
    id: str
    cause: Cause
    reason: str = ""


def is_dying(life: Life, now: float) -> bool:
    return life.is_ending and now < life.ending_since + _DYING_SECONDS


def resolve(members: Sequence[Member], used: int, budget: Budget, grace: float, now: float) -> list[Step]:
    staying = used - sum(member.candidate.used for member in members if is_dying(member.life, now))
    steps, promised = [], 0
    for member in members:
        if member.life.state is not State.DOOMED:
            continue
        assert member.life.intent
        is_urgent = staying >= budget.last_call
        is_due = member.life.has_had(min(grace, warnings.SHORTEST_GRACE) if is_urgent else grace, now)
        if staying < budget.limit - (0 if is_due else victims.relief(budget.limit)):
            steps.append(Step("spare", member.candidate.id, member.life.intent))
        elif is_due:
            steps.append(Step("kill", member.candidate.id, member.life.intent))
            staying -= member.candidate.used
        else:
            promised += member.candidate.used
    if (excess := staying - promised - budget.limit) < 0:
        return steps
    running = [m for m in members if not m.life.is_ending and m.life.state is not State.DOOMED]
    shortage = f"the pool used {format_size(used)} of {format_size(budget.limit)}"
    return steps + _condemn(running, excess + victims.relief(budget.limit), budget, shortage)


def _condemn(running: list[Member], needed: int, budget: Budget, shortage: str) -> list[Step]:
    candidates = [member.candidate for member in running]
    in_all = sum(candidate.used for candidate in candidates)
    for member in running:
        candidate = member.candidate
        fills_both = candidate.used >= _FILLS_THE_POOL * max(budget.limit, member.usable)
        is_excused = budget.host_is_short and candidate.used <= candidate.request
        if fills_both and in_all - candidate.used < needed and not is_excused:
            return [Step("condemn", candidate.id, "own_limit", f"{shortage}, and it alone filled the pool")]
    cause: Cause = "host_short" if budget.host_is_short else "pool"
    return [
        Step(
            "condemn",
            victim.id,
            cause,
            f"{shortage}; chosen because {victims.why_chosen(victim, candidates)}",
        )
        for victim in victims.choose(candidates, needed)
    ]
