"""What a process inherits that would hold a manager back: resource limits, its nice value and its cores."""

from __future__ import annotations

import contextlib
import os
import resource

from pilotcg.linux import proc
from pilotcg.linux.files import try_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_RESOURCES = [
    getattr(resource, f"RLIMIT_{name}") for name in ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC", "STACK")
]


def place() -> str:
    """Differs on another machine, after a reboot, in another pid namespace and for another user."""
    return f"{try_read('/proc/sys/kernel/random/boot_id')} {proc.link('/proc/self/ns/pid')} {os.geteuid()}"


def resources() -> list[tuple[int, int, int]]:
    return [(kind, *resource.getrlimit(kind)) for kind in _RESOURCES]


def restore(limits: Sequence[tuple[int, int, int]], nice: int, cpus: Sequence[int]) -> bool:
    """Take on these as far as this user may. False if a hard limit or the nice value stays worse."""
    for kind, soft, hard in limits:
        for attempt in (
            (resource.getrlimit(kind)[1],) * 2,
            (soft, resource.getrlimit(kind)[1]),
            (soft, hard),
        ):
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, attempt)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, nice)
    return resources() == list(map(tuple, limits)) and os.getpriority(os.PRIO_PROCESS, 0) == nice
