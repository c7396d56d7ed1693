"""Keeps the pool within its budget. The pool's brake wakes it, and `decide.shortage` says what to do."""

from __future__ import annotations

from typing import Protocol

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import budget, shortage
from pilotcg.decide.life import State
from pilotcg.manager.context import Context
from pilotcg.manager.leftovers import Leftovers
from pilotcg.manager.pauser import Pauser
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.warner import Warner
from pilotcg.serving.timers import Alarm

_FOLLOW_UP_SECONDS = 0.02
_BORROWING_SECONDS = 0.1  # the host has no brake, so borrowed memory is watched closely
_LENDING_SECONDS = 0.25
_FEW_WAITERS = 4
_SHEDDING_SECONDS = 30.0  # for a crowd that does not shrink


def no_usable_room(drawn: budget.Budget) -> str:
    return (
        f"no usable room: only {format_size(drawn.attainable)} is left for payloads, so none is admitted. "
        f"The pilot keeps {format_size(drawn.reserve)}, and ended payloads left {format_size(drawn.leftovers)}"
    )


def _is_leaving(payload: Payload) -> bool:
    """Whether its memory is promised to the pool, and still there."""
    is_swapping = payload.limits.is_swapped_out and payload.used > payload.life.size_when_paused // 4
    return is_swapping or payload.life.state is State.DOOMED


class Queue(Protocol):
    def shed(self, keep: int) -> None:
        """Turn away all but the first `keep` waiters."""


def draw_up_budget(
    context: Context, around: budget.Surroundings, running: int, leftovers: int = 0
) -> budget.Budget:
    plan = context.plan
    return budget.draw_up(
        context.policy,
        plan["allocation"],
        plan["claim"],
        around,
        running,
        private=plan["is_private"],
        leftovers=leftovers,
    )


