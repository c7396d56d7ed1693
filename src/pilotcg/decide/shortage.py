"""What to do when the pool is short of memory: whom to condemn, whom to kill now, and whom to spare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import victims, warnings
from pilotcg.decide.budget import Budget
from pilotcg.decide.life import Life, State
from pilotcg.decide.thrashing import Strain, is_thrashing
from pilotcg.decide.victims import Candidate
from pilotcg.wire.documents import Cause
from pilotcg.wire.report import fills

FOR_MEMORY: tuple[Cause, ...] = ("own_limit", "pool", "host_short")
_DYING_SECONDS = 3.0  # after this, a killed payload's memory is no longer expected back
_THRASHING_SECONDS = 3.0
_THRASHING_SHARE_OF_LIMIT = 0.85


@attrs.frozen
class Member:
    """A payload that runs directly in the pool."""

    candidate: Candidate
    life: Life

    def as_extra(self) -> Member:
        return Member(attrs.evolve(self.candidate, is_extra=True), self.life)


@attrs.frozen
class Step:
    action: Literal["condemn", "kill", "spare"]  # a condemned payload first has any grace that it asked for
    id: str
    cause: Cause
    reason: str = ""


def is_dying(life: Life, now: float) -> bool:
    return life.is_ending and now < life.ending_since + _DYING_SECONDS


def resolve(members: Sequence[Member], used: int, budget: Budget, grace: float, now: float) -> list[Step]:
    staying = used - sum(member.candidate.frees for member in members if is_dying(member.life, now))
    steps, promised = [], 0
    for member in members:
        if member.life.state is State.PAUSED:  # it is on its way to swap, or will be evicted for being slow
            promised += 0 if member.life.is_awake else member.candidate.used
        if member.life.state is not State.DOOMED:
            continue
        assert member.life.intent
        is_urgent = staying >= budget.high_during_grace
        is_due = member.life.has_had(min(grace, warnings.SHORTEST_GRACE) if is_urgent else grace, now)
        room_to_spare = 0 if is_due else victims.eviction_margin(budget.limit)
        is_for_memory = member.life.intent in FOR_MEMORY and member.life.paused_at is None
        if is_for_memory and staying < budget.limit - room_to_spare:
            steps.append(Step("spare", member.candidate.id, member.life.intent))
        elif is_due:
            steps.append(Step("kill", member.candidate.id, member.life.intent))
            staying -= member.candidate.frees
        else:
            promised += member.candidate.frees
    if (excess := staying - promised - budget.limit) < 0:
        return steps
    running = [m for m in members if m.life.state in (State.RUNNING, State.WARNED, State.RELEASED)]
    shortage = f"the pool used {format_size(used)} of {format_size(budget.limit)}"
    return steps + _condemn(running, excess + victims.eviction_margin(budget.limit), budget, shortage)


def _condemn(running: list[Member], needed: int, budget: Budget, shortage: str) -> list[Step]:
    candidates = [member.candidate for member in running]
    in_all = sum(candidate.used for candidate in candidates)
    for candidate in candidates:
        is_alone = in_all - candidate.used < needed and fills(candidate.used, budget.attainable)
        if is_alone and candidate.used > candidate.request and not budget.host_is_short:
            return [Step("condemn", candidate.id, "own_limit", f"{shortage}, and it alone filled the pool")]
    cause: Cause = "host_short" if budget.host_is_short else "pool"
    return [
        Step(
            "condemn",
            victim.id,
            cause,
            f"{shortage}; chosen because {victims.why_chosen(victim, candidates)}",
        )
        for victim in victims.choose_allowing_for_growth(candidates, needed)
    ]


@attrs.frozen
class Thrashing:
    """Finds a pool so full that its payloads' mapped files keep pushing each other out, with no OOM in sight."""

    time: float = 0.0
    strain: Strain | None = None
    seconds: float = 0.0

    def advanced(self, now: float, strain: Strain, share_of_limit: float) -> Thrashing:
        before, elapsed = self.strain, now - self.time
        if before and elapsed < 0.9:
            return self
        is_full = share_of_limit >= _THRASHING_SHARE_OF_LIMIT
        goes_on = before is not None and is_full and is_thrashing(before, strain, elapsed)
        return Thrashing(now, strain, self.seconds + elapsed if goes_on else 0.0)

    def narrow(self, budget: Budget) -> Budget:
        """While the pool thrashes, its limit is lowered, so that an eviction makes room for the files."""
        if self.seconds < _THRASHING_SECONDS:
            return budget
        limit = int(budget.limit * _THRASHING_SHARE_OF_LIMIT)
        return attrs.evolve(budget, limit=limit, backstop=2 * budget.limit)
