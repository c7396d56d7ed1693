"""Ends payloads: kills what is left, makes the one journal entry, and frees the booking."""

from __future__ import annotations

import signal
import zlib

from pilotcg.decide import budget, returns
from pilotcg.decide.life import State
from pilotcg.manager.core import arbiter, booking, changes, journalling, reporting, side_tasks
from pilotcg.manager.core import events as e
from pilotcg.manager.core.payload import Payload, Record
from pilotcg.manager.core.state import ManagerState
from pilotcg.wire import sums
from pilotcg.wire.documents import Cause, Report
from pilotcg.wire.report import NOT_THE_JOBS_FAULT, refusal

KILL_PATIENCE = 5.0
_STATUS_SECONDS = 600.0  # the startd says how an observed job ended only after its output's transfer
MOST_JOURNALLED_REFUSALS = 100


def finish(
    state: ManagerState, payload: Payload, code: int | None, killed_by: int | None, salvaged: list[str] | None
) -> None:
    """End a payload, and report to its supervisor. If `salvaged` is None, the report is a draft and the payload stays."""
    _end(state, payload, code, killed_by)
    for child in payload.nested:
        if not child.origin.is_login:
            changes.kill(state, child, "parent_ended")
    transient = payload.transient
    transient.is_clearing_out, transient.salvaged = True, salvaged
    state.remind("clear out", 0, payload)


def _end(state: ManagerState, payload: Payload, exit_code: int | None, fatal_signal: int | None) -> None:
    if payload.life.state is not State.ENDED:
        life = payload.life.ended(payload.transient.gone_since or state.now(), exit_code, fatal_signal)
        changes.update(state, payload, life=life)


def abandon(state: ManagerState, payload: Payload, cause: Cause) -> None:
    """End a payload whose supervisor will not."""
    changes.kill(state, payload, payload.life.intent or cause)
    finish(state, payload, None, int(signal.SIGKILL), salvaged=[])


def clear_out(state: ManagerState, payload: Payload) -> None:
    transient, with_nested = payload.transient, not payload.logins
    if not transient.is_clearing_out:
        return
    if reporting.must_be_emptied(state, payload) and not payload.group.is_empty(nested=with_nested):
        changes.send_kill(state, payload, nested=with_nested)
        if (waited := state.now() - (payload.life.ended_at or 0)) < KILL_PATIENCE:
            state.remind("clear out", min(max(waited, 0.002), 0.05), payload)
            return
    if transient.salvaged is not None:
        _close(state, payload)
    elif payload.supervisor:
        transient.is_clearing_out = False
        state.answer(payload.supervisor, {"report": _judge(state, payload)})


def _judge(state: ManagerState, payload: Payload) -> Report:
    changes.measure(state, payload, exact=bool(payload.measured.usage.tmpfs))  # that may have been removed
    return {**reporting.judge(state, payload), "salvaged": payload.transient.salvaged or []}


def _close(state: ManagerState, payload: Payload) -> None:
    for child in [child for child in payload.nested if child not in payload.logins]:
        _end(state, child, None, int(signal.SIGKILL))
        _close(state, child)
    if (report := journalling.report_of(state, payload.id)) is None:
        booking.note_ended(state, payload, report := _judge(state, payload))
        _record(state, payload, report, lacked_room=report["cause"] == "pool")
    if (transient := payload.transient).is_clearing_out and payload.supervisor:
        journalling.answer(state, payload.supervisor, {"report": report})
    transient.is_clearing_out = False
    retire(state, payload)


def retire(state: ManagerState, payload: Payload) -> None:
    """Remove a payload that has its entry. A login keeps its job's limit and booking for as long as it lasts."""
    _end(state, payload, None, int(signal.SIGKILL))
    side_tasks.end(state, payload)
    changes.update(state, payload, is_journalled=True)
    for each in payload.lineage():
        if each.facts.is_journalled and not each.nested:
            changes.measure(state, each)
            changes.remove(state, each)


def after_removal(state: ManagerState, effect: e.Remove, is_gone: bool) -> None:
    payload = effect.payload
    if not is_gone:
        state.remains.append(effect.group)
        if payload and reporting.must_be_emptied(state, payload):
            state.emit(e.Kill(effect.group))
    if payload is None:
        return
    if payload.parent is None:
        state.left_behind.note_ended(payload.demand.name, payload.used)
    if payload.used >= budget.STEP or not state.payloads:
        arbiter.recount(state)
    else:
        arbiter.rebudget(state, measure=False)
    _lift_bars(state)  # before the startd reports that the slot is free


