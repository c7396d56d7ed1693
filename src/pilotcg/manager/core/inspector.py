"""The slower checks on a payload: its cgroup files, its largest processes, and whether it is stuck."""

from __future__ import annotations

import attrs

from pilotcg.decide import stalls, thrashing
from pilotcg.decide.life import State
from pilotcg.manager.core import changes, measuring
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload
from pilotcg.manager.core.state import ManagerState

_THREADS_AT_A_TIME = 512  # the rest have their turn at the next inspections
_MOST_FILES = 4096


def check_threads(state: ManagerState, payload: Payload) -> None:
    if payload.life.is_ending:
        return
    transient = payload.transient
    transient.inspected_at = state.now()
    payload.measured.trend.append(payload.used)
    check_files(state, payload)
    if payload.used >= 0.9 * (payload.measured.peak or 0):
        changes.note_largest(state, payload)
    before, transient.history = transient.history.last, _progress(state, payload)
    _count_rereading(payload, before, transient.history.last)
    stall = stalls.diagnose(transient.history, state.policy.stall_after)
    facts = payload.facts
    if facts.is_stalled == bool(stall) and (not stall or stall.is_only_slow >= facts.is_only_slow):
        changes.update(state, payload)  # to save its profile and its peak
        return
    if stall:
        changes.update(
            state,
            payload,
            is_stalled=True,
            stall_kind=stall.kind,
            stall_detail=stall.detail,
            is_only_slow=stall.is_only_slow,
            event=f"stalled: {stall.detail}",
        )
    else:
        changes.update(state, payload, is_stalled=False, event="no longer stalled")
    if not payload.facts.is_only_slow:
        state.follow_up("stall", payload)


def _count_rereading(payload: Payload, before: stalls.Look | None, after: stalls.Look | None) -> None:
    if not (before and before.strain and after and after.strain):
        return
    if reread := thrashing.reread_at_the_limit(before.strain, after.strain):
        files, measured = payload.transient.files, payload.measured
        for path, size in payload.group.files_in_use().items():
            if path in files or len(files) < _MOST_FILES:
                files[path] = max(files.get(path, 0), size)
        measured.reread += reread
        measured.files_size = max(measured.files_size, sum(files.values()))


def _progress(state: ManagerState, payload: Payload) -> stalls.History:
    transient = payload.transient
    held = (State.WARNED, State.DOOMED, State.PAUSED)
    if any(each.limits.is_frozen or each.life.state in held for each in payload.lineage()):
        return stalls.History()
    threads = transient.threads_to_go or payload.group.thread_ids()
    now_due, transient.threads_to_go = threads[:_THREADS_AT_A_TIME], threads[_THREADS_AT_A_TIME:]
    measuring.time_threads(state, payload, now_due)
    suspects = list(transient.history.blocked_since)[:_THREADS_AT_A_TIME]
    blocked = state.backend.blocked_threads({*suspects, *now_due})
    on_nfs = next((tid for tid, wait in blocked.items() if stalls.waits_for_nfs(wait)), None)
    look = stalls.Look(
        time=transient.inspected_at,
        blocked=blocked,
        nfs=state.backend.nfs_traffic(on_nfs) if on_nfs else {},
        strain=payload.group.strain(),
        share_of_limit=payload.used / payload.limits.usable,
    )
    return stalls.advance(transient.history, look)


def act_on_stall(state: ManagerState, payload: Payload) -> None:
    """Called when a stall begins or ends."""
    is_stalled, detail = payload.facts.is_stalled, payload.facts.stall_detail
    changes.notify(state, payload, {"event": "stall", "stalled": is_stalled, "detail": detail})
    if is_stalled and state.policy.stall_action == "kill":
        changes.kill(state, payload, "stall")


def check_files(state: ManagerState, payload: Payload) -> None:
    """Undo tampering, and follow what the user wrote to the files in user_writable."""
    if not payload.life.is_ending:
        state.emit(e.Repair(payload))
        follow_users_changes(state, payload)


def after_repair(state: ManagerState, effect: e.Repair, files: list[str]) -> None:
    payload = effect.payload
    for file in files:
        if file not in payload.facts.tampered and payload.id in state.payloads:
            event = f"its {file} was tampered with, and has been put back"
            changes.update(state, payload, tampered=(*payload.facts.tampered, file), event=event)


def follow_users_changes(state: ManagerState, payload: Payload) -> None:
    written, demand = payload.group.users_changes(), payload.demand
    if weight := written.get("cpu.weight"):
        demand = demand.with_weight(int(weight))
    if limit := written.get("memory.max"):
        demand = attrs.evolve(demand, users_limit=max(1, int(limit)) if limit.isdigit() else 0)
    if written:
        changes.update(state, payload, demand=demand)
