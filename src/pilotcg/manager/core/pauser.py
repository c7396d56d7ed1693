"""Pauses a victim instead of evicting it, and lets it go on when there is room."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_duration
from pilotcg.decide import pausing
from pilotcg.manager.core import events as e
from pilotcg.manager.core import payloads, warner
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_LOOK_SECONDS = 0.25


def pause(books: Books, victim: Payload) -> bool:
    """False if it has to be evicted."""
    if books.policy.on_shortage != "pause" or victim.parent:
        return False
    free = max(0, books.backend.free_swap() - sum(payload.used for payload in books.paused()))
    has_company = any(other is not victim and other.life.paused_at is None for other in books.running())
    if reason := pausing.why_not(books.policy, victim.candidate, free, has_company=has_company):
        payloads.update(books, victim, event=f"not paused: {reason}")
        return False
    life = victim.life.paused(victim.size, books.now())
    payloads.update(books, victim, life=life, event="paused, and moving to swap")
    books.remind("paused", _LOOK_SECONDS)
    return True


def tend(books: Books) -> None:
    for payload in books.paused():
        payloads.measure(books, payload)
        books.emit(e.Apply(payload.enclosure, payload.limits))  # it may take several tries to reach swap
        if reason := pausing.why_give_up(books.policy, payload.life, payload.used, books.now()):
            payloads.update(books, payload, event=f"its pause is over: {reason}")
            warner.condemn(books, payload, "pool")
            books.awaits_memory = True
            books.remind("shortage")
    while books.paused() and _resume_one(books):
        pass
    if books.paused():
        books.remind("paused", _LOOK_SECONDS)


def _resume_one(books: Books) -> bool:
    paused = books.paused()
    others = [payload for payload in books.top_level() if payload not in paused]
    coming_back = sum(payload.measured.usage.swapped for payload in others)
    used = books.backend.pool_used() + coming_back - sum(payload.used for payload in paused)
    candidates = [attrs.evolve(payload.candidate, used=payload.life.size_when_paused) for payload in paused]
    if chosen := pausing.next_to_resume(candidates, used, books.budget.limit, has_company=bool(others)):
        payload, now = books.payloads[chosen.id], books.now()
        event = f"resumed after {format_duration(now - (payload.life.paused_at or now))}"
        payloads.update(books, payload, life=payload.life.resumed(now), event=event)
    return chosen is not None
