"""Delivers a warning to the payload: its signal, and its hook."""

from __future__ import annotations

import os

from pilotcg.errors import PilotcgError, explain
from pilotcg.linux import proc
from pilotcg.supervisor import child, containers, listeners
from pilotcg.supervisor.request import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.linux.namespaces import View
    from pilotcg.wire.documents import JobHooks, Signalled
    from pilotcg.wire.messages import WarningEvent


def send_signal(request: Request, number: int, warning: WarningEvent, main_pid: int) -> list[Signalled]:
    signalled: list[Signalled] = []
    for pid in listeners.find(warning["pids"], number, request.warn_target, main_pid, warning["listeners"]):
        name = proc.status(pid).get("Name", "")
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue
        signalled.append({"pid": pid, "name": name[:16]})
    return signalled


def _place_for(request: Request, rule: JobHooks, pids: list[int], main_pid: int) -> View | None:
    if not request.hook_is_jobs or rule == "anywhere":
        return None
    if rule == "never":
        raise PilotcgError("this pilot runs no hooks that jobs name")
    return containers.container_of(pids, main_pid, request.wrapper, request.command)


def _pid_seen_from(view: View | None, pid: int) -> str:
    """The process's pid in that pid namespace. Empty if it cannot be seen from there."""
    onlooker = view.status if view else proc.status(os.getpid())
    depth = len(onlooker.get("NSpid", "0").split())
    return "".join(proc.status(pid).get("NSpid", str(pid)).split()[depth - 1 : depth])


def exec_hook(
    request: Request, rule: JobHooks, warning: WarningEvent, variables: dict[str, str], main_pid: int
) -> None:
    """In the side task. Its output goes to standard error, since standard output is the payload's alone."""
    try:
        view = _place_for(request, rule, warning["pids"], main_pid)
        inherited = child.variables_in(proc.environment(view.pid)) if view else request.environment
        environment = {**inherited, **variables}
        visible = filter(None, (_pid_seen_from(view, pid) for pid in warning["pids"][:4096]))
        environment.update(
            PILOTCG_PID=_pid_seen_from(view, view.pid if view else main_pid),
            PILOTCG_PIDS=" ".join(visible),
            PILOTCG_WARNING_REASON=warning["reason"],
            PILOTCG_MEMORY_USED=str(warning["used"]),
            PILOTCG_MEMORY_LIMIT=str(warning["limit"]),
            PILOTCG_GRACE=f"{warning['hook_seconds']:g}",
        )
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if view:
            view.enter()
    except (PilotcgError, OSError) as error:
        raise PilotcgError(
            f"it did not run, because a job's hook may run only where the job does ({explain(error)})"
        ) from None
    os.dup2(2, 1)
    os.set_inheritable(2, True)
    child.restore_signals([])
    os.execve("/bin/sh", ["sh", "-c", request.on_warning or ""], environment)
