"""Keeps the pool within its budget. The pool's brake wakes it, and `decide.shortage` says what to do."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from pilotcg.decide import budget, shortage
from pilotcg.decide.life import State
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.warner import Warner
from pilotcg.serving.timers import Alarm

_FOLLOW_UP_SECONDS = 0.02
_BORROWING_SECONDS = 0.1  # the host has no brake, so borrowed memory is watched closely


def draw_up_budget(context: Context, around: budget.Surroundings, supervisors: int) -> budget.Budget:
    plan = context.plan
    return budget.draw_up(
        context.policy, plan["allocation"], plan["claim"], around, supervisors, private=plan["is_private"]
    )


class Arbiter:
    def __init__(self, context: Context, payloads: Payloads, warner: Warner) -> None:
        self._context, self._payloads, self._warner = context, payloads, warner
        self._backend = context.backend
        self._follow_up = Alarm(context.timers, self.review)
        self._next_survey = Alarm(context.timers, self.rebudget)
        self._around = self._backend.survey()
        self._has_doomed = False
        self._pool_ooms = self._pool_ooms_settled = self._backend.pool_ooms()
        self.count_waiters: Callable[[], int] = lambda: 0

    def rebudget(self, *, survey: bool = True) -> None:
        payloads = self._payloads
        if survey:
            self._around = self._backend.survey()
            self._note_use(self._around.pool_used)
        drawn = draw_up_budget(self._context, self._around, len(payloads) + self.count_waiters())
        if is_new := drawn != payloads.budget:
            payloads.set_budget(drawn)
        if survey or is_new:
            self._set_pool()
        if self._around.pool_used >= drawn.limit > 0:
            self._follow_up.within(0)
        if self._context.policy.burst > 1 and payloads.booked:
            self._next_survey.within(_BORROWING_SECONDS)

    def _note_use(self, used: int) -> None:
        self._context.totals["most_used"] = max(self._context.totals["most_used"], used)

    def _set_pool(self) -> None:
        drawn = self._payloads.budget
        self._backend.set_pool(drawn, drawn.last_call if self._has_doomed else drawn.limit, self.review)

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
        if not self._has_doomed and self._backend.pool_used() < self._payloads.budget.limit:
            return
        members = self._payloads.top_level()
        steps = self._weigh(members, exact=False)
        if any(step.action == "condemn" for step in steps):
            steps = self._weigh(members, exact=True)
        is_in_doubt = any(payload.measured.usage.is_in_doubt for payload in members)
        for step in [] if is_in_doubt else steps:
            self._take(step, self._payloads[step.id])

        had_doomed, self._has_doomed = self._has_doomed, any(p.life.state is State.DOOMED for p in members)
        if had_doomed != self._has_doomed:
            self._set_pool()
        if steps or had_doomed or any(shortage.is_dying(p.life, self._context.now()) for p in members):
            self._follow_up.within(_FOLLOW_UP_SECONDS)

    def _weigh(self, payloads: list[Payload], *, exact: bool) -> list[shortage.Step]:
        # Payloads first, then the pool: memory that is freed in between must not look like a shortage.
        for payload in self._context.timers.with_pulse(payloads):
            self._payloads.measure(payload, exact=exact)
        self._note_use(used := self._backend.pool_used())
        members = [
            shortage.Member(payload.candidate, payload.life, payload.limits.usable) for payload in payloads
        ]
        return shortage.resolve(
            members, used, self._payloads.budget, self._context.policy.grace, self._context.now()
        )

    def _take(self, step: shortage.Step, payload: Payload) -> None:
        if step.action == "spare":
            self._payloads.update(
                payload, life=payload.life.spared(), event="spared: the shortage has passed"
            )
        elif step.action == "condemn" and payload.demand.wants_warning:
            self._warner.doom(payload, step.cause)
        else:
            payload.measured.note_largest(payload.enclosure.pids())
            self._payloads.kill(payload, step.cause)
        if step.reason:
            self._payloads.update(payload, event=f"shortage: {step.reason}")
