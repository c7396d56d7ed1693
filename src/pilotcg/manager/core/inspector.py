"""The slower checks on a payload: its cgroup files, its largest processes, and whether it is stuck."""

from __future__ import annotations

import attrs

from pilotcg.decide import stalls, thrashing
from pilotcg.decide.life import State
from pilotcg.manager.core import events as e
from pilotcg.manager.core import measuring, payloads
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload

_THREADS_AT_A_TIME = 512  # the rest have their turn at the next inspections
_MOST_FILES = 4096


def inspect(books: Books, payload: Payload) -> None:
    if payload.life.is_ending:
        return
    notes = payload.notes
    notes.inspected_at = books.now()
    payload.measured.trend.append(payload.used)
    check_files(books, payload)
    if payload.used >= 0.9 * (payload.measured.peak or 0):
        payloads.note_largest(books, payload)
    before, notes.history = notes.history.last, _progress(books, payload)
    _count_rereading(payload, before, notes.history.last)
    stall = stalls.diagnose(notes.history, books.policy.stall_after)
    findings = payload.findings
    if findings.is_stalled == bool(stall) and (not stall or stall.is_only_slow >= findings.is_only_slow):
        payloads.update(books, payload)  # to save its profile and its peak
        return
    if stall:
        payloads.update(
            books,
            payload,
            is_stalled=True,
            stall_kind=stall.kind,
            stall_detail=stall.detail,
            is_only_slow=stall.is_only_slow,
            event=f"stalled: {stall.detail}",
        )
    else:
        payloads.update(books, payload, is_stalled=False, event="no longer stalled")
    if not payload.findings.is_only_slow:
        books.follow_up("stall", payload)


def _count_rereading(payload: Payload, before: stalls.Look | None, after: stalls.Look | None) -> None:
    if not (before and before.strain and after and after.strain):
        return
    if reread := thrashing.reread_at_the_limit(before.strain, after.strain):
        files, measured = payload.notes.files, payload.measured
        for path, size in payload.enclosure.files_in_use().items():
            if path in files or len(files) < _MOST_FILES:
                files[path] = max(files.get(path, 0), size)
        measured.reread, measured.files_size = (
            measured.reread + reread,
            max(measured.files_size, sum(files.values())),
        )


def _progress(books: Books, payload: Payload) -> stalls.History:
    notes = payload.notes
    held = (State.WARNED, State.DOOMED, State.PAUSED)
    if any(each.limits.is_frozen or each.life.state in held for each in payload.lineage()):
        return stalls.History()
    threads = notes.threads_to_go or payload.enclosure.thread_ids()
    now_due, notes.threads_to_go = threads[:_THREADS_AT_A_TIME], threads[_THREADS_AT_A_TIME:]
    measuring.time_threads(books, payload, now_due)
    suspects = list(notes.history.blocked_since)[:_THREADS_AT_A_TIME]
    blocked = books.backend.blocked_threads({*suspects, *now_due})
    on_nfs = next((tid for tid, wait in blocked.items() if stalls.waits_for_nfs(wait)), None)
    look = stalls.Look(
        time=notes.inspected_at,
        blocked=blocked,
        nfs=books.backend.nfs_traffic(on_nfs) if on_nfs else {},
        strain=payload.enclosure.strain(),
        share_of_limit=payload.used / payload.limits.usable,
    )
    return stalls.advance(notes.history, look)


def act_on_stall(books: Books, payload: Payload) -> None:
    """Called when a stall begins or ends."""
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
        demand = demand.with_weight(int(weight))
    if limit := changes.get("memory.max"):
        demand = attrs.evolve(demand, users_limit=max(1, int(limit)) if limit.isdigit() else 0)
    if changes:
        payloads.update(books, payload, demand=demand)
