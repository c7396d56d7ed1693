"""Pauses a victim instead of evicting it, and lets it go on when there is room."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from pilotcg.base.units import format_duration
from pilotcg.decide import pausing
from pilotcg.decide.life import State
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.serving.timers import Alarm

_LOOK_SECONDS = 0.25


class Pauser:
    def __init__(self, context: Context, payloads: Payloads) -> None:
        self._context, self._payloads = context, payloads
        self._next_look = Alarm(context.timers, self.tend)
        self.evict: Callable[[Payload], object] = lambda _: None

    def _has_company(self, payload: Payload | None) -> bool:
        return any(
            other is not payload and other.life.paused_at is None for other in self._payloads.running()
        )

    def pause(self, victim: Payload) -> bool:
        """False if it has to be evicted."""
        context = self._context
        if context.policy.on_shortage != "pause" or victim.parent:
            return False
        free = context.backend.free_swap() - sum(payload.used for payload in self._payloads.paused)
        if reason := pausing.why_not(
            context.policy, victim.candidate, max(0, free), has_company=self._has_company(victim)
        ):
            self._payloads.update(victim, event=f"not paused: {reason}")
            return False
        self._payloads.update(
            victim, life=victim.life.paused(victim.size, context.now()), event="paused, and moving to swap"
        )
        victim.enclosure.enforce()
        self._next_look.within(_LOOK_SECONDS)
        return True

    def wake(self, payload: Payload) -> None:
        if payload.life.state is State.PAUSED and not payload.life.is_awake:
            self._payloads.update(payload, life=payload.life.woken(), event="thawed, to handle a signal")

    def tend(self) -> None:
        context, payloads = self._context, self._payloads
        for payload in list(payloads.paused):
            payloads.measure(payload)
            payload.enclosure.enforce()
            if payload in payloads.paused and (
                reason := pausing.why_give_up(context.policy, payload.life, payload.used, context.now())
            ):
                payloads.update(payload, event=f"its pause is over: {reason}")
                self.evict(payload)
        while payloads.paused and self._resume_one():
            pass
        if payloads.paused:
            self._next_look.within(_LOOK_SECONDS)

    def _resume_one(self) -> bool:
        context, payloads = self._context, self._payloads
        others = [payload for payload in payloads.top_level() if payload not in payloads.paused]
        coming_back = sum(payload.size - payload.used for payload in others)
        used = context.backend.pool_used() + coming_back - sum(payload.used for payload in payloads.paused)
        candidates = [
            attrs.evolve(payload.candidate, used=payload.life.size_when_paused) for payload in payloads.paused
        ]
        chosen = pausing.next_to_resume(candidates, used, payloads.budget.limit, has_company=bool(others))
        if chosen:
            payload, now = payloads[chosen.id], context.now()
            event = f"resumed after {format_duration(now - (payload.life.paused_at or now))}"
            payloads.update(payload, life=payload.life.resumed(now), event=event)
        return chosen is not None
