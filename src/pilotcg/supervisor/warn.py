"""Delivers a warning to the payload."""

from __future__ import annotations

import os

from pilotcg.linux import files, proc
from pilotcg.supervisor import child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.messages import WarningEvent

_SHELLS = frozenset({"sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"})
# These pass on what they catch, so the program below would be warned twice.
_FORWARDERS = frozenset({"timeout", "tini", "dumb-init", "starter", "starter-suid", "appinit", "sinit"})


def _program(pid: int) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return ""


def recipients(pids: list[int], number: int) -> list[int]:
    """The processes that handle the signal, and a wrapper only if no program does.

    A shell with an EXIT trap shows as catching every signal, and dies of them all the same.
    """
    handlers: list[int] = []
    wrappers: list[int] = []
    for pid in pids:
        status = proc.status(pid)
        blocks_everything = proc.has_signal(status, 11, "SigBlk") and proc.has_signal(status, 13, "SigBlk")
        waits_for_it = proc.has_signal(status, number, "SigBlk") and not blocks_everything
        if waits_for_it or proc.has_signal(status, number, "SigCgt"):
            (wrappers if _program(pid) in _SHELLS | _FORWARDERS else handlers).append(pid)
    shells = [pid for pid in wrappers if _program(pid) in _SHELLS]
    return handlers or shells


def send_signal(pids: list[int], number: int) -> None:
    for pid in recipients(pids, number):
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def exec_hook(command: str, warning: WarningEvent, variables: dict[str, str], payload_pid: int) -> None:
    """In the side task. Its output goes to standard error, since standard output is the payload's alone."""
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.dup2(2, 1)
    os.set_inheritable(2, True)
    files.close_all_but({0, 1, 2})
    child.restore_signals([])
    details = {
        "PILOTCG_PID": str(payload_pid),
        "PILOTCG_PIDS": " ".join(map(str, warning["pids"][:4096])),
        "PILOTCG_WARNING_REASON": warning["reason"],
        "PILOTCG_MEMORY_USED": str(warning["used"]),
        "PILOTCG_MEMORY_LIMIT": str(warning["limit"]),
        "PILOTCG_GRACE": f"{warning['hook_seconds']:g}",
    }
    os.execve("/bin/sh", ["sh", "-c", command], {**child.callers_environment(), **variables, **details})
