"""The only code that changes a payload. Each change is saved, and brings its limits in line."""

from __future__ import annotations

import attrs

from pilotcg.backends.base import Spec, Usage
from pilotcg.decide import limits
from pilotcg.decide.budget import Budget
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.manager.core import events as e
from pilotcg.manager.core import measuring, totals
from pilotcg.manager.core.payload import Payload, Record
from pilotcg.manager.core.state import ManagerState
from pilotcg.serving.server import Caller
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Cause

_TIMELINE_ENTRIES = 24
_JANITORS_SECONDS = 2.0


def add(state: ManagerState, record: Record) -> Payload:
    """Book a new payload, or one that an earlier manager left. Its group is not touched yet."""
    origin, parent = record.origin, state.payloads.get(record.origin.parent_id or "")
    spec = Spec(
        origin.id,
        origin.main,
        None if origin.is_in_place else origin.supervisor,
        parent.group if parent else None,
        origin.has_other_children,
    )
    payload = state.payloads[origin.id] = state.unsaved[origin.id] = Payload(
        **attrs.asdict(record, recurse=False),
        id=origin.id,
        parent=parent,
        limits=_derive(state, record, parent),
        group=state.backend.group(spec),
    )
    if parent:
        parent.nested.append(payload)
    _book(state, payload)
    return payload


def remove(state: ManagerState, payload: Payload) -> None:
    _release(state, payload)
    del state.payloads[payload.id]
    state.unsaved.pop(payload.id, None)  # so that it leaves the ledger after those nested in it
    state.unsaved[payload.id] = None
    if payload.parent:
        payload.parent.nested.remove(payload)
    state.emit(e.Remove(payload.group, payload))
    state.has_changed = True


def update(
    state: ManagerState,
    payload: Payload,
    *,
    demand: Demand | None = None,
    life: Life | None = None,
    event: str | None = None,
    **facts: object,
) -> None:
    was = payload.life.state
    payload.demand, payload.life = demand or payload.demand, life or payload.life
    if facts:
        payload.facts = attrs.evolve(payload.facts, **facts)  # type: ignore[arg-type]
    if facts.get("would_have"):
        _release(state, payload)
    elif demand:
        _book(state, payload)
    if event:
        note(state, payload, event)
        state.announce(event, payload.demand.name)
    state.unsaved[payload.id] = payload
    if payload.life.state is State.KILLED and was is not State.KILLED:
        send_kill(state, payload)  # before its brake comes off
    if demand or life:
        _derive_again(state, payload)
    state.has_changed |= bool(demand) or payload.life.state is not was


def send_kill(state: ManagerState, payload: Payload, *, nested: bool = True) -> None:
    """Its janitors get a moment to remove its shared memory, which pilotcg never does."""
    has_time = state.now() < payload.life.ending_since + _JANITORS_SECONDS
    state.emit(e.Kill(payload.group, nested, spares_janitors=has_time and payload.life.intent is not None))


def kill(state: ManagerState, payload: Payload, cause: Cause) -> None:
    """When a payload is killed at its limit, the runs nested in it are reported as `parent_ended`.

    If its own job has already ended, they caused the kill, and get `own_limit`.
    """
    theirs = "parent_ended" if cause == "own_limit" and not payload.facts.is_journalled else cause
    for member in reversed(payload.family()):
        if not member.life.is_ending:
            life = member.life.killed(cause if member is payload else theirs, state.now())
            update(state, member, life=life)


def set_budget(state: ManagerState, budget: Budget) -> None:
    lowest, state.budget = min(budget.attainable, state.budget.attainable), budget
    for payload in state.top_level():
        depends_on_it = payload.limits.usable >= lowest or payload.life.state is State.DOOMED
        if depends_on_it or any(login.life.state is State.DOOMED for login in payload.nested):
            _derive_again(state, payload)


def measure(state: ManagerState, payload: Payload, *, exact: bool = False) -> Usage:
    payload.measured.take(payload.group.measure(exact=exact), state.now())
    return payload.measured.usage


def note_largest(state: ManagerState, payload: Payload) -> None:
    payload.measured.largest = state.backend.largest(payload.group.pids()) or payload.measured.largest


def note(state: ManagerState, record: Record, text: str) -> None:
    """Add a line to its timeline."""
    record.timeline.append((round(state.host.time_of_day(), 3), text[:240]))
    if len(record.timeline) > _TIMELINE_ENTRIES:
        del record.timeline[_TIMELINE_ENTRIES // 2]


def attach(state: ManagerState, payload: Payload, caller: Caller) -> None:
    """From now on, this connection gets the payload's events."""
    payload.supervisor = caller
    while payload.undelivered:
        state.emit(e.Tell(caller, payload.undelivered.popleft()))


def notify(state: ManagerState, payload: Payload, event: m.Event) -> None:
    """Tell its supervisor now, or in order when that has reconnected."""
    if payload.supervisor and payload.supervisor.is_open:
        state.emit(e.Tell(payload.supervisor, event))
    elif not payload.undelivered or payload.undelivered[-1] != event:
        payload.undelivered.append(event)


def _derive(state: ManagerState, record: Record, parent: Payload | None) -> limits.Limits:
    # Killing before the kernel does rests on a brake, which must then be the manager's own.
    kill_first = state.plan["kill_first"] and state.plan["owns_payload_brakes"]
    above = parent.limits if parent else None
    return limits.derive(record.demand, state.policy, state.budget, record.life, above, kill_first=kill_first)


def _derive_again(state: ManagerState, payload: Payload) -> None:
    for member in payload.family():
        if (derived := _derive(state, member, member.parent)) != member.limits:
            member.limits = derived
            state.emit(e.Apply(member.group, derived))


def _book(state: ManagerState, payload: Payload) -> None:
    if payload.parent is None and not (payload.facts.would_have or payload.transient.gone_since):
        state.scheduler.book(payload.id, payload.demand.ask, is_extra=payload.demand.is_extra)
        if state.scheduler.extra:
            state.remind("classes")
    totals.note_peaks(state.totals, booked=int(state.booked.memory))


def _release(state: ManagerState, payload: Payload) -> None:
    state.scheduler.release(
        payload.id, measuring.pilots_age(state), state.lifetime, is_matched=payload.demand.is_claimed
    )
    if state.scheduler.extra:
        state.follow_up("classes")
