"""Keeps the pool within its budget. The pool's brake wakes it, and it evicts no more than it must."""

from __future__ import annotations

import time

from pilotcg.manager import reporting
from pilotcg.manager.endings import Endings
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.manager.warner import Warner
from pilotcg.policy import victims, warnings
from pilotcg.policy.warnings import Phase
from pilotcg.serving.loop import Alarm
from pilotcg.units import format_size

_FOLLOW_UP_SECONDS = 0.02
_BORROWING_SECONDS = 0.1  # the host has no brake, so borrowed memory is watched closely
_DYING_SECONDS = 3.0  # after this, a killed payload's memory is no longer expected back
_FILLS_THE_POOL = 0.95


class Arbiter:
    def __init__(self, pilot: Pilot, endings: Endings, warner: Warner) -> None:
        self._pilot, self._endings, self._warner = pilot, endings, warner
        self._follow_up = Alarm(pilot.loop, self.review)
        self._next_survey = Alarm(pilot.loop, self.rebudget)
        self._around = pilot.backend.survey()
        self._doomed: list[Payload] = []
        self._pool_ooms = pilot.backend.pool_ooms()
        self._pool_ooms_settled = self._pool_ooms

    def rebudget(self, *, survey: bool = True) -> None:
        pilot = self._pilot
        if survey:
            self._around = pilot.backend.survey()
            pilot.totals.most_used = max(pilot.totals.most_used, self._around.pool_used)
        before, pilot.budget = pilot.budget, pilot.draw_up_budget(self._around)
        if survey or pilot.budget != before:
            self._set_pool()
        if self._around.pool_used >= pilot.budget.limit > 0:
            self._follow_up.within(0)
        if pilot.policy.burst > 1 and pilot.booked:
            self._next_survey.within(_BORROWING_SECONDS)

    def _set_pool(self) -> None:
        budget = self._pilot.budget
        self._pilot.backend.set_pool(
            budget.last_call if self._doomed else budget.limit, budget.backstop, self.review
        )

    def forget_old_ooms(self) -> None:
        """Once a second. A pool OOM explains only the payloads that lost a process to it."""
        settled, self._pool_ooms = self._pool_ooms, self._pilot.backend.pool_ooms()
        if settled == self._pool_ooms != self._pool_ooms_settled:
            self._pool_ooms_settled = settled
            for payload in self._pilot.payloads.values():
                if not payload.enclosure.evidence().oom_kills:
                    payload.pool_ooms_seen = settled

    def review(self) -> None:
        pilot = self._pilot
        if not self._doomed and pilot.backend.pool_used() < pilot.budget.limit:
            return
        # Payloads first, then the pool: memory that is freed in between must not look like a shortage.
        payloads = pilot.top_level()
        for payload in pilot.loop.with_pulse(payloads):
            payload.measure()
        used = pilot.backend.pool_used()
        pilot.totals.most_used = max(pilot.totals.most_used, used)
        now = time.monotonic()
        dying = [p for p in payloads if p.is_ending and now < (p.killed_at or p.ended or 0) + _DYING_SECONDS]
        staying = used - sum(payload.usage.used for payload in dying)

        had_doomed = bool(self._doomed)
        staying -= self._settle_doomed(staying)
        excess = staying - sum(payload.usage.used for payload in self._doomed) - pilot.budget.limit
        if excess >= 0:
            self._evict([p for p in payloads if not p.is_ending and not p.is_doomed], excess, used)
        if had_doomed != bool(self._doomed):
            self._set_pool()
        if self._doomed or dying or had_doomed:
            self._follow_up.within(_FOLLOW_UP_SECONDS)

    def _settle_doomed(self, staying: int) -> int:
        """Kill or spare the victims whose grace is over. Returns what the kills will free."""
        budget, freed = self._pilot.budget, 0
        for payload in [p for p in self._doomed if not p.is_ending]:
            is_urgent = staying - freed >= budget.last_call
            is_due = self._warner.had_grace(payload, warnings.SHORTEST_GRACE if is_urgent else None)
            if staying - freed < budget.limit - (0 if is_due else victims.relief(budget.limit)):
                payload.intent = None
                self._warner.set_phase(payload, Phase.SPENT)
                self._pilot.announce("spared: the shortage has passed", payload)
            elif is_due:
                assert payload.intent
                self._endings.kill(payload, payload.intent)
                freed += payload.usage.used
        self._doomed = [payload for payload in self._doomed if payload.is_doomed]
        return freed

    def _evict(self, running: list[Payload], excess: int, used: int) -> None:
        pilot, limit = self._pilot, self._pilot.budget.limit
        shortage = f"the pool used {format_size(used)} of {format_size(limit)}"
        needed, in_all = excess + victims.relief(limit), sum(payload.usage.used for payload in running)
        for payload in running:
            its_use = payload.usage.used
            fills_both = its_use >= _FILLS_THE_POOL * max(limit, pilot.limit_of(payload))
            is_excused = pilot.budget.host_is_short and its_use <= payload.request
            if fills_both and in_all - its_use < needed and not is_excused:
                self._condemn(payload, "own_limit", f"{shortage}, and it alone filled the pool")
                return
        candidates = [payload.candidate for payload in running]
        cause = "host_short" if pilot.budget.host_is_short else "pool"
        for victim in victims.choose(candidates, needed):
            reason = victims.why_chosen(victim, candidates)
            self._condemn(pilot.payloads[victim.id], cause, f"{shortage}; chosen because {reason}")

    def _condemn(self, payload: Payload, cause: str, reason: str) -> None:
        if payload.wants_warning:
            payload.intent = cause
            self._doomed.append(payload)
            self._warner.warn_of_eviction(payload)
        else:
            payload.largest = reporting.largest_processes(payload.enclosure.pids()) or payload.largest
            self._endings.kill(payload, cause)
        self._pilot.announce(f"shortage: {reason}", payload)
        self._follow_up.within(_FOLLOW_UP_SECONDS)
