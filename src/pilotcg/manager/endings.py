"""Ends payloads: kills what is left, writes the one journal entry, and frees the booking."""

from __future__ import annotations

import collections
import signal
import time

from pilotcg import journal
from pilotcg.manager import reporting
from pilotcg.manager.payload import Payload
from pilotcg.manager.pilot import Pilot
from pilotcg.protocol import Message
from pilotcg.report import LOST_TO_A_SHORTAGE, NOT_THE_JOBS_FAULT, refusal
from pilotcg.serving.server import Client

KILL_PATIENCE = 5.0
_REMEMBERED_REPORTS = 256


class Endings:
    def __init__(self, pilot: Pilot) -> None:
        self._pilot = pilot
        # So that a supervisor which asks again, after a manager died, gets the same answer.
        self.reports: collections.OrderedDict[str, Message] = collections.OrderedDict()
        self._requests: dict[str, tuple[Client | None, list[str] | None]] = {}

    def recall(self) -> None:
        for entry in journal.last_entries(self._pilot.journal.path):
            self._remember(entry["report"])

    def _remember(self, report: Message) -> None:
        self.reports[report["id"]] = report
        if len(self.reports) > _REMEMBERED_REPORTS:
            self.reports.popitem(last=False)

    def kill(self, payload: Payload, cause: str) -> None:
        """The intent is saved first, so that a successor knows why it died."""
        self._record_intent(payload.family(), cause)
        payload.enclosure.kill()

    def _record_intent(self, payloads: list[Payload], cause: str) -> None:
        for payload in payloads:
            if not payload.is_ending:
                payload.intent, payload.killed_at = cause, time.monotonic()
                self._pilot.save(payload)

    def finish(
        self,
        payload: Payload,
        exit_code: int | None,
        fatal_signal: int | None,
        client: Client | None = None,
        salvaged: list[str] | None = None,
    ) -> None:
        """Answer `client` with the report. While `salvaged` is None it is a draft, and the payload stays."""
        if payload.ended is None:
            payload.ended, payload.exit_code, payload.signal = time.monotonic(), exit_code, fatal_signal
            self._pilot.save(payload)
            self._record_intent(payload.family(), "parent_ended")
        self._requests[payload.id] = client, salvaged
        if not payload.is_being_cleared:
            payload.is_being_cleared = True
            self._pilot.loop.after(0, lambda: self._clear_out(payload, pause=0.002))

    def abandon(self, payload: Payload, cause: str) -> None:
        """End a payload whose supervisor will not."""
        self.kill(payload, payload.intent or cause)
        self.finish(payload, None, signal.SIGKILL, salvaged=[])

    def _clear_out(self, payload: Payload, pause: float) -> None:
        if payload.id not in self._pilot.payloads:
            return
        if not payload.enclosure.is_empty():
            payload.enclosure.kill()
            if time.monotonic() < (payload.killed_at or payload.ended or 0) + KILL_PATIENCE:
                self._pilot.loop.after(pause, lambda: self._clear_out(payload, min(pause * 2, 0.05)))
                return
        report = reporting.judge(self._pilot, payload)
        client, salvaged = self._requests[payload.id]
        payload.is_being_cleared = False
        if salvaged is not None:
            self._close(payload, {**report, "salvaged": salvaged})
        elif client:
            client.reply(report=report)

    def _close(self, payload: Payload, report: Message) -> None:
        for child in list(payload.nested):
            if child.ended is None:
                child.ended, child.signal = time.monotonic(), int(signal.SIGKILL)
            self._close(child, reporting.judge(self._pilot, child))
        self._record(payload, report)
        payload.next_look.cancel()
        for enclosure in filter(None, (payload.aide, payload.enclosure)):
            self._pilot.dispose_of(enclosure)
        client, _ = self._requests.pop(payload.id, (None, None))
        if client:
            client.reply(report=self.reports[payload.id])
        self._pilot.discharge(payload)

    def record_refusal(self, payload: Payload, reason: str) -> Message:
        report = {**refusal(payload.name, self._pilot.plan.mode, payload.request, reason), "id": payload.id}
        self._record(payload, report)
        return report

    def _record(self, payload: Payload, report: Message) -> None:
        """Journal the report, unless an earlier manager has."""
        if payload.id in self.reports:
            return
        pilot, totals, outcome = self._pilot, self._pilot.totals, report["outcome"]
        if outcome == "exited":
            payload.note(f"exited with {report['exit_code']}")
        else:
            pilot.announce(f"{outcome}: {report['message']}", payload)
        self._remember(report)
        pilot.journal.append(reporting.journal_entry(pilot, payload, report))
        totals.outcomes[outcome] = totals.outcomes.get(outcome, 0) + 1
        if payload.parent_id is None:
            totals.cpu_seconds += report["cpu_seconds"] or 0
            if outcome in LOST_TO_A_SHORTAGE:
                totals.cpu_seconds_lost += report["cpu_seconds"] or 0
            self._note_sent_back(payload, outcome)
        pilot.save_totals()

    def _note_sent_back(self, payload: Payload, outcome: str) -> None:
        sent_back = self._pilot.totals.sent_back
        if outcome not in NOT_THE_JOBS_FAULT:
            for job in sent_back:
                job["room_was_made"] = True
        elif payload.job_id:
            sent_back.append({"job_id": payload.job_id, "outcome": outcome, "since": time.monotonic()})
            del sent_back[:-24]

    def tend(self) -> None:
        """Once a second: lost supervisors, processes that will not die, and what ended payloads left."""
        pilot = self._pilot
        for payload in list(pilot.payloads.values()):
            if payload.client is None:
                self.check_supervisor(payload)
            if payload.killed_at is not None and payload.ended is None:
                payload.enclosure.kill()
                if time.monotonic() > payload.killed_at + KILL_PATIENCE:
                    payload.notify({"event": "give_up"})
        remains, pilot.remains = pilot.remains, []
        for enclosure in remains:
            pilot.dispose_of(enclosure)

    def check_supervisor(self, payload: Payload) -> None:
        if payload.id in self._pilot.payloads and not payload.supervisor.is_alive():
            self.abandon(payload, "supervisor_lost")
