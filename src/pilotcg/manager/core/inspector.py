"""The slower checks on a payload: its cgroup files, its largest processes, and whether it is stuck."""

from __future__ import annotations

import attrs

from pilotcg.decide import stalls
from pilotcg.decide.life import State
from pilotcg.manager.core import booking, payloads
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_THREADS_AT_A_TIME = 512  # the rest have their turn at the next inspections


def inspect(books: Books, payload: Payload) -> None:
    if payload.life.is_ending:
        return
    notes = payload.notes
    notes.inspected_at = books.now()
    payload.measured.trend.append(payload.used)
    check_files(books, payload)
    if payload.used >= 0.9 * (payload.measured.peak or 0):
        payloads.note_largest(books, payload)
    notes.history = _progress(books, payload)
    stall = stalls.diagnose(notes.history, books.policy.stall_after)
    if payload.findings.is_stalled == (stall is not None):
        payloads.update(books, payload)  # to save its profile and its peak
        return
    if stall:
        kind, detail, event = stall.kind, stall.detail, f"stalled: {stall.detail}"
        payloads.update(books, payload, is_stalled=True, stall_kind=kind, stall_detail=detail, event=event)
    else:
        payloads.update(books, payload, is_stalled=False, event="no longer stalled")
    books.follow_up("stall", payload)


def _progress(books: Books, payload: Payload) -> stalls.History:
    notes, usage = payload.notes, payload.measured.usage
    held = (State.WARNED, State.DOOMED, State.PAUSED)
    if any(each.limits.is_frozen or each.life.state in held for each in payload.lineage()):
        return stalls.History()
    threads = notes.threads_to_go or payload.enclosure.thread_ids()
    now_due, notes.threads_to_go = threads[:_THREADS_AT_A_TIME], threads[_THREADS_AT_A_TIME:]
    booking.time_threads(books, payload, now_due)
    suspects = list(notes.history.blocked_since)[:_THREADS_AT_A_TIME]
    blocked = books.backend.blocked_threads({*suspects, *now_due})
    on_nfs = next((tid for tid, wait in blocked.items() if stalls.waits_for_nfs(wait)), None)
    look = stalls.Look(
        time=notes.inspected_at,
        blocked=blocked,
        nfs=books.backend.nfs_traffic(on_nfs) if on_nfs else {},
        major_faults=usage.major_faults,
        refaults=usage.refaults,
        share_of_limit=payload.used / payload.limits.usable,
        pressure=payload.enclosure.pressure(),
    )
    return stalls.advance(notes.history, look)


def act_on_stall(books: Books, payload: Payload) -> None:
    """When a stall begins or ends."""
    is_stalled, detail = payload.findings.is_stalled, payload.findings.stall_detail
    payloads.notify(books, payload, {"event": "stall", "stalled": is_stalled, "detail": detail})
    if is_stalled and books.policy.stall_action == "kill":
        payloads.kill(books, payload, "stall")


def check_files(books: Books, payload: Payload) -> None:
    """Undo tampering, and follow what the user wrote to the files in user_writable."""
    if not payload.life.is_ending:
        books.emit(e.Repair(payload))
        follow_users_changes(books, payload)


def after_repair(books: Books, effect: e.Repair, files: list[str]) -> None:
    payload = effect.payload
    for file in files:
        if file not in payload.findings.tampered and payload.id in books.payloads:
            event = f"its {file} was tampered with, and has been put back"
            payloads.update(books, payload, tampered=(*payload.findings.tampered, file), event=event)


def follow_users_changes(books: Books, payload: Payload) -> None:
    changes, demand = payload.enclosure.users_changes(), payload.demand
    if weight := changes.get("cpu.weight"):
        demand = attrs.evolve(demand, weight=int(weight))
    if limit := changes.get("memory.max"):
        demand = attrs.evolve(demand, users_limit=max(1, int(limit)) if limit.isdigit() else 0)
    if changes:
        payloads.update(books, payload, demand=demand)
