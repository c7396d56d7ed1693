"""Ends a payload when there is no manager to do it."""

from __future__ import annotations

import contextlib
import os
import time

from pilotcg import client
from pilotcg.errors import PilotcgError
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.protocol import Message
from pilotcg.report import new_report
from pilotcg.supervisor.relay import Relay
from pilotcg.supervisor.request import Request

_KILL_SECONDS = 5.0


def lift_brakes(grant: Message, frozen: list[proc.Process]) -> None:
    """Only when manager and watchdog have both gone."""
    if not grant.get("cgroup"):
        for process in frozen:
            process.signal(signal.SIGCONT)
        return
    payload = Cgroup(grant["cgroup"])
    if grant["mode"] != "admin":
        payload.try_write("cgroup.freeze", 0)
        for cgroup in (payload, payload.parent):
            cgroup.try_write("memory.high", "max")
    elif payload.number("cgroup.freeze") or payload.parent.number("memory.high"):
        with contextlib.suppress(OSError, PilotcgError):  # this is called again for as long as it is needed
            client.ask_once(client.site_socket(), {"op": "release"}, timeout=5)


def _clear_out(cgroup: Cgroup | None, relay: Relay) -> list[int]:
    deadline = time.monotonic() + _KILL_SECONDS
    while (left := cgroup.pids() if cgroup else proc.children(os.getpid())) and time.monotonic() < deadline:
        for process in filter(None, map(proc.Process.find, left)):
            process.signal(signal.SIGKILL)
        time.sleep(0.01)
        relay.reap()
    return left


def finish(request: Request, grant: Message, status: Message, relay: Relay) -> Message:
    cgroup = Cgroup(grant["cgroup"]) if grant.get("cgroup") else None
    survivors = _clear_out(cgroup, relay)
    outcome, cause, message = "exited", None, f"The payload exited with {status['exit_code']}."
    if status["signal"] == 9 and cgroup and cgroup.counters("memory.events.local").get("oom"):
        outcome, cause = "memory_limit", "own_limit"
        message = "The payload went over its memory limit and was killed; ask for more memory."
    elif status["signal"] == 9:
        outcome, message = "unknown", "The payload was killed, and no manager was there to tell why."
    elif status["signal"]:
        outcome, message = "signaled", f"The payload was ended by signal {status['signal']}."
    report = new_report(request.name, grant.get("mode"), request.memory, outcome, message)
    report.update(status, id=grant.get("id"), cause=cause, survivors=survivors)
    report["memory"]["limit"] = grant.get("limit")
    if cgroup:
        cgroup.remove()
    return report
