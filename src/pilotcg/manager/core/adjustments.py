"""Changes to a running payload: its request, its priority, and the cgroup files in user_writable."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_size, parse_integer
from pilotcg.decide import budget, limits
from pilotcg.decide.shares import WEIGHT_RANGE
from pilotcg.errors import Denied, Invalid, NoRoom, NotFound, PilotcgError
from pilotcg.manager.core import events as e
from pilotcg.manager.core import inspector, measuring, monitor, payloads
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.wire import messages as m
from pilotcg.wire import protocol


def named(books: Books, name: str) -> Payload:
    found = [p for p in books.payloads.values() if name in (p.demand.name, p.id) and not p.life.is_ending]
    if not found:
        raise NotFound(f"no running payload is named {name!r}. `pilotcg status` lists them")
    if len(found) > 1:
        ids = ", ".join(payload.id for payload in found[:8])
        raise PilotcgError(f"{len(found)} payloads are named {name!r}. Use an id instead: {ids}")
    return found[0]


def resize(books: Books, asked: e.Asked) -> m.Done:
    policy, payload, request = books.policy, named(books, asked.request["name"]), asked.request["memory"]
    inspector.follow_users_changes(books, payload)
    if (more := request - payload.demand.request) > 0:
        if reason := budget.why_never(policy, books.budget, request):
            raise (Invalid if request > (policy.memory_max or request) else NoRoom)(reason)
        is_booked = payload.id in books.scheduler.asks
        if is_booked and (
            reason := books.scheduler.why_not_grow(payload.id, more, measuring.snapshot(books))
        ):
            raise NoRoom(f"{reason}. Try again when a payload has ended")
    resized = attrs.evolve(payload.demand, request=request, users_limit=None)
    limit = limits.own_limit(policy, resized) or request
    if more < 0 or limit < (payload.limits.own or limit):
        payloads.measure(books, payload, exact=True)
        if payload.size >= min(limit, request) or not payload.enclosure.fits_in(limit):
            raise NoRoom(
                f"{payload.demand.name} is using {format_size(payload.size)}, which does not fit in "
                f"{format_size(request)}. Ask for more, or try again when it has freed some"
            )
    return resize_unchecked(books, asked)


def resize_unchecked(books: Books, asked: e.Asked) -> m.Done:
    payload, request = named(books, asked.request["name"]), asked.request["memory"]
    event = f"resized from {format_size(payload.demand.request)} to {format_size(request)}"
    demand = attrs.evolve(payload.demand, request=request, users_limit=None)
    payloads.update(books, payload, demand=demand, event=event)
    books.audit("set", payload=demand.name, key="memory", value=request)
    monitor.on_brake(books, payload)
    return {}


def set_priority(books: Books, asked: e.Asked) -> m.Done:
    payload, priority = named(books, asked.request["name"]), asked.request["priority"]
    demand = attrs.evolve(payload.demand, priority=priority)
    payloads.update(books, payload, demand=demand, event=f"priority set to {priority}")
    books.audit("set", payload=demand.name, key="priority", value=priority)
    return {}


def set_file(books: Books, asked: e.Asked) -> None:
    payload, file, value = named(books, asked.request["name"]), asked.request["file"], asked.request["value"]
    if asked.inside and asked.inside not in payload.lineage():
        raise Denied("a payload may not change another payload. Do it from the pilot")
    if not file.replace(".", "").replace("_", "").isalnum() or "." not in file.strip("."):
        raise Invalid(f"{file!r} is not the name of a cgroup file. Give one such as cpu.weight, or priority")
    if not books.policy.user_may_write(file):
        allowed = ", ".join(books.policy.user_writable) or "nothing"
        raise Denied(f"{file} is not in the policy's user_writable, which allows {allowed}")
    if file == "cpu.weight":
        try:
            value = str(parse_integer(value, *WEIGHT_RANGE))
        except Invalid as error:
            raise Invalid(f"{file}: {error}") from None
    books.emit(e.WriteFile(payload, file, value, asked.caller))


def after_writing(books: Books, effect: e.WriteFile, error: PilotcgError | None) -> None:
    payload, file, value, caller = effect
    if error:
        books.emit(e.Tell(caller, protocol.failure(error)))
        return
    demand = payload.demand.with_weight(int(value)) if file == "cpu.weight" else None
    payloads.update(books, payload, demand=demand, event=f"{file} set to {value}")
    inspector.check_files(books, payload)
    books.audit("set", payload=payload.demand.name, key=file, value=value)
    books.answer(caller, {})
