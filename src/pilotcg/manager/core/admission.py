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
from pilotcg.manager.core import arbiter, booking, changes, finishing, journalling, monitor
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Origin, Payload, Record, ReportFacts
from pilotcg.manager.core.state import ManagerState, Waiter
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire import protocol
from pilotcg.wire.documents import Report

_RECHECK_SECONDS = 0.2
_DEEPEST_NESTING = 4


def record_for(state: ManagerState, asked: e.Asked) -> Record:
    request: m.Launch = asked.request
    assert asked.child
    joined = (p for p in state.running() if p.origin.supervisor.pid == request.get("join"))
    parent = asked.inside or next(joined, None)
    # A site's cpu.max goes by a payload's cores, so under a site's policy it can claim no more than its pilot has.
    cpus = min(request["cpus"], state.plan["cpus"]) if state.plan["slot_cpus"] else request["cpus"]
    headroom, is_sites = request.get("headroom"), state.plan["mode"] == "admin"  # only it loosens a limit
    demand = Demand(
        name=request["name"],
        request=request["memory"],
        cpus=cpus,
        priority=request["priority"],
        weight=shares.weight_for(cpus, state.plan["cpus"]),
        headroom=min(headroom, state.policy.headroom) if headroom and is_sites else headroom,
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
    return Record(origin=origin, demand=demand, life=Life(state.now()))


def launch(state: ManagerState, asked: e.Asked) -> None:
    """A supervisor repeats its request to each new manager, so every step here can be repeated."""
    record, caller = record_for(state, asked), asked.caller
    if record.demand.is_claimed:  # its slot may be larger than its job
        request = min(record.demand.request, budget.largest_request(state.policy, state.budget))
        record = attrs.evolve(record, demand=attrs.evolve(record.demand, request=request))
    if state.budget.leftovers or not state.budget.is_usable:
        arbiter.recount(state)  # nobody is turned away for what has just been deleted
    id, demand = record.origin.id, record.demand
    if report := journalling.report_of(state, id):
        _answer_refused(state, caller, report, PilotcgError.kind)
    elif id in state.payloads:
        _confine(state, state.payloads[id], caller)
    elif reason := why_too_many(state):
        refuse(state, record, caller, NoRoom(reason))
    elif reason := _why_never(state, record):
        refuse(state, record, caller, Invalid(reason))
    elif record.origin.parent_id:
        admit(state, record, caller)
    elif eviction := _eviction_to_complete(state, demand):
        _answer_refused(state, caller, eviction, NoRoom.kind)
    elif demand.is_claimed and not booking.why_not_now(state, demand):
        admit(state, record, caller)
    else:
        since = state.now() - asked.request.get("waited", 0)
        waiter = Waiter(record, caller, since, since + asked.request.get("wait", 0))
        others = (other for other in state.queue if other.record.origin.id != id)
        state.queue = sorted([*others, waiter], key=lambda each: each.since)
        serve_queue(state)


def why_too_many(state: ManagerState) -> str | None:
    if len(state.payloads) + len(state.queue) < (most := state.host.most_payloads):
        return None
    return f"the manager has descriptors for only {most} payloads. Raise `ulimit -n`"


def _eviction_to_complete(state: ManagerState, demand: Demand) -> Report | None:
    """For a job that restarts after its second eviction: the report that sends it back to its queue with its checkpoint."""
    must_leave = returns.must_leave(state.sent_back, demand.job_id, demand.claim)
    if demand.checkpoint_status is None or not must_leave:
        return None
    reports = (entry["report"] for _, entry in reversed(state.entries.values()))
    last = next((report for report in reports if report["job_id"] == demand.job_id), None)
    if last and last["checkpointed"] and last["outcome"] == "evicted":
        return {**last, "exit_code": None, "signal": None, "checkpointed": False}
    return None


def _why_never(state: ManagerState, record: Record) -> str | None:
    if record.origin.parent_id is None:
        too_large = budget.why_never(state.policy, state.budget, record.demand.request)
        return booking.why_too_wide(state, record.demand) or too_large
    parent = state.payloads[record.origin.parent_id]
    if parent.life.is_ending:
        return "the payload that it would run inside has ended"
    is_too_deep = len(parent.lineage()) > _DEEPEST_NESTING
    return f"payloads nest at most {_DEEPEST_NESTING} deep" if is_too_deep else None


def serve_queue(state: ManagerState) -> None:
    most_waiters, ahead = arbiter.most_waiters(state), 0
    for waiter in list(state.queue):
        record, caller = waiter.record, waiter.caller
        if not caller.is_open:
            if state.backend.is_alive(record.origin.supervisor) and not state.is_stopping:
                continue  # it is about to ask again, or to end
            reason: str | None = "it was cancelled while it waited"
        elif ahead >= most_waiters:
            reason = "so many are waiting that they take memory from running payloads"
        else:
            queued = "there is no room: others are waiting ahead of it" if ahead else None
            reason = queued or booking.why_not_now(state, record.demand)
            if reason and state.now() < waiter.until and not state.is_stopping:
                ahead += 1
                continue
        state.queue.remove(waiter)
        if reason:
            could_queue = waiter.until == waiter.since and not state.is_stopping
            advice = "Try again later, or queue with --wait" if could_queue else "Try again later"
            refuse(state, record, caller, NoRoom(f"{reason}. {advice}"))
        else:
            admit(state, record, caller)
    if state.queue:
        state.remind("queue", _RECHECK_SECONDS)


def refuse(state: ManagerState, record: Record, caller: Caller, error: PilotcgError) -> None:
    report = finishing.record_refusal(state, record, str(error), lacked_room=isinstance(error, NoRoom))
    _answer_refused(state, caller, report, error.kind)


def _answer_refused(state: ManagerState, caller: Caller, report: Report, kind: str) -> None:
    reply: m.Refused = {"report": report, "refusal": kind, "on_failure": state.policy.on_failure}
    journalling.answer(state, caller, reply)


def admit(state: ManagerState, record: Record, caller: Caller) -> Payload:
    facts = ReportFacts(pool_ooms_seen=state.backend.pool_ooms(), clock_lag=state.host.clock.lag)
    origin, life = record.origin, Life(state.now())
    demand = record.demand if origin.parent_id else booking.take_in(state, origin.id, record.demand)
    payload = changes.add(state, attrs.evolve(record, demand=demand, life=life, facts=facts))
    state.has_unsaved_totals = True
    # An empty pilot has no brake, and may have grown unseen. So the first payload needs a fresh survey.
    arbiter.rebudget(state, measure=len(state.payloads) == 1)
    limit = format_size(payload.limits.shown) if payload.limits.shown else "none of its own"
    text = f"started: request {format_size(demand.request)}, limit {limit}, priority {demand.priority}"
    changes.note(state, payload, f"{text}, as an extra payload" if demand.is_extra else text)
    _confine(state, payload, caller)
    monitor.plan_sample(state, payload)
    return payload


def _confine(state: ManagerState, payload: Payload, caller: Caller) -> None:
    changes.attach(state, payload, caller)
    state.emit(e.Confine(payload, payload.group, payload.limits, caller))


def after_confining(state: ManagerState, effect: e.Confine, error: PilotcgError | None) -> None:
    payload, caller = effect.payload, effect.caller
    if effect.group is not payload.group:  # a hook or a salvage
        state.emit(e.Tell(caller, protocol.failure(Busy(str(error)))) if error else e.Answer(caller, {}))
    elif error is None:
        state.emit(e.Rank(payload))
        state.answer(caller, _admitted(state, payload))
        state.has_changed = True
    elif payload.group.evidence().oom_kills:  # a limit too small even to start under
        finishing.finish(state, payload, None, int(signal.SIGKILL), salvaged=[])
    else:
        refuse(state, payload, caller, PilotcgError(f"it could not be confined ({error})"))
        changes.remove(state, payload)


def _admitted(state: ManagerState, payload: Payload) -> m.Admitted:
    policy, demand, caution = state.policy, payload.demand, None
    asked = min(demand.request, demand.job_request or demand.request)
    if asked > state.budget.allocation and not payload.parent:
        caution = (
            f"it asked for {format_size(asked)}, but this pilot can give it at most "
            f"{format_size(payload.limits.usable)}. If it needs more, it will be evicted"
        )
    return {
        "id": payload.id,
        "mode": state.plan["mode"],
        "limit": payload.limits.shown,
        "caution": caution,
        "cgroup": payload.group.path,
        "seal": policy.seal,
        "linger": policy.linger,
        "linger_max": policy.linger_max,
        "job_hooks": policy.job_hooks,
        "on_failure": policy.on_failure,
        "on_memory_limit": policy.on_memory_limit,
    }
