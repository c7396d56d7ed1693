"""Warns the payloads that asked for it, times their grace, and kills at a limit where the kernel does not."""

from __future__ import annotations

import attrs

from pilotcg.base.units import format_size
from pilotcg.decide import warnings
from pilotcg.decide.life import Life, State
from pilotcg.manager.core import events as e
from pilotcg.manager.core import payloads, side_tasks, totals
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload
from pilotcg.wire import messages as m
from pilotcg.wire.documents import Cause

LOOK_SECONDS_IN_GRACE = 0.1


def review(books: Books, payload: Payload) -> None:
    """Act on the payload's latest measurement."""
    if payload.demand.wants_warning and not payload.life.is_ending:
        _time_its_warning(books, payload)
    _enforce_limit(books, payload)
    if books.backend.pool_is_at_brake():
        books.follow_up("shortage")


def _time_its_warning(books: Books, payload: Payload) -> None:
    if payload.life.hook_until is not None and books.now() >= payload.life.hook_until:
        side_tasks.dismiss(books, payload)
    if payload.life.warn_at and warnings.is_far_below(
        payload.size, payload.limits.usable, books.policy.warn_at
    ):
        payloads.update(books, payload, life=attrs.evolve(payload.life, warn_at=None))
    life = payload.life
    if life.state is State.PAUSED:
        _warn_if_awake(books, payload)
        return
    if life.state is State.DOOMED or (state := _next_state(books, payload)) is life.state:
        return
    if state is not State.WARNED:
        payloads.update(books, payload, life=life.moved(state))
        return
    is_in_doubt = payloads.measure(books, payload, exact=True).is_in_doubt
    if not is_in_doubt and _next_state(books, payload) is state:
        _warn(books, payload, life.moved(state), _describe_use(payload))


def rearm(books: Books, payload: Payload) -> None:
    """Let a warned payload be warned again if it grows. A notebook asks for this before each cell."""
    life = payload.life
    share = warnings.next_share(payload.size, payload.limits.usable, books.policy.warn_at)
    if share and life.state in (State.WARNED, State.RELEASED) and life.hook_until is None:
        payloads.update(books, payload, life=life.moved(State.RUNNING, warn_at=share))


def _warn_if_awake(books: Books, payload: Payload) -> None:
    """A paused payload that was thawed for a signal can grow into swap, up to its limit."""
    life, level = payload.life, warnings.threshold(payload.limits.usable, books.policy.warn_at)
    is_told = (life.warned_at or 0) >= (life.paused_at or 0)
    if life.is_awake and not is_told and warnings.has_reached(payload.size, level):
        _warn(books, payload, life, _describe_use(payload))


def _describe_use(payload: Payload) -> str:
    return f"using {format_size(payload.size)} of its {format_size(payload.limits.usable)}"


def _next_state(books: Books, payload: Payload) -> State:
    state, is_over = payload.life.state, payload.life.has_had(books.policy.grace, books.now())
    limit, warn_at = payload.limits.usable, books.policy.warn_at
    if state is State.RUNNING:
        warn_at = payload.life.warn_at or warn_at
    return warnings.next_state(state, payload.size, limit, warn_at, grace_is_over=is_over)


def condemn(books: Books, payload: Payload, cause: Cause) -> None:
    """Kill it now, or after its grace if it asked for a warning. A grace that is under way serves for this too."""
    if not payload.demand.wants_warning:
        payloads.note_largest(books, payload)
        payloads.kill(books, payload, cause)
    elif payload.life.state is State.WARNED:
        payloads.update(books, payload, life=payload.life.doomed(cause, payload.used))
    else:
        _warn(books, payload, payload.life.doomed(cause, payload.used), "about to be evicted")


def _warn(books: Books, payload: Payload, life: Life, text: str) -> None:
    # A frozen payload cannot handle its signal, so a hook leaves it half of the grace.
    hook_seconds = books.policy.grace / (2 if payload.demand.warn_signal else 1)
    cause = life.intent or "own_limit"
    life = life.told(cause, books.now(), hook_seconds if payload.demand.has_hook else None)
    payloads.update(books, payload, life=life, event=f"warned: {text}")
    warning: m.WarningEvent = {
        "event": "warning",
        "reason": "limit" if cause == "own_limit" else "eviction",
        "used": payload.used,
        "limit": payload.limits.usable,
        "hook_seconds": hook_seconds,
        "pids": payload.enclosure.pids(),
        "listeners": list(payload.findings.listeners),
    }
    payloads.notify(books, payload, warning)
    payloads.note_largest(books, payload)
    totals.add_warning(books.totals)
    books.remind("look", LOOK_SECONDS_IN_GRACE / 2, payload)
    books.follow_up("suspension")


def _is_past_its_limit(books: Books, payload: Payload) -> bool:
    """A login that has outlived its job answers for that job's limit too."""
    if payload.enclosure.is_past(payload.limits, books.now()):
        return True
    if not ((job := payload.parent) and job.findings.is_journalled):
        return False
    payloads.measure(books, job)
    return job.enclosure.is_past(job.limits, books.now())


def _enforce_limit(books: Books, payload: Payload) -> None:
    if payload.limits.is_frozen or not _is_past_its_limit(books, payload):
        return
    if parent := payload.parent:  # if that is past its limit too, the kernel would have killed it first
        payloads.measure(books, parent)
        _enforce_limit(books, parent)
    if payload.life.is_ending:
        return
    payloads.note_largest(books, payload)
    culprits = payload.origin.main.pid, *(each["pid"] for each in payload.measured.largest[:1])
    if any(map(books.backend.is_out_of_reach, culprits)):
        if not payload.findings.is_out_of_reach:
            event = "over its limit, but it runs as another user and cannot be killed"
            payloads.update(books, payload, is_out_of_reach=True, event=event)
        return
    payloads.measure(books, payload)
    largest = [] if payload.limits.oom_group else books.backend.largest(payload.enclosure.pids())
    pid = largest[0]["pid"] if largest else None
    is_new = pid is None or pid != payload.findings.killed_pid
    if parent and is_new:
        payloads.update(books, parent, nested_kills=parent.findings.nested_kills + 1)
    if pid is None:
        payloads.kill(books, payload, "own_limit")
        return
    if is_new:
        event, kills = f"process {pid} was killed for the payload's limit", payload.findings.limit_kills + 1
        payloads.update(books, payload, limit_kills=kills, killed_pid=pid, event=event)
    # The kill is repeated, since an earlier manager may have died before it sent the signal.
    books.emit(e.KillOne(payload.enclosure, pid))
