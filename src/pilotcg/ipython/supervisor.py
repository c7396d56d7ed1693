"""What differs when the payload is a Jupyter kernel: it is named after its notebook, and a refusal is shown there."""

from __future__ import annotations

import contextlib
import os

from pilotcg.batch.base import Job
from pilotcg.errors import PilotcgError
from pilotcg.ipython import words
from pilotcg.linux.signals import signal
from pilotcg.supervisor import child
from pilotcg.supervisor.main import supervise
from pilotcg.supervisor.request import Request
from pilotcg.supervisor.supervise import NO_ROOM
from pilotcg.wire import client
from pilotcg.wire.report import take_report


def _room(state_dir: str | None) -> int:
    with contextlib.suppress(PilotcgError):
        return client.ask(state_dir or "", {"op": "status"})["status"]["pool"]["room"]
    return 0


def supervise_kernel(request: Request, job: Job) -> int:
    path = request.report or ""
    connection_file = path.removesuffix(".end")
    if request.name == "notebook":
        kernel_id = os.path.basename(connection_file).removeprefix("kernel-").removesuffix(".json")[:8]
        notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))[:100]
        request.name = f"{notebook or 'notebook'}:{kernel_id}"
    # Jupyter restarts a kernel with the same arguments, so the last one's report is at the new one's path.
    if loss := words.loss(take_report(path)):
        request.environment[words.LOSS_VARIABLE] = loss

    status = supervise(request, job)
    report = take_report(path) if status in (NO_ROOM, child.FAILED) else None
    if report and report["outcome"] == "refused":
        refusal = words.refusal(report, _room(request.state_dir) if status == NO_ROOM else None)
        text = "".join(f"pilotcg: {each}\n" for each in (loss, refusal) if each)
        _become_a_kernel_that_says(text, request, connection_file)
    return status


def _become_a_kernel_that_says(text: str, request: Request, connection_file: str) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in signal.sigpending():  # the supervisor's own wake-ups would end the next program
        signal.sigwait([number])
    child.restore_signals([])
    for fd in (0, 1):  # the supervisor has put /dev/null there for its own use
        os.set_inheritable(fd, True)
    command = [request.command[0], "-m", "pilotcg.ipython.refused", text, "-f", connection_file]
    os.execvpe(command[0], command, request.environment)