def record_refusal(state: ManagerState, record: Record, reason: str, *, lacked_room: bool = False) -> Report:
    report = refusal(record.demand.name, state.plan["mode"], record.demand.request, reason)
    report["id"], report["job_id"] = record.origin.id, record.demand.job_id
    if record.origin.id in state.entries:
        return report
    # A pilot may ask for room every second. Were each refusal an entry, they would push the real ones out.
    kind = zlib.crc32(ascii((record.demand.name, record.demand.request, record.demand.job_id)).encode())
    if isinstance(record, Payload):
        _record(state, record, report, lacked_room)
    elif kind in state.journalled_refusals or len(state.journalled_refusals) >= MOST_JOURNALLED_REFUSALS:
        _count(state, record, report, lacked_room)
    else:
        state.journalled_refusals.append(kind)
        _record(state, record, report, lacked_room)
    return report


def _record(state: ManagerState, record: Record, report: Report, lacked_room: bool) -> None:
    name, outcome, cause = record.demand.name, report["outcome"], report["cause"]
    if outcome == "exited":
        changes.note(state, record, f"exited with {report['exit_code']}")
    else:
        changes.note(state, record, text := f"{outcome}: {report['message']}")
        state.announce(text, name)
    if cause or outcome == "refused":
        event = {"evicted": "eviction", "refused": "refusal"}.get(outcome, "kill")
        peak = report["memory"]["peak"]
        state.audit(event, payload=name, job_id=record.demand.job_id, outcome=outcome, cause=cause, peak=peak)
    entry = reporting.journal_entry(state, record, report)
    journalling.append(state, record.origin, entry)
    _count(state, record, report, lacked_room)


def _count(state: ManagerState, record: Record, report: Report, lacked_room: bool) -> None:
    demand, is_nested = record.demand, record.origin.parent_id is not None
    sums.add_report(state.totals, report, is_nested=is_nested)
    state.has_unsaved_totals = True
    if demand.job_id and (outcome := report["outcome"]) in NOT_THE_JOBS_FAULT and not is_nested:
        peak, request = report["memory"]["peak"] or 0, demand.job_request or demand.request
        job = returns.SentBack(demand.job_id, outcome, state.now(), peak, request, demand.claim, lacked_room)
        state.bar([*state.sent_back, job][-returns.MOST_REMEMBERED :])


def _lift_bars(state: ManagerState) -> None:
    """Once lifted, a bar stays lifted.

    Otherwise it would follow the pool's use, and each change would cost a collector update.
    """
    if state.sent_back:
        now, used, below = state.now(), state.backend.pool_used(), state.policy.warn_at
        barred = [job for job in state.sent_back if returns.is_barred(job, now, state.budget, below, used)]
        if barred != state.sent_back:
            state.bar(barred)


def check_endings(state: ManagerState) -> None:
    """Once a second, deal with lost supervisors, processes that will not die, and bars that can be lifted."""
    for payload in list(state.payloads.values()):
        if not (payload.supervisor and payload.supervisor.is_open):
            check_supervisor(state, payload)
        if payload.life.state is State.KILLED:
            changes.send_kill(state, payload)
            if state.now() > payload.life.ending_since + KILL_PATIENCE:
                changes.notify(state, payload, {"event": "give_up"})
    while state.remains:
        state.emit(e.Remove(state.remains.pop()))
    _lift_bars(state)


def check_supervisor(state: ManagerState, payload: Payload) -> None:
    if payload.facts.is_journalled or state.backend.is_alive(payload.origin.supervisor):
        return
    is_shutting_down = state.sentinel is not None and not state.backend.is_alive(state.sentinel)
    is_pilots_doing = state.is_stopping or is_shutting_down or state.pilot_has_gone()
    if (is_pilots_doing and payload.transient.gone_since is None) or not payload.origin.is_in_place:
        abandon(state, payload, "pilot_stopped" if is_pilots_doing else "supervisor_lost")
    elif (gone_since := (transient := payload.transient).gone_since) is None:
        transient.gone_since = state.now()
        state.scheduler.release(payload.id, 0, None)
    elif is_pilots_doing or state.now() > gone_since + _STATUS_SECONDS:
        finish(state, payload, None, None, salvaged=[])
