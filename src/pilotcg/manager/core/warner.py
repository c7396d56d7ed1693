"""Warns the payloads that asked for it, times their grace, and kills at a limit where the kernel does not."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import warnings
from pilotcg.decide.life import Life, State
from pilotcg.manager.core import changes, side_tasks
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Cause

LOOK_SECONDS_IN_GRACE = 0.1


def review(state: ManagerState, payload: Payload) -> None:
    """Act on the payload's latest measurement."""
    if payload.demand.wants_warning and not payload.life.is_ending:
        _time_its_warning(state, payload)
    _enforce_limit(state, payload)
    if state.backend.pool_is_at_brake():
        state.follow_up("shortage")


def _time_its_warning(state: ManagerState, payload: Payload) -> None:
    if payload.life.hook_until is not None and state.now() >= payload.life.hook_until:
        side_tasks.dismiss(state, payload)
    if payload.life.warn_at and warnings.is_far_below(
        payload.size, payload.limits.usable, state.policy.warn_at
    ):
        changes.update(state, payload, life=attrs.evolve(payload.life, warn_at=None))
    life = payload.life
    if life.state is State.PAUSED:
        _warn_if_awake(state, payload)
        return
    if life.state is State.DOOMED or (phase := _next_state(state, payload)) is life.state:
        return
    if phase is not State.WARNED:
        changes.update(state, payload, life=life.moved(phase))
        return
    is_in_doubt = changes.measure(state, payload, exact=True).is_in_doubt
    if not is_in_doubt and _next_state(state, payload) is phase:
        _warn(state, payload, life.moved(phase), _describe_use(payload))


def rearm(state: ManagerState, payload: Payload) -> None:
    """Let a warned payload be warned again if it grows. A notebook asks for this before each cell."""
    life = payload.life
    share = warnings.next_share(payload.size, payload.limits.usable, state.policy.warn_at)
    if share and life.state in (State.WARNED, State.RELEASED) and life.hook_until is None:
        changes.update(state, payload, life=life.moved(State.RUNNING, warn_at=share))


def _warn_if_awake(state: ManagerState, payload: Payload) -> None:
    """A paused payload that was thawed for a signal can grow into swap, up to its limit."""
    life, level = payload.life, warnings.threshold(payload.limits.usable, state.policy.warn_at)
    is_told = (life.warned_at or 0) >= (life.paused_at or 0)
    if life.is_awake and not is_told and warnings.has_reached(payload.size, level):
        _warn(state, payload, life, _describe_use(payload))


def _describe_use(payload: Payload) -> str:
    return f"using {format_size(payload.size)} of its {format_size(payload.limits.usable)}"


def _next_state(state: ManagerState, payload: Payload) -> State:
    phase, is_over = payload.life.state, payload.life.has_had(state.policy.grace, state.now())
    limit, warn_at = payload.limits.usable, state.policy.warn_at
    if phase is State.RUNNING:
        warn_at = payload.life.warn_at or warn_at
    return warnings.next_state(phase, payload.size, limit, warn_at, grace_is_over=is_over)


def condemn(state: ManagerState, payload: Payload, cause: Cause) -> None:
    """Kill it now, or after its grace if it asked for a warning. A grace that is under way serves for this too."""
    if not payload.demand.wants_warning:
        changes.note_largest(state, payload)
        changes.kill(state, payload, cause)
    elif payload.life.state is State.WARNED:
        changes.update(state, payload, life=payload.life.doomed(cause, payload.used))
    else:
        _warn(state, payload, payload.life.doomed(cause, payload.used), "about to be evicted")


def evict(state: ManagerState, payload: Payload, cause: Cause) -> None:
    """Condemn it outside a shortage. The arbiter still times its grace."""
    condemn(state, payload, cause)
    state.awaits_memory = True
    state.remind("shortage")


def _warn(state: ManagerState, payload: Payload, life: Life, text: str) -> None:
    # A frozen payload cannot handle its signal, so a hook leaves it half of the grace.
    hook_seconds = state.policy.grace / (2 if payload.demand.warn_signal else 1)
    cause = life.intent or "own_limit"
    life = life.told(cause, state.now(), hook_seconds if payload.demand.has_hook else None)
    changes.update(state, payload, life=life, event=f"warned: {text}")
    warning: m.WarningEvent = {
        "event": "warning",
        "reason": "limit" if cause == "own_limit" else "eviction",
        "used": payload.used,
        "limit": payload.limits.usable,
        "hook_seconds": hook_seconds,
        "pids": payload.group.pids(),
        "listeners": list(payload.facts.listeners),
    }
    changes.notify(state, payload, warning)
    changes.note_largest(state, payload)
    state.totals["warnings"] += 1
    state.remind("sample memory", LOOK_SECONDS_IN_GRACE / 2, payload)
    state.follow_up("suspension")


def _is_past_its_limit(state: ManagerState, payload: Payload) -> bool:
    """A login that has outlived its job answers for that job's limit too."""
    if payload.group.is_past(payload.limits, state.now()):
        return True
    if not ((job := payload.parent) and job.facts.is_journalled):
        return False
    changes.measure(state, job)
    return job.group.is_past(job.limits, state.now())


def _enforce_limit(state: ManagerState, payload: Payload) -> None:
    if payload.limits.is_frozen or not _is_past_its_limit(state, payload):
        return
    if parent := payload.parent:  # if that is past its limit too, the kernel would have killed it first
        changes.measure(state, parent)
        _enforce_limit(state, parent)
    if payload.life.is_ending:
        return
    changes.note_largest(state, payload)
    culprits = payload.origin.main.pid, *(each["pid"] for each in payload.measured.largest[:1])
    if any(map(state.backend.is_out_of_reach, culprits)):
        if not payload.facts.is_out_of_reach:
            event = "over its limit, but it runs as another user and cannot be killed"
            changes.update(state, payload, is_out_of_reach=True, event=event)
        return
    changes.measure(state, payload)
    largest = [] if payload.limits.oom_group else state.backend.largest(payload.group.pids())
    pid = largest[0]["pid"] if largest else None
    is_new = pid is None or pid != payload.facts.killed_pid
    if parent and is_new:
        changes.update(state, parent, nested_kills=parent.facts.nested_kills + 1)
    if pid is None:
        changes.kill(state, payload, "own_limit")
        return
    if is_new:
        event, kills = f"process {pid} was killed for the payload's limit", payload.facts.limit_kills + 1
        changes.update(state, payload, limit_kills=kills, killed_pid=pid, event=event)
    # The kill is repeated, since an earlier manager may have died before it sent the signal.
    state.emit(e.KillOne(payload.group, pid))
