"""Lets payloads in, first come first served, and confines each before its first instruction."""

from __future__ import annotations

import signal

import attrs

from pilotcg.base.text import label
from pilotcg.base.units import format_size
from pilotcg.decide import budget, returns, shares
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.errors import Busy, Invalid, NoRoom, PilotcgError
from pilotcg.manager.core import arbiter, booking, finishing, journalling, monitor, payloads
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books, Waiter
from pilotcg.manager.core.payload import Findings, Origin, Payload, Record
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire import protocol
from pilotcg.wire.documents import Report

_RECHECK_SECONDS = 0.2
_DEEPEST_NESTING = 4


def record_for(books: Books, asked: e.Asked) -> Record:
    request: m.Launch = asked.request
    assert asked.child
    joined = (p for p in books.running() if p.origin.supervisor.pid == request.get("join"))
    parent = asked.inside or next(joined, None)
    # A site's cpu.max goes by a payload's cores, so under a site's policy it can claim no more than its pilot has.
    cpus = min(request["cpus"], books.plan["cpus"]) if books.plan["slot_cpus"] else request["cpus"]
    headroom, is_sites = request.get("headroom"), books.plan["mode"] == "admin"  # only it loosens a limit
    demand = Demand(
        name=request["name"],
        request=request["memory"],
        cpus=cpus,
        priority=request["priority"],
        weight=shares.weight_for(cpus, books.plan["cpus"]),
        headroom=min(headroom, books.policy.headroom) if headroom and is_sites else headroom,
        is_soft=request.get("is_soft", False) and not is_sites,
        expected_use=request.get("expected_use") or 0,
        warn_signal=request.get("warn_signal"),
        has_hook=request.get("hook", False),
        needs_guarantee=request.get("needs_guarantee", False),
        kind_name=label(request.get("kind")),
        job_request=request.get("job_request"),
        job_id=label(request.get("job_id")),
        claim=label((request.get("claim") or "")[:32]),
        owner=label(request.get("owner")),
        slot_name=label(request.get("slot")),
        is_claimed=request.get("is_claimed", False),
        checkpoint_status=request.get("checkpoint_status"),
    )
    parent_id, is_login = parent.id if parent else None, parent is not asked.inside
    origin = Origin(
        asked.child, asked.caller.peer.process, parent_id, is_login, request.get("has_other_children", False)
    )
    return Record(origin=origin, demand=demand, life=Life(books.now()))


def launch(books: Books, asked: e.Asked) -> None:
    """A supervisor repeats its request to each new manager, so every step here can be repeated."""
    record, caller = record_for(books, asked), asked.caller
    if record.demand.is_claimed:  # its slot may be larger than its job
        request = min(record.demand.request, budget.largest_request(books.policy, books.budget))
        record = attrs.evolve(record, demand=attrs.evolve(record.demand, request=request))
    if books.budget.leftovers or not books.budget.is_usable:
        arbiter.tend(books)  # nobody is turned away for what has just been deleted
    id, demand = record.origin.id, record.demand
    if report := journalling.report_of(books, id):
        _answer_refused(books, caller, report, PilotcgError.kind)
    elif id in books.payloads:
        _confine(books, books.payloads[id], caller)
    elif reason := why_too_many(books):
        refuse(books, record, caller, NoRoom(reason))
    elif reason := _why_never(books, record):
        refuse(books, record, caller, Invalid(reason))
    elif record.origin.parent_id:
        admit(books, record, caller)
    elif eviction := _eviction_to_complete(books, demand):
        _answer_refused(books, caller, eviction, NoRoom.kind)
    elif demand.is_claimed and not booking.why_not_now(books, demand):
        admit(books, record, caller)
    else:
        since = books.now() - asked.request.get("waited", 0)
        waiter = Waiter(record, caller, since, since + asked.request.get("wait", 0))
        others = (other for other in books.queue if other.record.origin.id != id)
        books.queue = sorted([*others, waiter], key=lambda each: each.since)
        serve_queue(books)


def why_too_many(books: Books) -> str | None:
    if len(books.payloads) + len(books.queue) < (most := books.host.most_payloads):
        return None
    return f"the manager has descriptors for only {most} payloads. Raise `ulimit -n`"


def _eviction_to_complete(books: Books, demand: Demand) -> Report | None:
    """For a job that restarts after its second eviction: the report that sends it back to its queue with its checkpoint."""
    must_leave = returns.must_leave(books.sent_back, demand.job_id, demand.claim)
    if demand.checkpoint_status is None or not must_leave:
        return None
    reports = (entry["report"] for _, entry in reversed(books.entries.values()))
    last = next((report for report in reports if report["job_id"] == demand.job_id), None)
    if last and last["checkpointed"] and last["outcome"] == "evicted":
        return {**last, "exit_code": None, "signal": None, "checkpointed": False}
    return None


