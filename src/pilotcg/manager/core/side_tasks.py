"""Confines a payload's hook or salvage, which its supervisor runs."""

from __future__ import annotations

from pilotcg.backends.base import Spec
from pilotcg.decide import limits
from pilotcg.decide.life import State
from pilotcg.errors import Denied
from pilotcg.manager.core import events as e
from pilotcg.manager.core import payloads
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.wire import messages as m

_LOOK_SECONDS = 0.02


def request(books: Books, asked: e.Asked) -> m.Done | None:
    payload, process = books.payloads.get(asked.request["id"]), asked.child
    if payload and not process:
        dismiss(books, payload)
        return {}
    if not (payload and process and (payload.life.hook_until or payload.life.state is State.ENDED)):
        raise Denied("the time for it has passed")
    end(books, payload)
    notes, above = payload.notes, payload.parent.enclosure if payload.parent else None
    task = books.backend.enclosure(Spec(f"{process.pid}-{process.start}-side", process, None, above))
    notes.side_task = task, limits.for_side_task(payload.limits, books.budget, payload.life)
    books.emit(e.Confine(payload, *notes.side_task, asked.caller))
    books.remind("side task", _LOOK_SECONDS, payload)
    return None


def follow(books: Books, payload: Payload) -> None:
    if payload.notes.side_task:
        task, its_limits = payload.notes.side_task
        task.measure()
        if task.is_past(its_limits, books.now()):
            books.emit(e.Kill(task))
        books.remind("side task", _LOOK_SECONDS, payload)


def dismiss(books: Books, payload: Payload) -> None:
    """End it, and thaw the payload if that was frozen for it."""
    end(books, payload)
    if payload.life.hook_until is not None:
        payloads.update(books, payload, life=payload.life.thawed())


def end(books: Books, payload: Payload) -> None:
    if (notes := payload.notes).side_task:
        books.emit(e.Kill(notes.side_task[0]))
        books.emit(e.Remove(notes.side_task[0]))
        notes.side_task = None
