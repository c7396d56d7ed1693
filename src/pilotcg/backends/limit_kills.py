"""The kill at a payload's limit, where a backend does it instead of the kernel."""

from __future__ import annotations

import signal

from pilotcg.backends.base import Enclosure, Spec
from pilotcg.linux import proc


class LimitKiller:
    def __init__(self, enclosure: Enclosure, spec: Spec) -> None:
        self._enclosure, self._spec = enclosure, spec
        self._last_killed: int | None = None

    def kill(self, *, whole_group: bool) -> None:
        largest = [] if whole_group else proc.largest(self._enclosure.pids())
        if not largest:
            self._spec.before_kill(None)
            self._enclosure.kill()
            return
        pid = largest[0][0]
        if pid != self._last_killed:  # it takes a moment to die
            self._last_killed = pid
            self._spec.before_kill(pid)
        proc.signal_if(pid, signal.SIGKILL, lambda: self._enclosure.holds(pid))