def _why_never(books: Books, record: Record) -> str | None:
    if record.origin.parent_id is None:
        too_large = budget.why_never(books.policy, books.budget, record.demand.request)
        return booking.why_too_wide(books, record.demand) or too_large
    parent = books.payloads[record.origin.parent_id]
    if parent.life.is_ending:
        return "the payload that it would run inside has ended"
    is_too_deep = len(parent.lineage()) > _DEEPEST_NESTING
    return f"payloads nest at most {_DEEPEST_NESTING} deep" if is_too_deep else None


def serve_queue(books: Books) -> None:
    most_waiters, ahead = arbiter.most_waiters(books), 0
    for waiter in list(books.queue):
        record, caller = waiter.record, waiter.caller
        if not caller.is_open:
            if books.backend.is_alive(record.origin.supervisor) and not books.is_stopping:
                continue  # it is about to ask again, or to end
            reason: str | None = "it was cancelled while it waited"
        elif ahead >= most_waiters:
            reason = "so many are waiting that they take memory from running payloads"
        else:
            queued = "there is no room: others are waiting ahead of it" if ahead else None
            reason = queued or booking.why_not_now(books, record.demand)
            if reason and books.now() < waiter.until and not books.is_stopping:
                ahead += 1
                continue
        books.queue.remove(waiter)
        if reason:
            could_queue = waiter.until == waiter.since and not books.is_stopping
            advice = "Try again later, or queue with --wait" if could_queue else "Try again later"
            refuse(books, record, caller, NoRoom(f"{reason}. {advice}"))
        else:
            admit(books, record, caller)
    if books.queue:
        books.remind("queue", _RECHECK_SECONDS)


def refuse(books: Books, record: Record, caller: Caller, error: PilotcgError) -> None:
    report = finishing.record_refusal(books, record, str(error), lacked_room=isinstance(error, NoRoom))
    _answer_refused(books, caller, report, error.kind)


def _answer_refused(books: Books, caller: Caller, report: Report, kind: str) -> None:
    reply: m.Refused = {"report": report, "refusal": kind, "on_failure": books.policy.on_failure}
    journalling.answer(books, caller, reply)


def admit(books: Books, record: Record, caller: Caller) -> Payload:
    findings = Findings(pool_ooms_seen=books.backend.pool_ooms(), clock_lag=books.host.clock.lag)
    origin, life = record.origin, Life(books.now())
    demand = record.demand if origin.parent_id else booking.take_in(books, origin.id, record.demand)
    payload = payloads.add(books, attrs.evolve(record, demand=demand, life=life, findings=findings))
    books.has_unsaved_totals = True
    # An empty pilot has no brake, and may have grown unseen. So the first payload needs a fresh survey.
    arbiter.rebudget(books, survey=len(books.payloads) == 1)
    limit = format_size(payload.limits.shown) if payload.limits.shown else "none of its own"
    text = f"started: request {format_size(demand.request)}, limit {limit}, priority {demand.priority}"
    payloads.note(books, payload, f"{text}, as an extra payload" if demand.is_extra else text)
    _confine(books, payload, caller)
    monitor.plan_look(books, payload)
    return payload


def _confine(books: Books, payload: Payload, caller: Caller) -> None:
    payloads.attach(books, payload, caller)
    books.emit(e.Confine(payload, payload.enclosure, payload.limits, caller))


def after_confining(books: Books, effect: e.Confine, error: PilotcgError | None) -> None:
    payload, caller = effect.payload, effect.caller
    if effect.enclosure is not payload.enclosure:  # a hook or a salvage
        books.emit(e.Tell(caller, protocol.failure(Busy(str(error)))) if error else e.Answer(caller, {}))
    elif error is None:
        books.emit(e.Rank(payload))
        books.answer(caller, _admitted(books, payload))
        books.has_changed = True
    elif payload.enclosure.evidence().oom_kills:  # a limit too small even to start under
        finishing.finish(books, payload, None, int(signal.SIGKILL), salvaged=[])
    else:
        refuse(books, payload, caller, PilotcgError(f"it could not be confined ({error})"))
        payloads.remove(books, payload)


def _admitted(books: Books, payload: Payload) -> m.Admitted:
    policy, demand, caution = books.policy, payload.demand, None
    asked = min(demand.request, demand.job_request or demand.request)
    if asked > books.budget.allocation and not payload.parent:
        caution = (
            f"it asked for {format_size(asked)}, but this pilot can give it at most "
            f"{format_size(payload.limits.usable)}. If it needs more, it will be evicted"
        )
    return {
        "id": payload.id,
        "mode": books.plan["mode"],
        "limit": payload.limits.shown,
        "caution": caution,
        "cgroup": payload.enclosure.path,
        "seal": policy.seal,
        "linger": policy.linger,
        "linger_max": policy.linger_max,
        "job_hooks": policy.job_hooks,
        "on_failure": policy.on_failure,
        "on_memory_limit": policy.on_memory_limit,
    }
