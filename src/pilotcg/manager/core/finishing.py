"""Ends payloads: kills what is left, makes the one journal entry, and frees the booking."""

from __future__ import annotations

import signal
import zlib

from pilotcg.decide import budget, returns
from pilotcg.decide.life import State
from pilotcg.manager.core import arbiter, booking, journalling, payloads, reporting, side_tasks, totals
from pilotcg.manager.core import events as e
from pilotcg.manager.core.books import Books
from pilotcg.manager.core.payload import Payload, Record
from pilotcg.wire.documents import Cause, Report
from pilotcg.wire.report import NOT_THE_JOBS_FAULT, refusal

KILL_PATIENCE = 5.0
_EXIT_HOOKS_SECONDS = 15.0
MOST_JOURNALLED_REFUSALS = 100


def finish(
    books: Books, payload: Payload, code: int | None, killed_by: int | None, salvaged: list[str] | None
) -> None:
    """End a payload, and report to its supervisor. If `salvaged` is None, the report is a draft and the payload stays."""
    _end(books, payload, code, killed_by)
    for child in payload.nested:
        if not child.origin.is_login:
            payloads.kill(books, child, "parent_ended")
    notes = payload.notes
    notes.is_clearing_out, notes.salvaged = True, salvaged
    books.remind("clear out", 0, payload)


def _end(books: Books, payload: Payload, exit_code: int | None, fatal_signal: int | None) -> None:
    if payload.life.state is not State.ENDED:
        payloads.update(books, payload, life=payload.life.ended(books.now(), exit_code, fatal_signal))


def abandon(books: Books, payload: Payload, cause: Cause) -> None:
    """End a payload whose supervisor will not."""
    payloads.kill(books, payload, payload.life.intent or cause)
    finish(books, payload, None, int(signal.SIGKILL), salvaged=[])


def clear_out(books: Books, payload: Payload) -> None:
    notes, with_nested = payload.notes, not payload.logins
    if not notes.is_clearing_out:
        return
    if reporting.must_be_emptied(books, payload) and not payload.enclosure.is_empty(nested=with_nested):
        payloads.send_kill(books, payload, nested=with_nested)
        if (waited := books.now() - (payload.life.ended_at or 0)) < KILL_PATIENCE:
            books.remind("clear out", min(max(waited, 0.002), 0.05), payload)
            return
    if notes.salvaged is not None:
        _close(books, payload)
    elif payload.supervisor:
        notes.is_clearing_out = False
        books.answer(payload.supervisor, {"report": _judge(books, payload)})


def _judge(books: Books, payload: Payload) -> Report:
    payloads.measure(books, payload, exact=bool(payload.measured.usage.tmpfs))  # that may have been removed
    return {**reporting.judge(books, payload), "salvaged": payload.notes.salvaged or []}


def _close(books: Books, payload: Payload) -> None:
    for child in [child for child in payload.nested if child not in payload.logins]:
        _end(books, child, None, int(signal.SIGKILL))
        _close(books, child)
    if (report := journalling.report_of(books, payload.id)) is None:
        booking.note_ended(books, payload, report := _judge(books, payload))
        _record(books, payload, report, lacked_room=report["cause"] == "pool")
    if (notes := payload.notes).is_clearing_out and payload.supervisor:
        journalling.answer(books, payload.supervisor, {"report": report})
    notes.is_clearing_out = False
    retire(books, payload)


def retire(books: Books, payload: Payload) -> None:
    """Remove a payload that has its entry. A login keeps its job's limit and booking for as long as it lasts."""
    _end(books, payload, None, int(signal.SIGKILL))
    side_tasks.end(books, payload)
    payloads.update(books, payload, is_journalled=True)
    for each in payload.lineage():
        if each.findings.is_journalled and not each.nested:
            payloads.measure(books, each)
            payloads.remove(books, each)


def after_removal(books: Books, effect: e.Remove, is_gone: bool) -> None:
    payload = effect.payload
    if not is_gone:
        books.remains.append(effect.enclosure)
        if payload and reporting.must_be_emptied(books, payload):
            books.emit(e.Kill(effect.enclosure))
    if payload is None:
        return
    if payload.parent is None:
        books.left_behind.note_ended(payload.demand.name, payload.used)
    if payload.used >= budget.STEP or not books.payloads:
        arbiter.tend(books)
    else:
        arbiter.rebudget(books, survey=False)
    _lift_bars(books)  # before the startd reports that the slot is free


