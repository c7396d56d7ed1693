"""Keeps deadlines from running while the pilot's processes are stopped and the manager is not.

A batch system without cgroups suspends a job by signalling its process group or session, which the manager has left.
Where the manager is stopped too, `base.clock` leaves the time out.
"""

from __future__ import annotations

from pilotcg.decide.life import State
from pilotcg.manager.core import payloads
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_CHECK_SECONDS = 0.1
_WITH_A_DEADLINE = (State.WARNED, State.DOOMED, State.PAUSED)


def _is_suspended(books: Books, payload: Payload) -> bool:
    is_stopped = books.backend.is_stopped
    return is_stopped(payload.origin.supervisor) and (
        payload.limits.is_frozen or is_stopped(payload.origin.main)
    )


def hold_deadlines(books: Books) -> None:
    """A grace stands still only if all payloads do. Otherwise the others would go on needing the victim's memory."""
    before, books.suspension_checked_at = books.suspension_checked_at, books.now()
    elapsed = books.suspension_checked_at - before
    for waiter in books.queue:
        if waiter.until > waiter.since and books.backend.is_stopped(waiter.record.origin.supervisor):
            waiter.until += elapsed
    if timed := [each for each in books.payloads.values() if each.life.state in _WITH_A_DEADLINE]:
        books.remind("suspension", _CHECK_SECONDS)
        living = (each for each in books.payloads.values() if not each.life.is_ending)
        for payload in timed if all(_is_suspended(books, each) for each in living) else ():
            payloads.update(books, payload, life=payload.life.delayed(elapsed))
