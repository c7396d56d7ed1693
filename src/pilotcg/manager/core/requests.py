"""The short requests: of supervisors, of payloads, and of those who watch the pilot."""

from __future__ import annotations

from pilotcg.base.text import label
from pilotcg.decide.life import State
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.manager.core import booking, finishing, inspector, journalling, monitor, pauser, payloads, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.status import describe
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m


def attach(books: Books, asked: e.Asked) -> None:
    if payload := books.payloads.get(asked.request["id"]):
        payloads.attach(books, payload, asked.caller)


def wake(books: Books, asked: e.Asked) -> None:
    if payload := books.payloads.get(asked.request["id"]):
        if asked.request["terminated"]:
            payloads.update(books, payload, was_terminated=True)
        outermost = payload.lineage()[-1]
        if outermost.life.state is State.PAUSED:
            pauser.wake(books, outermost, outermost.life.woken())


def finish(books: Books, asked: e.Asked) -> None:
    request: m.Finish = asked.request
    payload, exit_code = books.payloads.get(request["id"]), request.get("exit_code")
    if payload is None or payload.findings.is_journalled:
        journalling.answer(books, asked.caller, {"report": journalling.report_of(books, request["id"])})
        return
    if exit_code is None and request.get("signal") is None:
        raise Invalid("the message needs an exit_code or a signal")
    payloads.attach(books, payload, asked.caller)
    signalled = [{"pid": p["pid"], "name": p["name"][:16]} for p in request.get("signalled", [])[:16]]
    cpu, left = request["cpu_seconds"], request.get("leftover_processes", 0)
    payloads.update(
        books,
        payload,
        reaped_cpu=cpu,
        signalled=signalled,
        leftover_processes=left,
        was_terminated=request.get("terminated", False),
    )
    fatal_signal = request.get("signal") if exit_code is None else None
    finishing.finish(books, payload, exit_code, fatal_signal, request.get("salvaged"))
    if reason := request.get("never_ran"):
        finishing.record_refusal(books, payload, reason)


def own(books: Books, asked: e.Asked) -> m.Own:
    if (payload := asked.inside) is None:
        raise PilotcgError("the caller is not inside a payload. Start it with `pilotcg run`")
    monitor.look(books, payload)
    if asked.request.get("listens"):
        earlier = set(payload.findings.listeners).intersection(payload.enclosure.pids())
        payloads.update(books, payload, listeners=sorted({*earlier, asked.caller.peer.process.pid}))
    if asked.request.get("rearm"):
        warner.rearm(books, payload)
    return {
        "used": payload.used,
        "limit": payload.limits.usable,
        "evicting": payload.life.state is State.DOOMED and payload.life.intent != "own_limit",
        "warn_signal": payload.demand.warn_signal,
    }


def status(books: Books, asked: e.Asked) -> m.HasStatus:
    if is_fresh := asked.request.get("fresh", False):
        for payload in books.payloads.values():
            payloads.measure(books, payload)
            inspector.follow_users_changes(books, payload)
    return {"status": describe(books, with_pressure=is_fresh)}


def hold(books: Books, asked: e.Asked) -> m.Done:
    request: m.HoldJob = asked.request
    if books.sentinel is None:
        raise PilotcgError("no startd follows this manager")
    books.holds[asked.caller] = {
        "job_id": label(request["job_id"]),
        "slot": label(request["slot"]),
        "reason": request["reason"],
        "subcode": request["subcode"],
        "is_due": request["is_due"],
    }
    books.has_changed = True
    return {}


def watch(books: Books, asked: e.Asked) -> None:
    if asked.request.get("is_startd_cron"):
        books.sentinel = asked.caller.peer.process
        if asked.request.get("has_fixed_slots"):
            booking.keep_to_fixed_slots(books)
        if (lifetime := round(asked.request.get("ends_at", 0) - books.totals["started_at"])) > 0:
            books.lifetime = min(lifetime, books.lifetime or lifetime)
    if asked.caller not in books.watchers:
        books.watchers.append(asked.caller)


def hung_up(books: Books, caller: Caller) -> None:
    books.watchers = [other for other in books.watchers if other is not caller]
    books.has_changed |= books.holds.pop(caller, None) is not None
    for payload in books.payloads.values():
        if payload.supervisor is caller:  # a dying process closes its descriptors before it shows as dead
            books.remind("supervisor", 0.02, payload)
