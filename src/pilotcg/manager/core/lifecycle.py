"""The manager's own life: taking over, the chores of each second, and stopping."""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.linux.proc import Process
from pilotcg.manager.core import (
    arbiter,
    finishing,
    inspector,
    journalling,
    monitor,
    payloads,
    suspension,
    totals,
)
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.records import decode
from pilotcg.manager.core.status import describe

_LONGEST_END_SECONDS = finishing.KILL_PATIENCE + 15.0  # to die, salvage and report, when the pilot stops
_SIGNALS_SECONDS = 1.0  # for a SIGTERM that ended the pilot to be reported by the supervisors too
_SECONDS_TO_DORMANCY = 10.0


def start(books: Books) -> None:
    if books.totals["managers"] > 1:
        _take_over(books)
    books.has_unsaved_totals = True
    books.remind("tick", 1)
    journalling.store(books)
    arbiter.rebudget(books)
    if books.is_stopping:
        drain(books)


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
    books.follow_up("classes")
    journalling.forget_old(books)
    journalling.store(books)
    _meter(books)
    suspension.hold_deadlines(books)
    if books.kill_at is None and books.pilot_has_gone():
        books.emit(e.Log("the pilot has ended"))
        stop(books, books.policy.grace if books.is_stopping else _SIGNALS_SECONDS, spare_terminated=True)
    elif _is_unwanted(books):
        books.emit(
            e.Log("the shell that started the manager has ended; the next `run` brings the manager back")
        )
        books.emit(e.Leave(describe(books), [], [], is_dormant=True))


def _is_unwanted(books: Books) -> bool:
    """Where nothing says which process is the pilot, the manager can only guess, and so it ends nothing."""
    if books.payloads or books.queue or books.watchers or books.is_stopping or journalling.unwritten(books):
        books.last_busy_at = books.now()
    starter, is_idle = books.plan["starter"], books.now() >= books.last_busy_at + _SECONDS_TO_DORMANCY
    return is_idle and starter is not None and not books.backend.is_alive(Process(*starter))


def _meter(books: Books) -> None:
    before, books.metered_at = books.metered_at, books.now()
    used = sum(payload.used for payload in books.top_level())
    totals.add_time(
        books.totals, books.metered_at - before, int(books.booked.memory), books.booked.cpus, used
    )
    books.has_unsaved_totals = True


def stop_for_caller(books: Books, asked: e.Asked) -> None:
    books.awaiting_stop.append(asked.caller)
    stop(books)


def drain(books: Books) -> None:
    """Refuse new payloads, and end when the running ones have."""
    books.is_stopping = books.has_unsaved_totals = books.has_changed = True
    books.remind("wind down")


def stop(books: Books, delay: float = 0, *, spare_terminated: bool = False) -> None:
    """Drain, and kill the payloads after `delay`. A site that has sent them SIGTERM times their grace itself."""
    is_stricter = books.spares_terminated and not spare_terminated
    if books.kill_at is None or is_stricter:
        books.kill_at = books.now() + delay
    books.spares_terminated &= spare_terminated
    drain(books)


def wind_down(books: Books) -> None:
    for payload in books.tenants() if books.kill_at is not None and books.now() >= books.kill_at else ():
        if books.spares_terminated and payload.findings.was_terminated:
            continue
        if books.now() > (books.kill_at or 0) + _LONGEST_END_SECONDS:
            finishing.abandon(books, payload, "pilot_stopped")
        elif books.backend.is_alive(payload.origin.main):
            payloads.kill(books, payload, "pilot_stopped")
    if books.payloads or books.queue or books.awaiting_disk:
        books.remind("wind down", 0.02 if books.kill_at else 0.2)
        return
    _meter(books)
    books.audit("stop", payloads=sum(books.totals["outcomes"].values()))
    books.emit(e.Leave(describe(books), journalling.unwritten(books), books.awaiting_stop))
