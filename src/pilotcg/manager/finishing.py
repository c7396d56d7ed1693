"""Ends payloads: kills what is left, writes the one journal entry, and frees the booking."""

from __future__ import annotations

import collections
import signal

import attrs

from pilotcg.decide import returns
from pilotcg.decide.life import State
from pilotcg.manager import reporting
from pilotcg.manager.booking import Booking
from pilotcg.manager.context import Context
from pilotcg.manager.payload import Payload, Record
from pilotcg.manager.payloads import Payloads, note
from pilotcg.manager.supervisors import Supervisors
from pilotcg.serving.server import Caller
from pilotcg.wire import journal
from pilotcg.wire.documents import Cause, Report
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, NOT_THE_JOBS_FAULT, refusal

KILL_PATIENCE = 5.0
_REMEMBERED_REPORTS = 256


class Finishing:
    def __init__(
        self, context: Context, payloads: Payloads, supervisors: Supervisors, booking: Booking
    ) -> None:
        self._booking = booking
        self._context, self._payloads, self._supervisors = context, payloads, supervisors
        # So that a supervisor which asks again, after a manager died, gets the same answer.
        self.reports: collections.OrderedDict[str, Report] = collections.OrderedDict()
        # For each payload that is being cleared out: who awaits its report, and what was salvaged.
        self._clearing: dict[str, tuple[Caller | None, list[str] | None]] = {}
        # A dying process closes its descriptors a moment before it shows as dead.
        supervisors.on_hang_up = lambda payload: context.timers.after(
            0.02, lambda: self._check_supervisor(payload)
        )

    def recall(self) -> None:
        for entry in journal.last_entries(self._context.journal.path):
            self._remember(entry["report"])

    def _remember(self, report: Report) -> None:
        self.reports[report["id"] or ""] = report
        if len(self.reports) > _REMEMBERED_REPORTS:
            self.reports.popitem(last=False)

    def finish(
        self,
        payload: Payload,
        exit_code: int | None,
        fatal_signal: int | None,
        caller: Caller | None = None,
        salvaged: list[str] | None = None,
    ) -> None:
        """Answer `caller` with the report. While `salvaged` is None it is a draft, and the payload stays."""
        self._end(payload, exit_code, fatal_signal)
        for child in payload.nested:
            if not child.origin.is_login:
                self._payloads.kill(child, "parent_ended")
        if payload.id not in self._clearing:
            self._context.timers.after(0, lambda: self._clear_out(payload, pause=0.002))
        self._clearing[payload.id] = caller, salvaged

    def _end(self, payload: Payload, exit_code: int | None, fatal_signal: int | None) -> None:
        if payload.life.state is not State.ENDED:
            self._payloads.update(
                payload, life=payload.life.ended(self._context.now(), exit_code, fatal_signal)
            )

    def abandon(self, payload: Payload, cause: Cause) -> None:
        """End a payload whose supervisor will not."""
        self._payloads.kill(payload, payload.life.intent or cause)
        self.finish(payload, None, int(signal.SIGKILL), salvaged=[])

    def _clear_out(self, payload: Payload, pause: float) -> None:
        if payload.id not in self._payloads:
            return
        may_kill = payload.life.killed_at is not None or not self._context.policy.observe
        if may_kill and not payload.enclosure.is_empty(nested=not payload.logins):
            payload.enclosure.kill(nested=not payload.logins)
            if self._context.now() < payload.life.ending_since + KILL_PATIENCE:
                self._context.timers.after(pause, lambda: self._clear_out(payload, min(pause * 2, 0.05)))
                return
        report = self._judge(payload)
        caller, salvaged = self._clearing[payload.id]
        if salvaged is not None:
            report["salvaged"] = salvaged
            self._close(payload, report)
            return
        del self._clearing[payload.id]
        if caller:
            caller.reply({"report": report})

    def _judge(self, payload: Payload) -> Report:
        self._payloads.measure(payload)
        return reporting.judge(self._context, payload)

    def _close(self, payload: Payload, report: Report) -> None:
        """A login keeps its job's limit and booking for as long as it lasts."""
        for child in [child for child in payload.nested if child not in payload.logins]:
            self._end(child, None, int(signal.SIGKILL))
            self._close(child, self._judge(child))
        if payload.id not in self.reports:
            self._booking.note_ended(payload, report)
        self._record(payload, report, lacked_room=report["cause"] == "pool")
        if not payload.nested:
            self._payloads.remove(payload)
            self._lift_bars()  # before the startd reports that the slot is free
            parent = payload.parent
            if parent and parent.findings.is_journalled and not parent.nested:
                self._payloads.measure(parent)
                self._payloads.remove(parent)
        else:
            self._payloads.update(payload, findings=attrs.evolve(payload.findings, is_journalled=True))
        caller, _ = self._clearing.pop(payload.id, (None, None))
        if caller:
            caller.reply({"report": self.reports.get(payload.id, report)})

    def record_refusal(self, record: Record, reason: str, *, lacked_room: bool = False) -> Report:
        report = refusal(record.demand.name, self._context.plan["mode"], record.demand.request, reason)
        report["id"], report["job_id"] = record.origin.id, record.demand.job_id
        self._record(record, report, lacked_room)
        return report

    def _record(self, record: Record, report: Report, lacked_room: bool) -> None:
        """Journal the report, unless an earlier manager has."""
        if record.origin.id in self.reports or record.findings.is_journalled:
            return
        context, totals, outcome = self._context, self._context.totals, report["outcome"]
        if outcome == "exited":
            note(record, f"exited with {report['exit_code']}")
        else:
            note(record, text := f"{outcome}: {report['message']}")
            context.announce(text, record.demand.name)
        if report["cause"] or outcome == "refused":
            event = {"evicted": "eviction", "refused": "refusal"}.get(outcome, "kill")
            context.audit(
                event,
                payload=record.demand.name,
                outcome=outcome,
                cause=report["cause"],
                peak=report["memory"]["peak"],
            )
        self._remember(report)
        context.journal.append(reporting.journal_entry(context, self._booking.budget(), record, report))
        totals["outcomes"][outcome] = totals["outcomes"].get(outcome, 0) + 1
        if record.origin.parent_id is None:
            totals["cpu_seconds"] += report["cpu_seconds"] or 0
            if outcome == "exited" or report["checkpointed"]:
                totals["cpu_seconds_finished"] += report["cpu_seconds"] or 0
            elif outcome in LOST_TO_A_SHORTAGE:
                totals["cpu_seconds_lost"] += report["cpu_seconds"] or 0
            self._note_sent_back(record, report, lacked_room)
        context.save()

    def _note_sent_back(self, record: Record, report: Report, lacked_room: bool) -> None:
        context, demand = self._context, record.demand
        if demand.job_id and report["outcome"] in NOT_THE_JOBS_FAULT:
            peak = report["memory"]["peak"] or 0
            job = returns.SentBack(
                demand.job_id,
                report["outcome"],
                context.now(),
                peak,
                demand.job_request or demand.request,
                demand.claim,
                lacked_room,
            )
            context.sent_back = [*context.sent_back, job][-returns.MOST_REMEMBERED :]

    def _lift_bars(self) -> None:
        """For good: a bar that came and went with the pool's use would keep the collector busy."""
        context = self._context
        if context.sent_back:
            now, budget, used = context.now(), self._payloads.budget, context.backend.pool_used()
            barred = [
                job
                for job in context.sent_back
                if returns.is_barred(job, now, budget, context.policy.warn_at, used)
            ]
            if barred != context.sent_back:
                context.sent_back = barred
                context.save()
                context.changed()

    def tend(self) -> None:
        """Once a second: lost supervisors, processes that will not die, and what ended payloads left."""
        for payload in list(self._payloads.values()):
            if not self._supervisors.is_connected(payload):
                self._check_supervisor(payload)
            if payload.life.state is State.KILLED:
                payload.enclosure.kill()
                if self._context.now() > payload.life.ending_since + KILL_PATIENCE:
                    self._supervisors.notify(payload, {"event": "give_up"})
        self._payloads.clear_remains()
        self._lift_bars()

    def _check_supervisor(self, payload: Payload) -> None:
        if (
            payload.id in self._payloads
            and not payload.findings.is_journalled
            and not self._context.backend.is_alive(payload.origin.supervisor)
        ):
            self.abandon(payload, "pilot_stopped" if self._context.pilot_is_ending() else "supervisor_lost")