class Arbiter:
    def __init__(self, context: Context, payloads: Payloads, warner: Warner, pauser: Pauser) -> None:
        self._pauser, pauser.evict = pauser, self._evict_paused
        self._context, self._payloads, self._warner = context, payloads, warner
        self._backend = context.backend
        self._follow_up = Alarm(context.timers, self.review)
        self._next_survey = Alarm(context.timers, self.rebudget)
        self._around = self._backend.survey()
        self._thrashing = shortage.Thrashing()
        self._awaits_memory = False
        self._shedding: tuple[int, float] | None = None  # the crowd at its smallest, and when that was
        self._pool_ooms = self._pool_ooms_settled = self._backend.pool_ooms()
        self.leftovers = Leftovers(context, payloads)
        self.queue: Queue | None = None
        payloads.on_departure.append(self._after_departure)

    def _after_departure(self, payload: Payload) -> None:
        self.leftovers.note(payload)
        if payload.used >= budget.STEP or not self._payloads:
            self.tend()
        else:
            self.rebudget(survey=False)

    def tend(self) -> None:
        """Once a second."""
        self.leftovers.count()
        self.rebudget()

    def rebudget(self, *, survey: bool = True) -> None:
        context, payloads = self._context, self._payloads
        if survey:
            self._around = self._backend.survey()
            self._note_use(self._around.pool_used)
        before, drawn = (
            payloads.budget,
            draw_up_budget(context, self._around, len(payloads), self.leftovers.size),
        )
        if drawn != before:
            payloads.set_budget(drawn)
            self._announce(before, drawn)
        if context.policy.observe or not (survey or drawn != before):
            return
        self._set_pool()
        if survey:
            is_shared = len(payloads) > 1  # a lone payload that thrashes has a stall, and nobody to make room
            fullness = is_shared * self._around.pool_used / max(drawn.limit, 1)
            self._thrashing = self._thrashing.advanced(context.now(), self._around.strain, fullness)
            if self._backend.restrain_pilot(bool(payloads), self.rebudget):
                self._next_survey.within(_LENDING_SECONDS)
        if payloads and self._around.pool_used >= self._budget.limit:
            self._follow_up.within(0)
        if context.policy.burst > 1 and payloads.booked:
            self._next_survey.within(_BORROWING_SECONDS)

    def _announce(self, before: budget.Budget, drawn: budget.Budget) -> None:
        if before.is_usable != drawn.is_usable and not drawn.waits_for_neighbour:
            self._context.announce(
                "there is room for payloads again" if drawn.is_usable else no_usable_room(drawn)
            )
        elif before.leftovers != drawn.leftovers:
            self._context.announce(self.leftovers.problem or "what ended payloads left behind has gone")

    @property
    def _budget(self) -> budget.Budget:
        return self._thrashing.narrow(self._payloads.budget)

    def _note_use(self, used: int) -> None:
        self._context.totals["most_used"] = max(self._context.totals["most_used"], used)

    def _set_pool(self) -> None:
        drawn = self._payloads.budget
        self._backend.set_pool(drawn, drawn.last_call if self._awaits_memory else drawn.limit, self.review)

    def forget_old_ooms(self) -> None:
        """Once a second. The kernel counts an OOM for the pool, but does not say whom it killed.

        When the count has stood still for a second, each payload that lost no process takes note of it.
        If the host kills that payload later, the pool is then not taken for the cause.
        """
        settled, self._pool_ooms = self._pool_ooms, self._backend.pool_ooms()
        if settled == self._pool_ooms != self._pool_ooms_settled:
            self._pool_ooms_settled = settled
            for payload in self._payloads.values():
                if not payload.enclosure.evidence().oom_kills:
                    self._payloads.update(
                        payload, findings=attrs.evolve(payload.findings, pool_ooms_seen=settled)
                    )

    def review(self) -> None:
        if not self._awaits_memory and self._backend.pool_used() < self._budget.limit:
            self._shedding = None
            return
        members = self._payloads.tenants()
        steps = self._weigh(members, exact=False)
        if any(step.action == "condemn" for step in steps):
            if self._sheds_waiters():
                return
            steps = self._weigh(members, exact=True)
        is_in_doubt = any(payload.measured.usage.is_in_doubt for payload in members)
        for step in [] if is_in_doubt else steps:
            self._take(step, self._payloads[step.id])

        awaited_memory, self._awaits_memory = self._awaits_memory, any(_is_leaving(p) for p in members)
        if awaited_memory != self._awaits_memory:
            self._set_pool()
        if steps or awaited_memory or any(shortage.is_dying(p.life, self._context.now()) for p in members):
            self._follow_up.within(_FOLLOW_UP_SECONDS)

    def _sheds_waiters(self) -> bool:
        """A crowd of launches takes its memory from the pool, and is turned away before anyone is evicted."""
        if not (self.queue and self._payloads.budget.pilot_has_outgrown):
            return False
        admitted = {payload.origin.supervisor.pid for payload in self._payloads.values()}
        now, unstarted = self._context.now(), self._backend.launchers() - admitted
        if len(unstarted) > 2 * _FEW_WAITERS:  # each has forked its payload's process already
            if not self._shedding or len(unstarted) < self._shedding[0]:
                self._shedding = len(unstarted), now
            self.queue.shed(keep=_FEW_WAITERS)
            if now < self._shedding[1] + _SHEDDING_SECONDS:
                self._next_survey.within(_BORROWING_SECONDS)
                return True
        self._around, before = self._backend.survey(), self._payloads.budget
        if (
            draw_up_budget(self._context, self._around, len(self._payloads), self.leftovers.size).limit
            > before.limit
        ):
            self._next_survey.within(0)  # the pilot has shrunk since the last survey
            return True
        return False

    def _weigh(self, payloads: list[Payload], *, exact: bool) -> list[shortage.Step]:
        # Payloads first, then the pool: memory that is freed in between must not look like a shortage.
        for payload in self._context.timers.with_pulse(payloads):
            self._payloads.measure(payload, exact=exact)
        self._note_use(used := self._backend.pool_used())
        members = [shortage.Member(payload.candidate, payload.life) for payload in payloads]
        return shortage.resolve(members, used, self._budget, self._context.policy.grace, self._context.now())

    def _evict_paused(self, payload: Payload) -> None:
        if payload.demand.wants_warning:
            self._warner.doom(payload, "pool")
            self._awaits_memory = True
            self._follow_up.within(0)
        else:
            self._payloads.kill(payload, "pool")

    def _take(self, step: shortage.Step, payload: Payload) -> None:
        if step.action == "spare":
            self._payloads.update(
                payload, life=payload.life.spared(), event="spared: the shortage has passed"
            )
        elif step.action == "condemn" and step.cause == "pool" and self._pauser.pause(payload):
            pass
        elif step.action == "condemn" and payload.demand.wants_warning:
            self._warner.doom(payload, step.cause)
        else:
            payload.measured.note_largest(payload.enclosure.pids())
            self._payloads.kill(payload, step.cause)
        if step.reason:
            kind = "shortage" if self._budget == self._payloads.budget else "the pool was thrashing"
            self._payloads.update(payload, event=f"{kind}: {step.reason}")
