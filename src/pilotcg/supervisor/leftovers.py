"""The processes that outlive a payload's main one, such as the `gzip` in `cmd > >(gzip >out.gz)`."""

from __future__ import annotations

import os

from pilotcg.base.clock import attempts
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay

_SECONDS_TO_OBEY = 2.0
_KILL_SECONDS = 5.0


class Leftovers:
    """Without a cgroup the leftovers are this process's descendants, so the witnesses must be dismissed first."""

    def __init__(self, cgroup: str | None, relay: Relay) -> None:
        self._job, self._relay = Cgroup(f"{cgroup}/job") if cgroup else None, relay

    def _any(self) -> bool:
        has_children = self._relay.reap()
        return self._job.is_populated() if self._job else has_children

    def pids(self) -> list[int]:
        if not self._any():
            return []
        return self._job.pids() if self._job else proc.descendants(os.getpid())

    def signal(self, number: int) -> int:
        processes = list(filter(None, map(proc.Process.find, self.pids())))
        for process in processes:
            process.signal(number)
        return len(processes)

    def let_finish(self, seconds: float, link: Link) -> int:
        """Give them time, and then ask them to end. Returns how many had to be asked."""
        self._relay.is_asked_to_end = False
        self._wait(seconds, link)
        if count := self.signal(signal.SIGTERM):
            self._wait(min(seconds, _SECONDS_TO_OBEY), link)
        return count

    def _wait(self, seconds: float, link: Link) -> None:
        """Time in which the payload is paused, or frozen for a hook, does not count."""
        while seconds > 0 and self._any() and not self._relay.is_asked_to_end:
            began = link.clock.now()
            link.wait(lambda: self._relay.is_asked_to_end or not self._any(), 0.05)
            if self._job:
                is_held = self._job.parent.counters("cgroup.events").get("frozen")
            else:  # only a warning event shows that the SIGSTOP was the manager's
                is_held = any(event["event"] == "warning" for event in link.events) and self._is_stopped()
            seconds -= 0 if is_held else link.clock.now() - began

    def _is_stopped(self) -> bool:
        return all(map(proc.is_stopped, self.pids()))

    def kill(self) -> list[int]:
        """For when there is no manager to do it. Returns those that survive."""
        for _ in attempts(_KILL_SECONDS, 0.01):
            if not self.signal(signal.SIGKILL):
                break
        return self.pids()
