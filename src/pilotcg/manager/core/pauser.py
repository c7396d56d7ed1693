"""Pauses a victim instead of evicting it, and lets it go on when there is room."""

from __future__ import annotations

import math

import attrs

from pilotcg.base.units import format_duration
from pilotcg.decide import pausing
from pilotcg.decide.life import Life
from pilotcg.decide.victims import Candidate
from pilotcg.manager.core import events as e
from pilotcg.manager.core import payloads, warner
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_LOOK_SECONDS = 0.25
_MOST_PROCESSES_READ = 128


def _why_not(books: Books, victim: Payload) -> str | None:
    free = max(0, books.backend.free_swap() - sum(payload.used for payload in books.paused()))
    has_company = any(other is not victim and other.life.paused_at is None for other in books.running())
    return pausing.why_not(books.policy, victim.candidate, free, has_company=has_company)


def _is_tried(books: Books, victim: Payload) -> bool:
    return books.policy.on_shortage == "pause" and not victim.parent


def as_candidate(books: Books, payload: Payload) -> Candidate:
    """Its tmpfs files would outlast an eviction, but a pause moves them to swap."""
    candidate = payload.candidate
    is_untried = payload.life.intent is None and not payload.life.is_ending
    if candidate.lasting and is_untried and _is_tried(books, payload) and not _why_not(books, payload):
        return attrs.evolve(candidate, lasting=0)
    return candidate


def pause(books: Books, victim: Payload) -> bool:
    """Pause the victim. False if that is not possible, so that it has to be evicted."""
    if not _is_tried(books, victim):
        return False
    if reason := _why_not(books, victim):
        payloads.update(books, victim, event=f"not paused: {reason}")
        return False
    life = victim.life.paused(victim.size, books.now())
    payloads.update(books, victim, life=life, event="paused, and moving to swap")
    _new_signals(books, victim)  # those that were pending before are not held up by the pause
    books.remind("paused", _LOOK_SECONDS)
    return True


def _new_signals(books: Books, payload: Payload) -> set[int]:
    """A frozen process cannot take a signal, whoever sent it, so it shows as pending."""
    notes, pids = payload.notes, payload.enclosure.pids()[:_MOST_PROCESSES_READ]
    before, notes.pending_signals = notes.pending_signals, books.backend.pending_signals(pids)
    return {number for _, number in notes.pending_signals - before}


def wake(books: Books, payload: Payload, life: Life) -> None:
    if life != payload.life:
        event = None if payload.life.is_awake else "thawed, to handle a signal"
        payloads.update(books, payload, life=life, event=event)
        books.follow_up("measured", payload)


def _follow_signals(books: Books, payload: Payload) -> None:
    now = books.now()
    wake(
        books,
        payload,
        pausing.life_after(_new_signals(books, payload), payload.life, books.policy.grace, now),
    )
    if payload.life.is_awake and now >= (payload.life.awake_until or math.inf):
        payloads.update(
            books, payload, life=payload.life.asleep_again(payload.size, now), event="asleep again"
        )


def tend(books: Books) -> None:
    for payload in books.paused():
        is_refused = payloads.measure(books, payload).is_refused_swap
        _follow_signals(books, payload)
        books.emit(e.Apply(payload.enclosure, payload.limits))  # it may take several tries to reach swap
        if reason := pausing.why_give_up(
            books.policy, payload.life, payload.used, books.now(), is_refused=is_refused
        ):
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
