"""Runs a hook or a salvage: as the user, under a memory limit in the pool, and against a deadline."""

from __future__ import annotations

import os

from pilotcg.errors import PilotcgError, Unreachable
from pilotcg.protocol import Message
from pilotcg.supervisor.child import Child
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MANAGERS_SECONDS = 10.0


class Aides:
    def __init__(self, link: Link, relay: Relay, payload_id: str) -> None:
        self._link, self._relay, self._payload_id = link, relay, payload_id

    def _tell_manager(self, pid: int | None) -> None:
        self._link.call(lambda: {"op": "aide", "id": self._payload_id, "pid": pid}, _MANAGERS_SECONDS)

    def run(
        self, act: Callable[[Message], None], seconds: float, unless: Callable[[], object] = lambda: False
    ) -> str | None:
        """What went wrong, if anything did. An aide stuck in the kernel is left behind."""
        try:
            aide = Child(prepare=os.setsid, act=act)
        except OSError as error:
            return f"it could not be started: {error.strerror}"
        self._relay.aides = [aide]
        try:
            try:
                self._tell_manager(aide.pid)
            except Unreachable:
                _limit_memory(aide.pid)
            aide.release({"go": True})
            if not self._link.wait(lambda: aide.has_ended or unless(), seconds):
                return f"it was stopped after {seconds:g} s"
        except PilotcgError as error:
            return str(error)
        finally:
            _kill_session(aide)
            complaint = aide.complaint()
            try:
                self._tell_manager(None)
            except PilotcgError:
                pass
        if aide.wait_status and not complaint:
            code = os.waitstatus_to_exitcode(aide.wait_status)
            return f"it exited with {code}" if code > 0 else "it was killed, for its time or memory limit"
        return complaint


def _limit_memory(pid: int) -> None:
    """The next best thing to a cgroup."""
    import resource

    resource.prlimit(pid, resource.RLIMIT_DATA, (64 << 20, 64 << 20))


def _kill_session(aide: Child) -> None:
    if not aide.has_ended:
        try:
            os.killpg(aide.pid, 9)
        except (ProcessLookupError, PermissionError):
            aide.kill()
