"""Runs a hook or a salvage: as the user, under a memory limit in the pool, and against a deadline."""

from __future__ import annotations

import os

from pilotcg.errors import PilotcgError, Unreachable
from pilotcg.supervisor.child import Child
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pilotcg.wire.messages import SideTask

_MANAGERS_SECONDS = 10.0


class SideTasks:
    def __init__(self, link: Link, relay: Relay, payload_id: str) -> None:
        self._link, self._relay, self._payload_id = link, relay, payload_id

    def _tell_manager(self, pid: int | None) -> None:
        request: SideTask = {"op": "side_task", "id": self._payload_id, "pid": pid}
        self._link.call(lambda: request, _MANAGERS_SECONDS)

    def run(
        self, act: Callable[[], object], seconds: float, unless: Callable[[], object] = lambda: False
    ) -> str | None:
        """What went wrong, if anything did. A task stuck in the kernel is left behind."""
        try:
            task = Child(prepare=os.setsid, act=lambda _: act())
        except OSError as error:
            return f"it could not be started: {error.strerror}"
        self._relay.side_tasks = [task]
        try:
            try:
                self._tell_manager(task.pid)
            except Unreachable:
                _limit_memory(task.pid)
            task.release({})
            if not self._link.wait(lambda: task.has_ended or unless(), seconds):
                return f"it was stopped after {seconds:g} s"
        except PilotcgError as error:
            return str(error)
        finally:
            _kill_session(task)
            complaint = task.complaint()
            try:
                self._tell_manager(None)
            except PilotcgError:
                pass
        if task.wait_status and not complaint:
            code = os.waitstatus_to_exitcode(task.wait_status)
            return f"it exited with {code}" if code > 0 else "it was killed, for its time or memory limit"
        return complaint


def _limit_memory(pid: int) -> None:
    """Without a cgroup, a resource limit is the only way to bound the task's memory."""
    import resource

    resource.prlimit(pid, resource.RLIMIT_DATA, (64 << 20, 64 << 20))


def _kill_session(task: Child) -> None:
    if not task.has_ended:
        try:
            os.killpg(task.pid, 9)
        except (ProcessLookupError, PermissionError):
            task.kill()
