"""Pauses a victim instead of evicting it, and lets it go on when there is room."""

from __future__ import annotations

import math

import attrs

from pilotcg.base.units import format_duration
from pilotcg.decide import pausing
from pilotcg.decide.life import Life
from pilotcg.decide.victims import Candidate
from pilotcg.manager.core import changes, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState

_LOOK_SECONDS = 0.25
_MOST_PROCESSES_READ = 128


def _why_not(state: ManagerState, victim: Payload) -> str | None:
    free = max(0, state.backend.free_swap() - sum(payload.used for payload in state.paused()))
    has_company = any(other is not victim and other.life.paused_at is None for other in state.running())
    return pausing.why_not(state.policy, victim.candidate, free, has_company=has_company)


def _is_tried(state: ManagerState, victim: Payload) -> bool:
    return state.policy.on_shortage == "pause" and not victim.parent


def as_candidate(state: ManagerState, payload: Payload) -> Candidate:
    """Its tmpfs files would outlast an eviction, but a pause moves them to swap."""
    candidate = payload.candidate
    is_untried = payload.life.intent is None and not payload.life.is_ending
    if candidate.lasting and is_untried and _is_tried(state, payload) and not _why_not(state, payload):
        return attrs.evolve(candidate, lasting=0)
    return candidate


def pause(state: ManagerState, victim: Payload) -> bool:
    """Pause the victim. False if that is not possible, so that it has to be evicted."""
    if not _is_tried(state, victim):
        return False
    if reason := _why_not(state, victim):
        changes.update(state, victim, event=f"not paused: {reason}")
        return False
    life = victim.life.paused(victim.size, state.now())
    changes.update(state, victim, life=life, event="paused, and moving to swap")
    _new_signals(state, victim)  # those that were pending before are not held up by the pause
    state.remind("paused", _LOOK_SECONDS)
    return True


def _new_signals(state: ManagerState, payload: Payload) -> set[int]:
    """A frozen process cannot take a signal, whoever sent it, so it shows as pending."""
    transient, pids = payload.transient, payload.group.pids()[:_MOST_PROCESSES_READ]
    before, transient.pending_signals = transient.pending_signals, state.backend.pending_signals(pids)
    return {number for _, number in transient.pending_signals - before}


def wake(state: ManagerState, payload: Payload, life: Life) -> None:
    if life != payload.life:
        event = None if payload.life.is_awake else "thawed, to handle a signal"
        changes.update(state, payload, life=life, event=event)
        state.follow_up("measured", payload)


def _follow_signals(state: ManagerState, payload: Payload) -> None:
    now, signals = state.now(), _new_signals(state, payload)
    wake(state, payload, pausing.life_after(signals, payload.life, state.policy.grace, now))
    if payload.life.is_awake and now >= (payload.life.awake_until or math.inf):
        life = payload.life.asleep_again(payload.size, now)
        changes.update(state, payload, life=life, event="asleep again")


def check_paused(state: ManagerState) -> None:
    for payload in state.paused():
        is_refused = changes.measure(state, payload).is_refused_swap
        _follow_signals(state, payload)
        state.emit(e.Apply(payload.group, payload.limits))  # it may take several tries to reach swap
        if reason := pausing.why_give_up(
            state.policy, payload.life, payload.used, state.now(), is_refused=is_refused
        ):
            changes.update(state, payload, event=f"its pause is over: {reason}")
            warner.evict(state, payload, "pool")
    while state.paused() and _resume_one(state):
        pass
    if state.paused():
        state.remind("paused", _LOOK_SECONDS)


def _resume_one(state: ManagerState) -> bool:
    paused = state.paused()
    others = [payload for payload in state.top_level() if payload not in paused]
    coming_back = sum(payload.measured.usage.swapped for payload in others)
    used = state.backend.pool_used() + coming_back - sum(payload.used for payload in paused)
    candidates = [attrs.evolve(payload.candidate, used=payload.life.size_when_paused) for payload in paused]
    if chosen := pausing.next_to_resume(candidates, used, state.budget.limit, has_company=bool(others)):
        payload, now = state.payloads[chosen.id], state.now()
        event = f"resumed after {format_duration(now - (payload.life.paused_at or now))}"
        changes.update(state, payload, life=payload.life.resumed(now), event=event)
    return chosen is not None
