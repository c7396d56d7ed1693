"""What a supervisor does when no manager is left."""

from __future__ import annotations

from pilotcg.linux import brakes, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.supervisor.leftovers import Leftovers
from pilotcg.supervisor.request import Request
from pilotcg.wire.report import leftovers_sentence, new_report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.documents import Cause, Outcome, Report
    from pilotcg.wire.messages import Admitted, Finish


def release(admitted: Admitted, frozen: list[proc.Process]) -> None:
    """Lift the brakes, when manager and watchdog have both gone for good."""
    if admitted["cgroup"]:
        pool = Cgroup(admitted["cgroup"])
        while pool.name.startswith("payload-"):  # by name, since the payload's own cgroup may have gone
            pool = pool.parent
        brakes.release_payloads(pool, own_their_brakes=True, for_good=True)
        brakes.release_pilot(pool.parent)
    for process in [] if admitted["cgroup"] else frozen:
        if proc.is_stopped(process.pid):
            process.signal(signal.SIGCONT)


def finish(request: Request, admitted: Admitted | None, ending: Finish, leftovers: Leftovers) -> Report:
    cgroup = Cgroup(admitted["cgroup"]) if admitted and admitted["cgroup"] else None
    survivors = leftovers.kill() if admitted and admitted["linger"] is not None else []
    outcome: Outcome = "exited"
    cause: Cause | None = None
    message = f"The payload exited with {ending['exit_code']}."
    own_limits = (cgroup, cgroup.child("job")) if cgroup else ()
    if ending["signal"] == 9 and any(each.counters("memory.events.local").get("oom") for each in own_limits):
        outcome, cause = "memory_limit", "own_limit"
        message = "The payload went over its memory limit and was killed; ask for more memory."
    elif ending["signal"] == 9:
        outcome, message = "unknown", "The payload was killed, and no manager was there to tell why."
    elif ending["signal"]:
        outcome, message = "signaled", f"The payload was ended by signal {ending['signal']}."
    message += leftovers_sentence(ending["leftover_processes"])
    report = new_report(
        request.name, admitted["mode"] if admitted else None, request.memory, outcome, message
    )
    report["signalled"], report["leftover_processes"] = ending["signalled"], ending["leftover_processes"]
    report["terminated"] = ending["terminated"]
    report["exit_code"], report["signal"] = ending["exit_code"], ending["signal"]
    report["cause"], report["cpu_seconds"], report["survivors"] = cause, ending["cpu_seconds"], survivors
    if admitted:
        report["id"], report["memory"]["limit"] = admitted["id"], admitted["limit"]
    if cgroup:
        cgroup.remove()
    return report
