"""The manager's own life: taking over, the chores of each second, and stopping."""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.manager.core import (
    arbiter,
    finishing,
    inspector,
    journalling,
    monitor,
    payloads,
    totals,
)
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.records import decode
from pilotcg.manager.core.status import describe

_SUPERVISORS_PATIENCE = 15.0  # to salvage and report, when the pilot stops


def start(books: Books) -> None:
    if books.totals["managers"] > 1:
        _take_over(books)
    books.has_unsaved_totals = True
    books.remind("tick", 1)
    journalling.store(books)
    arbiter.rebudget(books)
    if books.is_stopping:
        stop(books)


def _take_over(books: Books) -> None:
    journalling.recall(books)
    saved, books.inherited = books.inherited, {}
    in_order = sorted(map(decode, saved.values()), key=lambda record: record.life.started)
    adopted = [payloads.add(books, record) for record in in_order]
    payloads.set_budget(books, books.draw_up_budget())
    books.emit(e.Sweep(set(books.payloads)))
    for payload in adopted:
        _adopt(books, payload)
    for payload in reversed(adopted):
        if payload.id in books.payloads and (payload.id in books.entries or payload.findings.is_journalled):
            finishing.retire(books, payload)
    books.remind("paused")
    books.announce(f"a new manager adopted {len(books.payloads)} payloads")


def _adopt(books: Books, payload: Payload) -> None:
    """The watchdog has lifted the brakes, so any grace is over, and a paused payload has been running."""
    books.emit(e.Apply(payload.enclosure, payload.limits))  # so that the backend knows what there is to undo
    life = payload.life.taken_over(books.now())
    if life.state is State.DOOMED and life.paused_at is not None:
        payloads.kill(books, payload, "pool")
    else:
        has_grace = life.state in (State.WARNED, State.DOOMED)
        payloads.update(books, payload, life=life.spared() if has_grace else life)
    inspector.check_files(books, payload)
    monitor.look_and_plan(books, payload)


def tick(books: Books) -> None:
    books.remind("tick", 1)
    finishing.tend(books)
    arbiter.forget_old_ooms(books)
    arbiter.tend(books)
    journalling.store(books)
    _meter(books)
    if not books.is_stopping and books.pilot_has_gone():
        books.emit(e.Log("the pilot has ended"))
        stop(books)


def _meter(books: Books) -> None:
    before, books.metered_at = books.metered_at, books.now()
    used = sum(payload.used for payload in books.top_level())
    totals.add_time(books.totals, books.metered_at - before, books.booked, books.booked_cpus, used)
    books.has_unsaved_totals = True


def stop_for_caller(books: Books, asked: e.Asked) -> None:
    books.awaiting_stop.append(asked.caller)
    stop(books)


def stop(books: Books, delay: float = 0) -> None:
    """Refuse new payloads, kill the running ones after `delay`, and end when all have their reports."""
    books.is_stopping = books.has_unsaved_totals = books.has_changed = True
    books.kill_at = min(books.kill_at or float("inf"), books.now() + delay)
    books.remind("wind down")


def wind_down(books: Books) -> None:
    overdue = books.now() - (books.kill_at or 0)
    for payload in books.tenants():
        if overdue > finishing.KILL_PATIENCE + _SUPERVISORS_PATIENCE:
            finishing.abandon(books, payload, "pilot_stopped")
        elif overdue >= 0 and books.backend.is_alive(payload.origin.main):
            payloads.kill(books, payload, "pilot_stopped")
    if books.payloads or books.queue or books.awaiting_disk:
        books.remind("wind down", 0.02)
        return
    _meter(books)
    books.audit("stop", payloads=sum(books.totals["outcomes"].values()))
    books.emit(e.Leave(describe(books), journalling.unwritten(books), books.awaiting_stop))
