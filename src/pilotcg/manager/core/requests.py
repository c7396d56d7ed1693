"""The short requests: of supervisors, of payloads, and of those who watch the pilot."""

from __future__ import annotations

from pilotcg.base.text import label
from pilotcg.decide.life import State
from pilotcg.errors import Invalid, PilotcgError
from pilotcg.manager.core import booking, changes, finishing, inspector, journalling, monitor, pauser, warner
from pilotcg.manager.core import events as e
from pilotcg.manager.core.state import ManagerState
from pilotcg.manager.core.status import describe
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m


def attach(state: ManagerState, asked: e.Asked) -> None:
    if payload := state.payloads.get(asked.request["id"]):
        changes.attach(state, payload, asked.caller)


def wake(state: ManagerState, asked: e.Asked) -> None:
    if payload := state.payloads.get(asked.request["id"]):
        if asked.request["terminated"]:
            changes.update(state, payload, was_terminated=True)
        outermost = payload.lineage()[-1]
        if outermost.life.state is State.PAUSED:
            pauser.wake(state, outermost, outermost.life.woken())


def finish(state: ManagerState, asked: e.Asked) -> None:
    request: m.Finish = asked.request
    payload, exit_code = state.payloads.get(request["id"]), request.get("exit_code")
    if payload is None or payload.facts.is_journalled:
        journalling.answer(state, asked.caller, {"report": journalling.report_of(state, request["id"])})
        return
    if exit_code is None and request.get("signal") is None:
        raise Invalid("the message needs an exit_code or a signal")
    changes.attach(state, payload, asked.caller)
    signalled = [{"pid": p["pid"], "name": p["name"][:16]} for p in request.get("signalled", [])[:16]]
    cpu, left = request["cpu_seconds"], request.get("leftover_processes", 0)
    changes.update(
        state,
        payload,
        reaped_cpu=cpu,
        signalled=signalled,
        leftover_processes=left,
        was_terminated=request.get("terminated", False),
    )
    fatal_signal = request.get("signal") if exit_code is None else None
    finishing.finish(state, payload, exit_code, fatal_signal, request.get("salvaged"))
    if reason := request.get("never_ran"):
        finishing.record_refusal(state, payload, reason)


def own(state: ManagerState, asked: e.Asked) -> m.Own:
    if (payload := asked.inside) is None:
        raise PilotcgError("the caller is not inside a payload. Start it with `pilotcg run`")
    monitor.sample_memory(state, payload)
    if asked.request.get("listens"):
        earlier = set(payload.facts.listeners).intersection(payload.group.pids())
        changes.update(state, payload, listeners=sorted({*earlier, asked.caller.peer.process.pid}))
    if asked.request.get("rearm"):
        warner.rearm(state, payload)
    return {
        "used": payload.used,
        "limit": payload.limits.usable,
        "evicting": payload.life.state is State.DOOMED and payload.life.intent != "own_limit",
        "warn_signal": payload.demand.warn_signal,
    }


def status(state: ManagerState, asked: e.Asked) -> m.HasStatus:
    if is_fresh := asked.request.get("fresh", False):
        for payload in state.payloads.values():
            changes.measure(state, payload)
            inspector.follow_users_changes(state, payload)
    return {"status": describe(state, with_pressure=is_fresh)}


def hold(state: ManagerState, asked: e.Asked) -> m.Done:
    request: m.HoldJob = asked.request
    if state.sentinel is None:
        raise PilotcgError("no startd follows this manager")
    state.holds[asked.caller] = {
        "job_id": label(request["job_id"]),
        "slot": label(request["slot"]),
        "reason": request["reason"],
        "subcode": request["subcode"],
        "is_due": request["is_due"],
    }
    state.has_changed = True
    return {}


def watch(state: ManagerState, asked: e.Asked) -> None:
    if asked.request.get("is_startd_cron"):
        state.sentinel = asked.caller.peer.process
        if asked.request.get("has_fixed_slots"):
            booking.keep_to_fixed_slots(state)
        if (lifetime := round(asked.request.get("ends_at", 0) - state.totals["started_at"])) > 0:
            state.lifetime = min(lifetime, state.lifetime or lifetime)
        retires_at = asked.request.get("retires_at", 0) - state.totals["started_at"]
        state.retires_at = retires_at if 0 < retires_at < (state.lifetime or 0) else None
    if asked.caller not in state.watchers:
        state.watchers.append(asked.caller)


def hung_up(state: ManagerState, caller: Caller) -> None:
    state.watchers = [other for other in state.watchers if other is not caller]
    state.has_changed |= state.holds.pop(caller, None) is not None
    for payload in state.payloads.values():
        if payload.supervisor is caller:  # a dying process closes its descriptors before it shows as dead
            state.remind("supervisor", 0.02, payload)
