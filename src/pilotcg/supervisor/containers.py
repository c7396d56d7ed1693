"""Decides where a command that the job named may run: never anywhere that the job itself cannot."""

from __future__ import annotations

import os
import re

from pilotcg.errors import PilotcgError
from pilotcg.linux import proc
from pilotcg.linux.namespaces import View

_RUNTIMES = re.compile(
    r"apptainer|singularity|starter(-suid)?|appinit|docker|podman|conmon|runc|crun|bwrap|unshare|enroot.*|ch-run|shifter|udocker|proot"
)


def _is_a_runtime(pid: int) -> bool:
    names = [proc.status(pid).get("Name", ""), *proc.command_line(pid)[:2]]
    return any(_RUNTIMES.fullmatch(os.path.basename(name)) for name in names)


def _has_started(pids: list[int], main_pid: int, wrapper: str | None, command: list[str]) -> bool:
    """Whether the job's own program runs. Until then, a wrapper may still be on its way into a container."""
    for pid in pids:
        words = proc.command_line(pid)
        in_front = words[: -len(command)] if words[-len(command) :] == command else None
        if in_front is None:
            if pid == main_pid and words and wrapper not in words:
                return True  # no longer the wrapper, nor any other launcher of the command
            continue
        is_interpreted = len(in_front) < 2 or (len(in_front) == 2 and in_front[1].startswith("-"))
        if is_interpreted and wrapper not in in_front:
            return True  # the command itself, perhaps behind its interpreter
    return False


def _depth(view: View) -> tuple[object, ...]:
    restraints = view.has_other_restraints, not view.has_capabilities
    return view.has_own_root, len(view.namespaces), *restraints, proc.resident(view.pid)


def container_of(pids: list[int], main_pid: int, wrapper: str | None, command: list[str]) -> View | None:
    """None if the job runs in no container. Raises PilotcgError if that cannot be told."""
    views = []
    for pid in pids:
        try:
            views.append(View(pid))
        except PermissionError:
            if not _is_a_runtime(pid):
                raise PilotcgError(f"process {pid} does not show whether it is in a container") from None
        except OSError:
            pass  # it has ended
    jobs = [view for view in views if not _is_a_runtime(view.pid)]
    if not any(view.has_own_root for view in jobs):
        is_ready = jobs and _has_started(pids, main_pid, wrapper, command)
        if not is_ready or any(map(_is_a_runtime, pids)):
            raise PilotcgError("pilotcg cannot tell whether the job is in a container")
    innermost = max(jobs, key=_depth)
    if innermost.has_other_restraints and not innermost.is_apart:
        raise PilotcgError("the job runs under restraints that pilotcg cannot give its hook")
    return innermost if innermost.is_apart else None
