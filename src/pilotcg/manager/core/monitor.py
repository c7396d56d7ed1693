"""Measures each payload now and then, and when it touches its brake."""

from __future__ import annotations

from pilotcg.decide import sampling
from pilotcg.decide.life import State
from pilotcg.manager.core import events as e
from pilotcg.manager.core import payloads, warner
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload


def on_brake(books: Books, payload: Payload) -> None:
    if not payload.life.is_ending:
        payloads.measure(books, payload)
        books.follow_up("measured", payload)


def look(books: Books, payload: Payload) -> None:
    if payload.life.is_ending:
        return
    was_within_request = payload.used <= payload.demand.request
    if payload.enclosure.has_run():
        payloads.measure(books, payload)
    payload.measured.extend_profile(payload.life.running_seconds(books.now()))
    if was_within_request != (payload.used <= payload.demand.request):
        books.emit(e.Rank())
    books.follow_up("measured", payload)


def look_and_plan(books: Books, payload: Payload) -> None:
    look(books, payload)
    plan_look(books, payload)


def plan_look(books: Books, payload: Payload) -> None:
    now, life, notes = books.now(), payload.life, payload.notes
    changed_at = max(payload.measured.changed_at, life.started)
    next_level = payload.limits.brake or payload.limits.usable
    pace = sampling.Pace(
        payloads=len(books.payloads),
        age=now - life.started,
        idle_for=now - changed_at,
        headroom=2**62 if payload.findings.would_have else next_level - payload.used,
        stall_after=books.policy.stall_after,
        may_be_stuck=notes.history.is_suspect or bool(notes.threads_to_go) or payload.findings.is_stalled,
        ran_since_inspection=changed_at > notes.inspected_at,
    )
    interval, between_inspections = books.backend.intervals(pace)
    if payload.measured.profile and now - notes.inspected_at >= between_inspections:
        books.remind("inspect", 0, payload)
    if life.state is State.WARNED or life.hook_until is not None:
        interval = min(interval, warner.LOOK_SECONDS_IN_GRACE)
    books.remind("look", interval, payload)
