"""The slower checks on a payload: its cgroup files, its largest processes, and whether it is stuck."""

from __future__ import annotations

import time

import attrs

from pilotcg.decide import stalls
from pilotcg.decide.life import State
from pilotcg.linux import mounts, proc
from pilotcg.manager.context import Context
from pilotcg.manager.observer import Observer
from pilotcg.manager.payload import Payload
from pilotcg.manager.payloads import Payloads
from pilotcg.manager.supervisors import Supervisors

_THREADS_AT_A_TIME = 512  # the rest have their turn at the next inspections
_SHARE_OF_TIME = 0.1


@attrs.define
class _Notes:
    inspected_at: float = 0.0
    cost: float = 0.0
    history: stalls.History = attrs.field(factory=stalls.History)
    threads_to_go: list[int] = attrs.field(factory=list)


class Inspector:
    def __init__(
        self, context: Context, payloads: Payloads, supervisors: Supervisors, observer: Observer
    ) -> None:
        self._context, self._payloads, self._supervisors = context, payloads, supervisors
        self._observer = observer
        self._notes: dict[str, _Notes] = {}
        payloads.on_arrival.append(lambda payload: self._notes.setdefault(payload.id, _Notes()))
        payloads.on_departure.append(lambda payload: self._notes.pop(payload.id))
        payloads.on_write.append(self.check_files)

    def last_time(self, payload: Payload) -> float:
        return self._notes[payload.id].inspected_at

    def suspects(self, payload: Payload) -> bool:
        notes = self._notes[payload.id]
        return notes.history.is_suspect or bool(notes.threads_to_go) or payload.findings.is_stalled

    def inspect_if_due(self, payload: Payload, interval: float) -> None:
        notes, now, start = self._notes[payload.id], self._context.now(), time.thread_time()
        if now - notes.inspected_at < max(interval, notes.cost / _SHARE_OF_TIME):
            return
        notes.inspected_at = now
        payload.measured.trend.append(payload.used)
        self.check_files(payload)
        if payload.used >= 0.9 * (payload.measured.peak or 0):
            payload.measured.note_largest(payload.enclosure.pids())
        self._check_progress(payload, notes)
        self._payloads.save(payload)  # for its profile and its peak
        notes.cost = time.thread_time() - start

    def check_files(self, payload: Payload) -> None:
        """Undo tampering, and follow what the user wrote to the files in user_writable."""
        if payload.life.is_ending:
            return
        for file in payload.enclosure.repair():
            if file not in payload.findings.tampered:
                findings = attrs.evolve(payload.findings, tampered=(*payload.findings.tampered, file))
                event = f"its {file} was tampered with, and has been put back"
                self._payloads.update(payload, findings=findings, event=event)
        self.follow_users_changes(payload)

    def follow_users_changes(self, payload: Payload) -> None:
        changes, demand = payload.enclosure.users_changes(), payload.demand
        if weight := changes.get("cpu.weight"):
            demand = attrs.evolve(demand, weight=int(weight))
        if limit := changes.get("memory.max"):
            demand = attrs.evolve(demand, users_limit=max(1, int(limit)) if limit.isdigit() else 0)
        if changes:
            self._payloads.update(payload, demand=demand)

    def _check_progress(self, payload: Payload, notes: _Notes) -> None:
        if payload.limits.is_frozen or payload.life.state in (State.WARNED, State.DOOMED, State.PAUSED):
            notes.history = stalls.History()
        else:
            threads = notes.threads_to_go or payload.enclosure.thread_ids()
            now_due, notes.threads_to_go = threads[:_THREADS_AT_A_TIME], threads[_THREADS_AT_A_TIME:]
            suspects = list(notes.history.blocked_since)[:_THREADS_AT_A_TIME]
            blocked = {tid: wait for tid in {*suspects, *now_due} if (wait := proc.blocked_thread(tid))}
            on_nfs = next((tid for tid, wait in blocked.items() if stalls.waits_for_nfs(wait)), None)
            look = stalls.Look(
                time=notes.inspected_at,
                blocked=blocked,
                nfs=mounts.nfs_traffic(on_nfs) if on_nfs else {},
                major_faults=payload.measured.usage.major_faults,
                refaults=payload.measured.usage.refaults,
                share_of_limit=payload.used / payload.limits.usable,
                pressure=payload.enclosure.pressure(),
            )
            notes.history = stalls.advance(notes.history, look)
        self._set_stall(payload, stalls.diagnose(notes.history, self._context.policy.stall_after))

    def _set_stall(self, payload: Payload, stall: stalls.Stall | None) -> None:
        if payload.findings.is_stalled == (stall is not None):
            return
        findings = attrs.evolve(payload.findings, is_stalled=stall is not None)
        if stall:
            findings = attrs.evolve(findings, stall_kind=stall.kind, stall_detail=stall.detail)
        event = f"stalled: {stall.detail}" if stall else "no longer stalled"
        self._payloads.update(payload, findings=findings, event=event)
        if self._context.policy.observe:  # a job's ad is left alone too, since a hold may hang on it
            if stall and self._context.policy.stall_action == "kill":
                self._observer.note(payload, "stalled")
            return
        self._supervisors.notify(
            payload, {"event": "stall", "stalled": findings.is_stalled, "detail": findings.stall_detail}
        )
        if stall and self._context.policy.stall_action == "kill":
            self._payloads.kill(payload, "stall")
