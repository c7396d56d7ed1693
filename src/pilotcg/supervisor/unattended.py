"""Ends a payload when there is no manager to do it."""

from __future__ import annotations

from pilotcg.errors import PilotcgError
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.supervisor.leftovers import Leftovers
from pilotcg.supervisor.request import Request
from pilotcg.wire import client
from pilotcg.wire.report import leftovers_sentence, new_report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Cause, Outcome, Report
    from pilotcg.wire.messages import Admitted, Finish


def lift_brakes(admitted: Admitted, frozen: list[proc.Process]) -> None:
    """Only when manager and watchdog have both gone."""
    if not admitted["cgroup"]:
        for process in frozen:
            process.signal(signal.SIGCONT)
        return
    payload = Cgroup(admitted["cgroup"])
    if admitted["mode"] != "admin":
        if payload.number("cgroup.freeze") and payload.number("memory.swap.current"):
            payload.try_write("memory.swap.max", 0)  # it was open only for the pause
        payload.try_write("cgroup.freeze", 0)
        for cgroup in (payload, payload.parent, payload.parent.parent.child("pilotcg-pilot")):
            cgroup.try_write("memory.high", "max")
    elif payload.number("cgroup.freeze") or payload.parent.number("memory.high"):
        try:
            client.ask_once(client.site_socket(), {"op": "release"}, timeout=5)
        except (OSError, PilotcgError):
            pass  # this is called again for as long as it is needed


def finish(request: Request, admitted: Admitted | None, ending: Finish, leftovers: Leftovers) -> Report:
    cgroup = Cgroup(admitted["cgroup"]) if admitted and admitted["cgroup"] else None
    survivors = leftovers.kill() if admitted and admitted["linger"] is not None else []
    outcome: Outcome = "exited"
    cause: Cause | None = None
    message = f"The payload exited with {ending['exit_code']}."
    if (
        ending["signal"] == 9
        and cgroup
        and any(each.counters("memory.events.local").get("oom") for each in (cgroup, cgroup.child("job")))
    ):
        outcome, cause = "memory_limit", "own_limit"
        message = "The payload went over its memory limit and was killed; ask for more memory."
    elif ending["signal"] == 9:
        outcome, message = "unknown", "The payload was killed, and no manager was there to tell why."
    elif ending["signal"]:
        outcome, message = "signaled", f"The payload was ended by signal {ending['signal']}."
    report = new_report(
        request.name,
        admitted["mode"] if admitted else None,
        request.memory,
        outcome,
        message + leftovers_sentence(ending["leftover_processes"]),
    )
    report["signalled"], report["leftover_processes"] = ending["signalled"], ending["leftover_processes"]
    report["exit_code"], report["signal"] = ending["exit_code"], ending["signal"]
    report["cause"], report["cpu_seconds"], report["survivors"] = cause, ending["cpu_seconds"], survivors
    if admitted:
        report["id"], report["memory"]["limit"] = admitted["id"], admitted["limit"]
    if cgroup:
        cgroup.remove()
    return report
