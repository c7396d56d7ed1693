"""One payload's life, from the fork to the report."""

from __future__ import annotations

import os
import time

from pilotcg import client, protocol
from pilotcg.errors import Denied, Invalid, NoRoom, PilotcgError, Unreachable, of_kind
from pilotcg.htcondor.job import Job
from pilotcg.linux import files
from pilotcg.linux.proc import Process
from pilotcg.linux.signals import signal
from pilotcg.protocol import Message
from pilotcg.report import refusal
from pilotcg.supervisor import child
from pilotcg.supervisor.child import Child
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import ALL_SIGNALS, Relay
from pilotcg.supervisor.request import Request
from pilotcg.text import tell, write_stderr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.supervisor.aides import Aides

NO_ROOM = 75
_HOLD_SECONDS = 60.0


def _childrens_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


class Supervisor:
    def __init__(self, request: Request, job: Job, keep_fds: set[int], *, ignored_children: bool) -> None:
        self._request, self._job = request, job
        self._grant: Message = {}
        self._was_given_up = False
        self._frozen: list[Process] = []  # at the last warning
        self._cpu_seconds_before = _childrens_cpu_seconds()  # of a private manager's start
        self.exit_code: int | None = None
        self.fatal_signal: int | None = None
        self.is_jobs_fault = False

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        self._payload = Child(
            lambda: child.restore_signals(mask, ignore_children=ignored_children), self._exec
        )
        # A pipe that the payload closes must reach its end, so the supervisor keeps no copy.
        files.close_all_but({2, *keep_fds, *self._payload.fds})
        files.fill_standard_fds()
        self._relay = Relay(self._payload)
        self._link = Link(request.state_dir, self._relay)

    def _exec(self, orders: Message) -> None:
        """In the child."""
        if orders["seal"]:
            from pilotcg.linux.seal import seal

            seal()
        inherited = {k: v for k, v in child.callers_environment().items() if k not in orders["variables"]}
        variables = {name: value for name, value in orders["variables"].items() if value is not None}
        child.execute(self._request.command, {**inherited, **variables})

    def run(self) -> Message:
        """The report. `exit_code` or `fatal_signal` then says how this process should end."""
        try:
            if report := self._launch():
                return report
            self._watch()
            return self._finish()
        finally:
            self._relay.dismiss_witness()

    def _ask_for_room(self) -> Message:
        request, asked_at = self._request, time.monotonic()
        message = {
            "op": "launch",
            "pid": self._payload.pid,
            "name": request.name,
            "memory": request.memory,
            "cpus": request.cpus,
            "priority": request.priority,
            "wait": request.wait,
            "warn_signal": request.warn_signal,
            "hook": request.on_warning is not None,
            "job_id": self._job.id,
            "slot": self._job.slot,
            "join": self._job.joins,
        }
        return self._link.call(
            lambda: {**message, "waited": time.monotonic() - asked_at},
            request.wait + client.PATIENCE_SECONDS,
            unless=lambda: request.wait and self._payload.has_ended,
        )

    def _launch(self) -> Message | None:
        """Release the payload, or return the report of why not."""
        request, reply, failure = self._request, {}, None
        try:
            reply = self._ask_for_room() if request.state_dir else {}
            if "report" in reply:
                raise of_kind(reply.get("refusal", ""), reply["report"]["message"])
        except PilotcgError as error:
            failure = error
        if failure is None:
            self._grant = reply
        elif self._may_run_unmanaged(failure, reply):
            tell(f"running without limits, as on_failure allows: {failure}")
            self._link.hang_up()
            self._link = Link(None, self._relay)
        else:
            return self._refused(failure, reply.get("report"))

        if self._grant:
            self._link.greeting = {"op": "attach", "id": self._grant["id"]}
        if not self._grant.get("cgroup"):
            from pilotcg.linux.libc import adopt_orphans

            adopt_orphans()
        seal = bool(request.seal or self._grant.get("seal"))
        if seal and not self._grant.get("cgroup"):
            self._payload.kill()
            self._link.wait(lambda: self._payload.has_ended)
            return self._finish(
                "it cannot be sealed without a cgroup. See `pilotcg doctor`, or do without seal"
            )
        self._payload.release({"seal": seal, "variables": self._variables()})
        return None

    def _may_run_unmanaged(self, failure: PilotcgError, reply: Message) -> bool:
        if isinstance(failure, (NoRoom, Invalid, Denied)) or self._payload.has_ended or self._request.seal:
            return False
        choice = reply.get("on_failure") or self._link.card.get("on_failure")
        if choice is None and self._request.config:
            from pilotcg.supervisor import private

            choice = private.ask_helper(self._request, start=False).get("on_failure")
        return choice == "run_unmanaged"

    def _refused(self, failure: PilotcgError, report: Message | None) -> Message:
        request, status = self._request, self._payload.wait_status
        if report and report["outcome"] != "refused":  # it died of its limit before it could start
            self.fatal_signal = report["signal"]
            return report
        if status is not None and os.WIFSIGNALED(status):
            self.fatal_signal, self.is_jobs_fault = os.WTERMSIG(status), True
            failure, report = PilotcgError(f"signal {self.fatal_signal} came while it waited"), None
        else:
            self.exit_code = NO_ROOM if isinstance(failure, NoRoom) else child.FAILED
        self._payload.kill()
        self._link.hang_up()
        if not self._payload.has_ended:
            os.waitpid(self._payload.pid, 0)
        return report or refusal(request.name, self._link.card.get("mode"), request.memory, str(failure))

    def _variables(self) -> dict[str, str | None]:
        request, grant = self._request, self._grant
        if not grant:
            return {}
        return {
            protocol.ID_VARIABLE: grant["id"],
            "PILOTCG_NAME": request.name,
            "PILOTCG_MODE": grant["mode"],
            "PILOTCG_STATE_DIR": request.state_dir,
            "PILOTCG_CGROUP": grant["cgroup"],
            "PILOTCG_MEMORY_LIMIT": grant["limit"] and str(grant["limit"]),
            "PILOTCG_SIGNAL_NUMBER": str(request.warn_signal) if request.warn_signal else None,
            "PILOTCG_REPORT": request.report and os.path.abspath(request.report),
        }

    def _aides(self) -> Aides:
        from pilotcg.supervisor.aides import Aides

        return Aides(self._link, self._relay, self._grant.get("id", ""))

    def _watch(self) -> None:
        warnings = 0
        while not self._payload.has_ended and not self._was_given_up:
            self._link.wait(lambda: self._payload.has_ended or self._link.events)
            event = self._link.events.pop(0) if self._link.events and not self._payload.has_ended else {}
            if event.get("event") == "warning":
                warnings += 1
                self._warn(event, warnings)
            elif event.get("event") == "stall":
                since = int(time.time()) if event["stalled"] else None
                self._job.update(StallReason=event["detail"], StalledAt=since, Stalled=event["stalled"])
            elif event.get("event") == "give_up":
                self._was_given_up = True
            elif event.get("event") == "untended":
                from pilotcg.supervisor import unattended

                unattended.lift_brakes(self._grant, self._frozen)

    def _warn(self, warning: Message, count: int) -> None:
        from pilotcg.supervisor import warn

        if self._request.warn_signal:
            warn.send_signal(warning["pids"], self._request.warn_signal)
        self._job.update(Warnings=count)
        if command := self._request.on_warning:
            self._frozen = list(filter(None, map(Process.find, warning["pids"])))
            variables = {name: value for name, value in self._variables().items() if value is not None}
            problem = self._aides().run(
                lambda _: warn.exec_hook(command, warning, variables, self._payload.pid),
                warning["hook_seconds"],
                unless=lambda: self._payload.has_ended,
            )
            if problem:
                tell(f"the --on-warning command failed: {problem}")

    def _finish(self, never_ran: str | None = None) -> Message:
        status = self._payload.wait_status
        code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        if never_ran:
            code = child.FAILED
        never_ran = never_ran or self._payload.complaint()
        self.exit_code, self.fatal_signal = (code, None) if code >= 0 else (None, -code)
        self.is_jobs_fault = code in (child.NOT_EXECUTABLE, child.NOT_FOUND) and never_ran is not None
        self._relay.dismiss_witness()

        will_salvage = bool(self._request.salvage) and not never_ran
        report = self._ask_for_report(never_ran, None if will_salvage else [])
        if will_salvage:
            was_killed = report["outcome"] != "exited" or report["oom_kills"]
            salvaged = self._salvage() if was_killed or self._request.salvage_dir else []
            report = {**self._ask_for_report(None, salvaged, draft=report), "salvaged": salvaged}
        self._relay.reap()
        return report

    def _ask_for_report(
        self, never_ran: str | None, salvaged: list[str] | None, draft: Message | None = None
    ) -> Message:
        status = {
            "exit_code": self.exit_code,
            "signal": self.fatal_signal,
            "cpu_seconds": round(_childrens_cpu_seconds() - self._cpu_seconds_before, 3),
        }
        message = {"op": "finish", "id": self._grant.get("id"), "never_ran": never_ran, "salvaged": salvaged}
        try:
            report: Message | None = self._link.call(lambda: {**message, **status})["report"]
        except PilotcgError:
            report = None
        if report or draft:
            return report or draft or {}
        if never_ran:
            return refusal(self._request.name, self._grant.get("mode"), self._request.memory, never_ran)
        from pilotcg.supervisor import unattended

        return unattended.finish(self._request, self._grant, status, self._relay)

    def _salvage(self) -> list[str]:
        from pilotcg.supervisor import salvage

        request = self._request
        with open(os.memfd_create("pilotcg-salvage"), "rb") as results:
            fd = results.fileno()
            problem = self._aides().run(
                lambda _: salvage.salvage(request.salvage, request.salvage_dir, fd), salvage.SECONDS
            )
            results.seek(0)
            outcomes = [protocol.decode(line) for line in results if line.endswith(b"\n")]
        for outcome in outcomes:
            if outcome["note"]:
                tell(outcome["note"])
            if outcome.get("tail"):
                write_stderr(outcome["tail"].removesuffix("\n") + "\n")
        if problem:
            tell(f"salvage was cut short: {problem}")
        return [outcome["saved"] for outcome in outcomes if "saved" in outcome]

    def await_hold(self, report: Message) -> None:
        """The startd can hold only a job that is still running. It then signals this process."""
        wants_hold = report["outcome"] == "memory_limit" and self._grant.get("on_memory_limit") == "hold"
        if not (wants_hold and self._job.can_be_held):
            return
        hold = {"op": "hold", "job_id": self._job.id, "slot": self._job.slot, "reason": report["message"]}
        signals_before = self._relay.signals_received
        try:
            self._link.call(lambda: hold)
        except (Unreachable, Denied):
            return
        self._link.greeting = hold
        self._link.wait(lambda: self._relay.signals_received > signals_before, _HOLD_SECONDS)