def record_refusal(books: Books, record: Record, reason: str, *, lacked_room: bool = False) -> Report:
    report = refusal(record.demand.name, books.plan["mode"], record.demand.request, reason)
    report["id"], report["job_id"] = record.origin.id, record.demand.job_id
    if record.origin.id in books.entries:
        return report
    # A pilot may ask for room every second. Were each refusal an entry, they would push the real ones out.
    kind = zlib.crc32(ascii((record.demand.name, record.demand.request, record.demand.job_id)).encode())
    if isinstance(record, Payload):
        _record(books, record, report, lacked_room)
    elif kind in books.journalled_refusals or len(books.journalled_refusals) >= MOST_JOURNALLED_REFUSALS:
        _count(books, record, report, lacked_room)
    else:
        books.journalled_refusals.append(kind)
        _record(books, record, report, lacked_room)
    return report


def _record(books: Books, record: Record, report: Report, lacked_room: bool) -> None:
    name, outcome, cause = record.demand.name, report["outcome"], report["cause"]
    if outcome == "exited":
        payloads.note(books, record, f"exited with {report['exit_code']}")
    else:
        payloads.note(books, record, text := f"{outcome}: {report['message']}")
        books.announce(text, name)
    if cause or outcome == "refused":
        event = {"evicted": "eviction", "refused": "refusal"}.get(outcome, "kill")
        peak = report["memory"]["peak"]
        books.audit(event, payload=name, job_id=record.demand.job_id, outcome=outcome, cause=cause, peak=peak)
    entry = reporting.journal_entry(books, record, report)
    journalling.append(books, record.origin, entry)
    _count(books, record, report, lacked_room)


def _count(books: Books, record: Record, report: Report, lacked_room: bool) -> None:
    demand, is_nested = record.demand, record.origin.parent_id is not None
    totals.add_report(books.totals, report, is_nested=is_nested)
    books.has_unsaved_totals = True
    if demand.job_id and (outcome := report["outcome"]) in NOT_THE_JOBS_FAULT and not is_nested:
        peak, request = report["memory"]["peak"] or 0, demand.job_request or demand.request
        job = returns.SentBack(demand.job_id, outcome, books.now(), peak, request, demand.claim, lacked_room)
        books.bar([*books.sent_back, job][-returns.MOST_REMEMBERED :])


def _lift_bars(books: Books) -> None:
    """Once lifted, a bar stays lifted.

    Otherwise it would follow the pool's use, and each change would cost a collector update.
    """
    if books.sent_back:
        now, used, below = books.now(), books.backend.pool_used(), books.policy.warn_at
        barred = [job for job in books.sent_back if returns.is_barred(job, now, books.budget, below, used)]
        if barred != books.sent_back:
            books.bar(barred)


def tend(books: Books) -> None:
    """Once a second, deal with lost supervisors, processes that will not die, and bars that can be lifted."""
    for payload in list(books.payloads.values()):
        if not (payload.supervisor and payload.supervisor.is_open):
            check_supervisor(books, payload)
        if payload.life.state is State.KILLED:
            payloads.send_kill(books, payload)
            if books.now() > payload.life.ending_since + KILL_PATIENCE:
                payloads.notify(books, payload, {"event": "give_up"})
    while books.remains:
        books.emit(e.Remove(books.remains.pop()))
    _lift_bars(books)


def check_supervisor(books: Books, payload: Payload) -> None:
    if payload.findings.is_journalled or books.backend.is_alive(payload.origin.supervisor):
        return
    is_shutting_down = books.sentinel is not None and not books.backend.is_alive(books.sentinel)
    is_pilots_doing = books.is_stopping or is_shutting_down or books.pilot_has_gone()
    if is_pilots_doing or not payload.origin.is_in_place:
        abandon(books, payload, "pilot_stopped" if is_pilots_doing else "supervisor_lost")
    elif (gone_since := (notes := payload.notes).gone_since) is None:
        notes.gone_since = books.now()
    elif books.now() > gone_since + _EXIT_HOOKS_SECONDS and payload.life.state is not State.ENDED:
        payloads.update(books, payload, life=payload.life.ended(gone_since, None, None))
        finish(books, payload, None, None, salvaged=[])
