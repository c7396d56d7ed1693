"""The processes that outlive a payload's main one, such as the `gzip` in `cmd > >(gzip >out.gz)`."""

from __future__ import annotations

import os
import time

from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay

_SECONDS_TO_OBEY = 2.0
_KILL_SECONDS = 5.0


class Leftovers:
    """Use it once the witnesses have gone. Without a cgroup they are this process's descendants."""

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
        deadline = time.monotonic() + seconds
        while self._any() and time.monotonic() < deadline and not self._relay.is_asked_to_end:
            link.wait(lambda: self._relay.is_asked_to_end or not self._any(), 0.05)

    def kill(self) -> list[int]:
        """For when there is no manager to do it. Returns those that survive."""
        deadline = time.monotonic() + _KILL_SECONDS
        while self.signal(signal.SIGKILL) and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.pids()
