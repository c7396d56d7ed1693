"""The processes that outlive a payload's main one, such as the `gzip` in `cmd > >(gzip >out.gz)`."""

from __future__ import annotations

import os

from pilotcg.base.clock import attempts
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import signal
from pilotcg.supervisor.link import Link
from pilotcg.supervisor.relay import Relay
from pilotcg.wire import orphans

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilotcg.wire.messages import Admitted

_SECONDS_TO_OBEY = 2.0
_KILL_SECONDS = 5.0
_BUSY_SHARE_OF_A_CORE = 0.1


def _work_of(pids: list[int]) -> dict[int, tuple[int, float]]:
    """What each has written, and its CPU time."""
    return {pid: (proc.bytes_written(pid), stat.cpu_seconds) for pid in pids if (stat := proc.stat(pid))}


def _has_progressed(
    before: dict[int, tuple[int, float]], after: dict[int, tuple[int, float]], seconds: float
) -> bool:
    """Whether they have written or computed, or one waits for a disk."""
    pairs = [(before.get(pid, (0, 0.0)), now) for pid, now in after.items()]
    is_computing = sum(now[1] - then[1] for then, now in pairs) >= _BUSY_SHARE_OF_A_CORE * seconds
    return (
        is_computing or any(now[0] > then[0] for then, now in pairs) or any(map(proc.blocked_thread, after))
    )


class Leftovers:
    def __init__(self, admitted: Admitted | None, relay: Relay) -> None:
        cgroup, self._id = (admitted["cgroup"], admitted["id"]) if admitted else (None, "")
        self._job, self._relay = Cgroup(f"{cgroup}/job") if cgroup else None, relay

    def _is_payloads(self, child: int) -> bool:
        return orphans.is_payloads(
            child, os.getpid(), self._id, has_other_children=self._relay.has_other_children
        )

    def pids(self) -> list[int]:
        has_children = self._relay.reap()
        if self._job:
            return self._job.pids() if self._job.is_populated() else []
        return proc.descendants(os.getpid(), self._is_payloads) if has_children else []

    def signal(self, number: int) -> int:
        processes = list(filter(None, map(proc.Process.find, self.pids())))
        for process in processes:
            process.signal(number)
        return len(processes)

    def let_finish(self, idle_seconds: float, most_seconds: float, link: Link) -> int:
        """Wait while they make progress, and then ask them to end. Returns how many had to be asked.

        Whoever has sent them all SIGTERM times their grace, so then even idle ones are waited for.
        """
        self._relay.is_asked_to_end = False
        left, done = max(idle_seconds, most_seconds), _work_of(self.pids())
        while idle_seconds and left > 0 and self._wait(min(left, idle_seconds), link):
            before, done, left = done, _work_of(self.pids()), left - idle_seconds
            if not (self._relay.was_terminated_as_a_whole or _has_progressed(before, done, idle_seconds)):
                break
        if count := self.signal(signal.SIGTERM):
            self._wait(min(idle_seconds, _SECONDS_TO_OBEY), link)
        return count

    def _wait(self, seconds: float, link: Link) -> bool:
        """Whether they outlasted it. Time in which the payload is paused, or frozen for a hook, does not count."""
        while (pids := self.pids()) and not self._relay.is_asked_to_end:
            if seconds <= 0:
                return True
            began = link.clock.now()
            link.wait(lambda: self._relay.is_asked_to_end or not any(map(proc.Process.find, pids)), 0.1)
            if self._job:
                is_held = self._job.parent.counters("cgroup.events").get("frozen")
            else:  # only a warning event shows that the SIGSTOP was the manager's
                is_held = any(event["event"] == "warning" for event in link.events) and all(
                    map(proc.is_stopped, pids)
                )
            seconds -= 0 if is_held else link.clock.now() - began
        return False

    def kill(self) -> list[int]:
        """For when there is no manager to do it. Returns those that survive."""
        for _ in attempts(_KILL_SECONDS, 0.01):
            if not self.signal(signal.SIGKILL):
                break
        return self.pids()
