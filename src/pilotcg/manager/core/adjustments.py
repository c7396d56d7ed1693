"""Changes to a running payload: its request, its priority, and the cgroup files in user_writable."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_size, parse_integer
from pilotcg.decide import budget, limits
from pilotcg.decide.shares import WEIGHT_RANGE
from pilotcg.errors import Denied, Invalid, NoRoom, NotFound, PilotcgError
from pilotcg.manager.core import changes, inspector, measuring, monitor
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire import messages as m
from pilotcg.wire import protocol


def named(state: ManagerState, name: str) -> Payload:
    found = [p for p in state.payloads.values() if name in (p.demand.name, p.id) and not p.life.is_ending]
    if not found:
        raise NotFound(f"no running payload is named {name!r}. `pilotcg status` lists them")
    if len(found) > 1:
        ids = ", ".join(payload.id for payload in found[:8])
        raise PilotcgError(f"{len(found)} payloads are named {name!r}. Use an id instead: {ids}")
    return found[0]


def resize(state: ManagerState, asked: e.Asked, fits: bool | None = None) -> m.Done | None:
    """A lower limit is asked for twice: `fits` is known only once the payload has been squeezed."""
    policy, payload, request = state.policy, named(state, asked.request["name"]), asked.request["memory"]
    inspector.follow_users_changes(state, payload)
    if (more := request - payload.demand.request) > 0:
        if reason := budget.why_never(policy, state.budget, request):
            raise (Invalid if request > (policy.memory_max or request) else NoRoom)(reason)
        is_booked = payload.id in state.scheduler.asks
        if is_booked and (
            reason := state.scheduler.why_not_grow(payload.id, more, measuring.snapshot(state))
        ):
            raise NoRoom(f"{reason}. Try again when a payload has ended")
    resized = attrs.evolve(payload.demand, request=request, users_limit=None)
    limit = limits.own_limit(policy, resized) or request
    if more < 0 or limit < (payload.limits.own or limit):
        changes.measure(state, payload, exact=True)
        if payload.size >= min(limit, request) or fits is False:
            raise NoRoom(
                f"{payload.demand.name} is using {format_size(payload.size)}, which does not fit in "
                f"{format_size(request)}. Ask for more, or try again when it has freed some"
            )
        if fits is None:
            state.emit(e.Squeeze(payload, limit, asked))
            return None
    return resize_unchecked(state, asked)


def after_squeezing(state: ManagerState, effect: e.Squeeze, fits: bool) -> None:
    try:
        state.answer(effect.asked.caller, resize(state, effect.asked, fits) or {})
    except PilotcgError as error:
        state.emit(e.Tell(effect.asked.caller, protocol.failure(error)))


def resize_unchecked(state: ManagerState, asked: e.Asked) -> m.Done:
    payload, request = named(state, asked.request["name"]), asked.request["memory"]
    event = f"resized from {format_size(payload.demand.request)} to {format_size(request)}"
    demand = attrs.evolve(payload.demand, request=request, users_limit=None)
    changes.update(state, payload, demand=demand, event=event)
    state.audit("set", payload=demand.name, key="memory", value=request)
    monitor.on_brake(state, payload)
    return {}


def set_priority(state: ManagerState, asked: e.Asked) -> m.Done:
    payload, priority = named(state, asked.request["name"]), asked.request["priority"]
    demand = attrs.evolve(payload.demand, priority=priority)
    changes.update(state, payload, demand=demand, event=f"priority set to {priority}")
    state.audit("set", payload=demand.name, key="priority", value=priority)
    return {}


def set_file(state: ManagerState, asked: e.Asked) -> None:
    payload, file, value = named(state, asked.request["name"]), asked.request["file"], asked.request["value"]
    if asked.inside and asked.inside not in payload.lineage():
        raise Denied("a payload may not change another payload. Do it from the pilot")
    if not file.replace(".", "").replace("_", "").isalnum() or "." not in file.strip("."):
        raise Invalid(f"{file!r} is not the name of a cgroup file. Give one such as cpu.weight, or priority")
    if not state.policy.user_may_write(file):
        allowed = ", ".join(state.policy.user_writable) or "nothing"
        raise Denied(f"{file} is not in the policy's user_writable, which allows {allowed}")
    if file == "cpu.weight":
        try:
            value = str(parse_integer(value, *WEIGHT_RANGE))
        except Invalid as error:
            raise Invalid(f"{file}: {error}") from None
    state.emit(e.WriteFile(payload, file, value, asked.caller))


def after_writing(state: ManagerState, effect: e.WriteFile, error: PilotcgError | None) -> None:
    payload, file, value, caller = effect
    if error:
        state.emit(e.Tell(caller, protocol.failure(error)))
        return
    demand = payload.demand.with_weight(int(value)) if file == "cpu.weight" else None
    changes.update(state, payload, demand=demand, event=f"{file} set to {value}")
    inspector.check_files(state, payload)
    state.audit("set", payload=payload.demand.name, key=file, value=value)
    state.answer(caller, {})
