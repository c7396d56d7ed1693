"""Runs one payload, hands over its report, and ends as the payload did."""

from __future__ import annotations

import os

from pilotcg.base.clock import attempts
from pilotcg.base.text import tell
from pilotcg.base.units import LONGEST_DURATION
from pilotcg.batch.base import Job
from pilotcg.errors import PilotcgError, explain
from pilotcg.linux.signals import signal
from pilotcg.supervisor import child, notice
from pilotcg.supervisor.relay import ALL_SIGNALS
from pilotcg.supervisor.request import Request
from pilotcg.supervisor.supervise import Supervisor
from pilotcg.wire import protocol
from pilotcg.wire.report import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Report

_DELIVERY_SECONDS = 5.0


class Delivery:
    """Failing at any of this never changes the payload's status."""

    def __init__(self, request: Request, job: Job) -> None:
        report_path, self._request = request.report, request
        self._path, self._job = report_path, job
        self.fds: set[int] = set()
        path = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(report_path or "", report_path)
        directory, _, number = (path or "").rpartition("/")
        if directory in ("/dev/fd", "/proc/self/fd") and number.isdecimal():
            try:  # the supervisor is about to close it, and opening it again would truncate its file
                self.fds = {os.dup(int(number))}
            except OSError:
                pass

    def deliver(self, report: Report, *, is_jobs_fault: bool = False) -> None:
        if not (report["stalled"] or report["survivors"]):
            self._deliver(report, is_jobs_fault)
        elif (worker := os.fork()) == 0:  # the filesystem that the payload hung on may be ours too
            try:
                self._deliver(report, is_jobs_fault)
            finally:
                os._exit(0)
        else:
            for _ in attempts(_DELIVERY_SECONDS, 0.01):
                if os.waitpid(worker, os.WNOHANG)[0]:
                    break

    def _deliver(self, report: Report, is_jobs_fault: bool) -> None:
        try:
            self._job.conclude(report, is_jobs_fault=is_jobs_fault)
        except OSError as error:
            tell(f"cannot ask the batch system to run the job again: {explain(error)}")
        tell(*notice.lines(report, self._request.warn_signal, self._request.warn_target))
        if self._path:
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK
                with open(self.fds.pop() if self.fds else os.open(self._path, flags, 0o666), "wb") as file:
                    file.write(protocol.encode(report))
            except OSError as error:
                tell(f"cannot write the report {self._path}: {error.strerror}")


def die_by(number: int) -> int:
    if number != signal.SIGKILL:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the payload's core is the one that matters
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    return 128 + number


def supervise(request: Request, job: Job) -> int:
    signals, delivery, private_dir, streams = child.Dispositions(), Delivery(request, job), None, None
    try:
        if request.state_dir is None:
            request.state_dir = private_dir = _start_private_manager(request)
        signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        if request.retry_evicted:
            from pilotcg.supervisor.streams import Streams

            streams = Streams()
        supervisor = Supervisor(request, job, None if streams else delivery.fds, signals)
    except (PilotcgError, OSError) as error:
        delivery.deliver(refusal(request.name, None, request.memory, explain(error)))
        return request.exit_code_for.get("refused", child.FAILED)
    while supervisor.may_try_again(report := supervisor.run()) and streams:
        try:
            if obstacle := streams.rewind():
                raise PilotcgError(obstacle)
            request.retry_evicted, request.guaranteed = request.retry_evicted - 1, True
            request.wait = request.wait or LONGEST_DURATION
            request.expected_use = report["memory"]["peak"] or None
            left = f"Retries left: {request.retry_evicted}"
            tell(f"{request.name} was evicted, and starts again once there is room. {left}")
            supervisor.hang_up()
            supervisor = Supervisor(request, job, None, signals)
        except (PilotcgError, OSError) as error:
            tell(f"{request.name} is not started again: {explain(error)}")
            break
    if streams:
        streams.close()
    if private_dir:
        from pilotcg.supervisor import private

        private.stop(private_dir)
    delivery.deliver(report, is_jobs_fault=supervisor.is_jobs_fault)
    supervisor.tell_pilot({"report": report, "refusal": supervisor.refusal})
    supervisor.await_hold(report)
    if report["outcome"] in request.exit_code_for:
        return request.exit_code_for[report["outcome"]]
    if supervisor.fatal_signal is None:
        return supervisor.exit_code or 0
    return 128 + supervisor.fatal_signal if request.exit_code else die_by(supervisor.fatal_signal)


def _start_private_manager(request: Request) -> str | None:
    from pilotcg.supervisor import private

    answer = private.ask_helper(request, start=True)
    if "error" in answer and answer.get("on_failure") == "run_unmanaged" and not request.seal:
        tell(f"running without limits, as on_failure allows: {answer['error']}")
        return None
    if "error" in answer:
        raise PilotcgError(answer["error"])
    return answer["state_dir"]
