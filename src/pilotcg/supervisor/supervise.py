"""One payload's life, from the fork to the report."""

from __future__ import annotations

import os

from pilotcg import batch
from pilotcg.base.text import tell, write_stderr
from pilotcg.batch.base import Job
from pilotcg.errors import Denied, Invalid, NoRoom, PilotcgError, of_kind
from pilotcg.linux import files
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.proc import Process
from pilotcg.linux.signals import signal
from pilotcg.supervisor import child, hold, unattended
from pilotcg.supervisor.child import Child
from pilotcg.supervisor.leftovers import Leftovers
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay, has_children, leadership
from pilotcg.supervisor.request import Request
from pilotcg.wire import client, protocol
from pilotcg.wire.report import LOST_TO_A_SHORTAGE, needs_a_larger_pilot, refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.supervisor.side_tasks import SideTasks
    from pilotcg.wire import messages as m
    from pilotcg.wire.documents import OnFailure, Report, Signalled

NO_ROOM = 75


def _load_what_it_may_need(request: Request) -> None:
    """Import these now, because an upgrade may have replaced the files by the time of a warning or a salvage."""
    if request.warn_signal or request.on_warning or request.salvage:
        from pilotcg.supervisor import salvage, side_tasks, warn  # noqa: F401


class Supervisor:
    def __init__(
        self, request: Request, job: Job, keep_fds: set[int] | None, signals: child.Dispositions
    ) -> None:
        """Every signal must be blocked. With `keep_fds` None, all descriptors stay open, for another attempt."""
        self._request, self._job = request, job
        self._admitted: m.Admitted | None = None  # None for a payload that runs unmanaged
        self._was_given_up = False
        self._report_path = request.report and files.absolute(request.report)
        self._frozen: list[Process] = []  # at the last warning
        self._signalled: list[Signalled] = []
        self._leftover_processes = 0
        self._tails = ""  # of the salvaged files
        self.exit_code: int | None = None
        self.fatal_signal: int | None = None
        self.is_jobs_fault = False
        self.refusal: str | None = None  # the kind of error that kept it from starting
        _load_what_it_may_need(request)

        lead, has_other_children = leadership(), has_children()

        def prepare() -> None:
            if lead:
                lead()
            signals.restore()

        self._payload = Child(prepare, self._exec)
        # A pipe that the payload closes must reach its end, so the supervisor keeps no copy.
        if keep_fds is not None:
            files.close_all_but({2, request.progress_fd or 2, *keep_fds, *self._payload.fds})
            files.fill_standard_fds()
        self._relay = Relay(
            self._payload, payload_leads=lead is not None, has_other_children=has_other_children
        )
        self._link = Link(request.state_dir, self._relay)

    def _exec(self, orders: child.Orders) -> None:
        """In the child."""
        if orders["seal"]:
            from pilotcg.linux.seal import seal

            seal()
        inherited = {k: v for k, v in self._request.environment.items() if k not in orders["variables"]}
        variables = {name: value for name, value in orders["variables"].items() if value is not None}
        if orders["limit"]:
            variables |= batch.tell_size(inherited, orders["limit"], self._request.cpus)
        wrapper = [self._request.wrapper] if self._request.wrapper else []
        child.execute([*wrapper, *self._request.command], {**inherited, **variables})

    def run(self) -> Report:
        """The report. `exit_code` or `fatal_signal` then says how this process should end."""
        try:
            if report := self._launch():
                return report
            self._watch()
            return self._finish()
        finally:
            self._relay.dismiss_witnesses()

    def may_try_again(self, report: Report) -> bool:
        if not self._request.retry_evicted or self._relay.was_ever_asked_to_end or report["terminated"]:
            return False
        return report["outcome"] in LOST_TO_A_SHORTAGE and not needs_a_larger_pilot(report)

    def hang_up(self) -> None:
        self._link.hang_up()
        self._link.reviver.close()

    def tell_pilot(self, progress: m.Progress) -> None:
        if self._request.progress_fd is not None:
            try:
                os.write(self._request.progress_fd, protocol.encode(progress))
            except OSError:
                pass  # the pilot no longer listens

    def _ask_for_room(self) -> m.Admitted | m.Refused:
        request, asked_at = self._request, self._link.clock.now()

        def launch() -> m.Launch:
            message = request.launch(self._job, self._payload.pid)
            message["waited"] = self._link.clock.now() - asked_at
            message["has_other_children"] = self._relay.has_other_children
            return message

        patience = request.wait + client.PATIENCE_SECONDS
        return self._link.call(launch, patience, unless=lambda: request.wait and self._payload.has_ended)

    def _launch(self) -> Report | None:
        """Release the payload, or return the report of why not."""
        request, refused, failure = self._request, None, None
        try:
            reply = self._ask_for_room() if request.state_dir else None
            if reply and "report" in reply:
                refused = reply
                raise of_kind(refused["refusal"], refused["report"]["message"])
            self._admitted = reply
        except PilotcgError as error:
            failure = error
        if failure and not self._may_run_unmanaged(failure, refused["on_failure"] if refused else None):
            return self._refused(failure, refused["report"] if refused else None)
        if failure:
            tell(f"running without limits, as on_failure allows: {failure}")
            self._link.hang_up()
            self._link = Link(None, self._relay)

        admitted = self._admitted
        if admitted:
            self._link.greeting = {"op": "attach", "id": admitted["id"]}
            self._link.on_unattended = lambda: unattended.release(admitted, self._frozen)
            if admitted["cgroup"]:
                self._relay.list_pool_processes = Cgroup(f"{admitted['cgroup']}/job").pids
            self._relay.on_signal = self._mention_signal
            if caution := admitted.get("caution"):
                tell(f"{request.name}: {caution}")
        if not (has_cgroup := admitted and admitted["cgroup"]):
            from pilotcg.linux.libc import adopt_orphans

            adopt_orphans()
            self._link.reviver.adopts_orphans = True
        seal = request.seal or bool(admitted and admitted["seal"])
        if seal and not has_cgroup:
            self._payload.kill()
            self._link.wait(lambda: self._payload.has_ended)
            return self._finish(
                "it cannot be sealed without a cgroup. See `pilotcg doctor`, or drop the seal"
            )
        main = Process.find(self._payload.pid) if request.progress_fd else None
        self._payload.release(
            {"seal": seal, "variables": self._variables(), "limit": admitted["limit"] if admitted else None}
        )
        identity = main.identity if main else (self._payload.pid, 0)
        self.tell_pilot(
            {"id": self._id, "main": identity, "cgroup": admitted["cgroup"] if admitted else None}
        )
        return None

    def _mention_signal(self) -> None:
        if self._relay.was_terminated or self._job.id:  # a batch job may name any signal as its soft kill
            self._link.mention({"op": "wake", "id": self._id, "terminated": self._relay.was_terminated})

    @property
    def _id(self) -> str:
        return self._admitted["id"] if self._admitted else ""

    @property
    def _leftovers(self) -> Leftovers:
        return Leftovers(self._admitted, self._relay)

    def _may_run_unmanaged(self, failure: PilotcgError, choice: OnFailure | None) -> bool:
        if isinstance(failure, (NoRoom, Invalid, Denied)) or self._payload.has_ended or self._request.seal:
            return False
        choice = choice or self._link.info.get("on_failure")
        if choice is None and self._request.config:
            from pilotcg.supervisor import private

            choice = private.ask_helper(self._request, start=False).get("on_failure")
        return choice == "run_unmanaged"

    def _refused(self, failure: PilotcgError, report: Report | None) -> Report:
        request, status = self._request, self._payload.wait_status
        if report and report["signal"]:  # it died of its limit before it could start
            self.fatal_signal = report["signal"]
            return report
        self.refusal = failure.kind
        if status is not None and os.WIFSIGNALED(status):
            self.fatal_signal, self.is_jobs_fault = os.WTERMSIG(status), True
            failure, report = PilotcgError(f"signal {self.fatal_signal} came while it waited"), None
        else:
            self.exit_code = NO_ROOM if isinstance(failure, NoRoom) else child.FAILED
        self._payload.kill()
        self._link.hang_up()
        if not self._payload.has_ended:
            os.waitpid(self._payload.pid, 0)
        return report or refusal(request.name, self._link.info.get("mode"), request.memory, str(failure))

    def _variables(self) -> dict[str, str | None]:
        request, admitted = self._request, self._admitted
        if not admitted:
            return {}
        return {
            protocol.ID_VARIABLE: admitted["id"],
            "PILOTCG_NAME": request.name,
            "PILOTCG_MODE": admitted["mode"],
            "PILOTCG_STATE_DIR": request.state_dir,
            "PILOTCG_CGROUP": admitted["cgroup"],
            "PILOTCG_MEMORY_LIMIT": str(admitted["limit"]) if admitted["limit"] else None,
            "PILOTCG_SIGNAL_NUMBER": str(request.warn_signal) if request.warn_signal else None,
            "PILOTCG_REPORT": self._report_path,
        }

    def _side_tasks(self) -> SideTasks:
        from pilotcg.supervisor.side_tasks import SideTasks

        return SideTasks(self._link, self._relay, self._id)

    def _watch(self) -> None:
        warnings = 0
        while not self._was_given_up:
            self._link.wait(lambda: self._payload.has_ended or self._link.events)
            if self._payload.has_ended:
                return
            event = self._link.events.pop(0)
            if event["event"] == "warning":
                warnings += 1
                self._warn(event, warnings)
            elif event["event"] == "stall":
                self._job.note_stall(event["stalled"], event["detail"])
            elif event["event"] == "give_up":
                self._was_given_up = True

    def _warn(self, warning: m.WarningEvent, count: int) -> None:
        from pilotcg.supervisor import warn

        if number := self._request.warn_signal:
            told = warn.send_signal(self._request, number, warning, self._payload.pid)
            self._signalled = (told + [each for each in self._signalled if each not in told])[:16]
        self._job.note_warnings(count)
        if self._request.on_warning and self._admitted:
            rule = self._admitted["job_hooks"]
            self._frozen = list(filter(None, map(Process.find, warning["pids"])))
            variables = {name: value for name, value in self._variables().items() if value is not None}
            problem = self._side_tasks().run(
                lambda: warn.exec_hook(self._request, rule, warning, variables, self._payload.pid),
                warning["hook_seconds"],
                unless=lambda: self._payload.has_ended,
            )
            if problem:
                tell(f"the --on-warning command failed: {problem}")

    def _finish(self, never_ran: str | None = None) -> Report:
        status = self._payload.wait_status
        code = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        if never_ran:
            code = child.FAILED
        never_ran = never_ran or self._payload.complaint()
        self.exit_code, self.fatal_signal = (code, None) if code >= 0 else (None, -code)
        self.is_jobs_fault = code in (child.NOT_EXECUTABLE, child.NOT_FOUND) and never_ran is not None
        self._relay.dismiss_witnesses()
        linger, at_most = (
            (self._admitted["linger"], self._admitted["linger_max"]) if self._admitted else (None, 0)
        )
        if linger is not None and not (self._was_given_up or code == -signal.SIGKILL):
            self._leftover_processes = self._leftovers.let_finish(linger, at_most, self._link)

        will_salvage = bool(self._request.salvage) and not never_ran
        report = self._ask_for_report(never_ran, None if will_salvage else [])
        if will_salvage:
            was_killed = report["outcome"] != "exited" or report["oom_kills"]
            salvaged = self._salvage() if was_killed or self._request.salvage_dir else []
            report = self._ask_for_report(None, salvaged, draft=report)
            report["salvaged"] = salvaged
        self._relay.reap()
        return report

    def _ask_for_report(
        self, never_ran: str | None, salvaged: list[str] | None, draft: Report | None = None
    ) -> Report:
        ending: m.Finish = {
            "op": "finish",
            "id": self._id,
            "exit_code": self.exit_code,
            "signal": self.fatal_signal,
            "cpu_seconds": round(self._relay.cpu_seconds, 3),
            "signalled": self._signalled,
            "leftover_processes": self._leftover_processes,
            "terminated": self._relay.was_terminated,
            "never_ran": never_ran,
            "salvaged": salvaged,
        }
        try:
            report = self._link.call(lambda: ending)["report"] or draft
        except PilotcgError:
            report = draft
        if report:
            return report
        if never_ran:
            return refusal(self._request.name, self._link.info.get("mode"), self._request.memory, never_ran)
        return unattended.finish(self._request, self._admitted, ending, self._leftovers)

    def _salvage(self) -> list[str]:
        from pilotcg.linux import libc
        from pilotcg.supervisor import salvage

        request = self._request
        with open(libc.memory_file("pilotcg-salvage"), "rb") as results:
            fd = results.fileno()
            problem = self._side_tasks().run(
                lambda: salvage.salvage(request.salvage, request.salvage_dir, request.salvage_within, fd),
                salvage.SECONDS,
            )
            results.seek(0)
            outcomes: list[salvage.Result] = [protocol.decode(row) for row in results if row.endswith(b"\n")]
        for outcome in outcomes:
            if note := outcome.get("note"):
                tell(note)
            if outcome.get("tail"):
                write_stderr(tail := outcome["tail"].removesuffix("\n") + "\n")
                self._tails += f"{outcome['note']}\n{tail}"
        if problem:
            tell(f"salvage was cut short: {problem}")
        return [outcome["saved"] for outcome in outcomes if "saved" in outcome]

    def await_hold(self, report: Report) -> None:
        if self._admitted and (subcode := self._job.hold_subcode(report, self._admitted["on_memory_limit"])):
            hold.have_taken_off(self._job, report, subcode, self._tails, self._link, self._relay)
