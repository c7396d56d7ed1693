"""The only code that changes a payload. Each change is saved, and brings its limits in line."""

from __future__ import annotations

import attrs

from pilotcg.backends.base import Spec, Usage
from pilotcg.decide import limits
from pilotcg.decide.budget import Budget
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.manager.core import events as e
from pilotcg.manager.core import measuring, totals
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload, Record
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Cause

_TIMELINE_ENTRIES = 24
_JANITORS_SECONDS = 2.0


def add(books: Books, record: Record) -> Payload:
    """Book a new payload, or one that an earlier manager left. Its enclosure is not touched yet."""
    origin, parent = record.origin, books.payloads.get(record.origin.parent_id or "")
    spec = Spec(
        origin.id,
        origin.main,
        None if origin.is_in_place else origin.supervisor,
        parent.enclosure if parent else None,
        origin.has_other_children,
    )
    payload = books.payloads[origin.id] = books.unsaved[origin.id] = Payload(
        **attrs.asdict(record, recurse=False),
        id=origin.id,
        parent=parent,
        limits=_derive(books, record, parent),
        enclosure=books.backend.enclosure(spec),
    )
    if parent:
        parent.nested.append(payload)
    _book(books, payload)
    return payload


def remove(books: Books, payload: Payload) -> None:
    _release(books, payload)
    del books.payloads[payload.id]
    books.unsaved.pop(payload.id, None)  # so that it leaves the ledger after those nested in it
    books.unsaved[payload.id] = None
    if payload.parent:
        payload.parent.nested.remove(payload)
    books.emit(e.Remove(payload.enclosure, payload))
    books.has_changed = True


def update(
    books: Books,
    payload: Payload,
    *,
    demand: Demand | None = None,
    life: Life | None = None,
    event: str | None = None,
    **findings: object,
) -> None:
    was = payload.life.state
    payload.demand, payload.life = demand or payload.demand, life or payload.life
    if findings:
        payload.findings = attrs.evolve(payload.findings, **findings)  # type: ignore[arg-type]
    if findings.get("would_have"):
        _release(books, payload)
    elif demand:
        _book(books, payload)
    if event:
        note(books, payload, event)
        books.announce(event, payload.demand.name)
    books.unsaved[payload.id] = payload
    if payload.life.state is State.KILLED and was is not State.KILLED:
        send_kill(books, payload)  # before its brake comes off
    if demand or life:
        _derive_again(books, payload)
    books.has_changed |= bool(demand) or payload.life.state is not was


def send_kill(books: Books, payload: Payload, *, nested: bool = True) -> None:
    """Its janitors get a moment to remove its shared memory, which pilotcg never does."""
    has_time = books.now() < payload.life.ending_since + _JANITORS_SECONDS
    books.emit(
        e.Kill(payload.enclosure, nested, spares_janitors=has_time and payload.life.intent is not None)
    )


def kill(books: Books, payload: Payload, cause: Cause) -> None:
    """When a payload is killed at its limit, the runs nested in it are reported as `parent_ended`.

    If its own job has already ended, they caused the kill, and get `own_limit`.
    """
    theirs = "parent_ended" if cause == "own_limit" and not payload.findings.is_journalled else cause
    for member in reversed(payload.family()):
        if not member.life.is_ending:
            life = member.life.killed(cause if member is payload else theirs, books.now())
            update(books, member, life=life)


def set_budget(books: Books, budget: Budget) -> None:
    lowest, books.budget = min(budget.attainable, books.budget.attainable), budget
    for payload in books.top_level():
        depends_on_it = payload.limits.usable >= lowest or payload.life.state is State.DOOMED
        if depends_on_it or any(login.life.state is State.DOOMED for login in payload.nested):
            _derive_again(books, payload)


def measure(books: Books, payload: Payload, *, exact: bool = False) -> Usage:
    payload.measured.take(payload.enclosure.measure(exact=exact), books.now())
    return payload.measured.usage


def note_largest(books: Books, payload: Payload) -> None:
    payload.measured.largest = books.backend.largest(payload.enclosure.pids()) or payload.measured.largest


def note(books: Books, record: Record, text: str) -> None:
    """Add a line to its timeline."""
    record.timeline.append((round(books.host.time_of_day(), 3), text[:240]))
    if len(record.timeline) > _TIMELINE_ENTRIES:
        del record.timeline[_TIMELINE_ENTRIES // 2]


def attach(books: Books, payload: Payload, caller: Caller) -> None:
    """From now on, this connection gets the payload's events."""
    payload.supervisor = caller
    while payload.undelivered:
        books.emit(e.Tell(caller, payload.undelivered.popleft()))


def notify(books: Books, payload: Payload, event: m.Event) -> None:
    """Tell its supervisor now, or in order when that has reconnected."""
    if payload.supervisor and payload.supervisor.is_open:
        books.emit(e.Tell(payload.supervisor, event))
    elif not payload.undelivered or payload.undelivered[-1] != event:
        payload.undelivered.append(event)


def _derive(books: Books, record: Record, parent: Payload | None) -> limits.Limits:
    # Killing before the kernel does rests on a brake, which must then be the manager's own.
    kill_first = books.plan["kill_first"] and books.plan["owns_payload_brakes"]
    above = parent.limits if parent else None
    return limits.derive(record.demand, books.policy, books.budget, record.life, above, kill_first=kill_first)


def _derive_again(books: Books, payload: Payload) -> None:
    for member in payload.family():
        if (derived := _derive(books, member, member.parent)) != member.limits:
            member.limits = derived
            books.emit(e.Apply(member.enclosure, derived))


def _book(books: Books, payload: Payload) -> None:
    if payload.parent is None and not payload.findings.would_have:
        books.scheduler.book(payload.id, payload.demand.ask, is_extra=payload.demand.is_extra)
        if books.scheduler.extra:
            books.remind("classes")
    totals.note_peaks(books.totals, booked=int(books.booked.memory))


def _release(books: Books, payload: Payload) -> None:
    books.scheduler.release(payload.id, measuring.pilots_age(books), books.lifetime, is_matched=payload.demand.is_claimed)
    if books.scheduler.extra:
        books.follow_up("classes")
