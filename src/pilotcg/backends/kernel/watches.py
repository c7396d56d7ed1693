"""Wakes the manager when a brake is touched or a limit is written."""

from __future__ import annotations

import os
import select
from collections.abc import Callable

from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.inotify import Inotify
from pilotcg.serving.loop import Loop
from pilotcg.serving.timers import Alarm, log

_PROMPT_REST = 0.01
_LONGEST_REST = 0.1


class BrakeWatch:
    """Waits on memory.events.local itself, so it needs no inotify instance.

    Page cache touches a brake many times a second. After each call the watch rests, for longer
    the more often it is woken; the brake holds a real runaway meanwhile.
    """

    def __init__(self, loop: Loop, cgroup: Cgroup, callback: Callable[[], object]) -> None:
        name = "memory.events.local" if cgroup.has("memory.events.local") else "memory.events"
        self._fd = os.open(cgroup.file(name), os.O_RDONLY)
        self._loop, self._callback = loop, callback
        self._rest = _PROMPT_REST
        self._resume = Alarm(loop, self._listen)
        self._seen = os.pread(self._fd, 512, 0)
        self._listen()

    def _listen(self) -> None:
        if os.pread(self._fd, 512, 0) != self._seen:
            self._rest = min(self._rest * 2, _LONGEST_REST)
            self._wake()
        else:
            self._rest = _PROMPT_REST
            self._loop.watch(self._fd, self._wake, select.EPOLLPRI)

    def _wake(self) -> None:
        self._loop.unwatch(self._fd)
        try:
            self._seen = os.pread(self._fd, 512, 0)
        except OSError:
            return  # the cgroup has been removed
        self._resume.within(self._rest)
        self._callback()

    def close(self) -> None:
        self._resume.cancel()
        self._loop.unwatch(self._fd)
        os.close(self._fd)


class WriteWatches:
    """One inotify instance for all payloads. Without one, the periodic look finds tampering."""

    def __init__(self, loop: Loop) -> None:
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._inotify: Inotify | None = None
        self.problem: str | None = None
        try:
            self._inotify = Inotify()
            loop.watch(self._inotify.fd, self._notify)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self.problem is None:
            self.problem = f"no inotify ({error.strerror}): tampering with limits is found by polling"
            log.warning(self.problem)

    def _notify(self) -> None:
        assert self._inotify
        for callback in {self._callbacks[w] for w in self._inotify.written() if w in self._callbacks}:
            callback()

    def add(self, paths: list[str], callback: Callable[[], object]) -> list[int]:
        watches: list[int] = []
        try:
            if self._inotify:
                watches.extend(map(self._inotify.watch, paths))
        except OSError as error:
            self._give_up(error)
        self._callbacks.update(dict.fromkeys(watches, callback))
        return watches

    def remove(self, watches: list[int]) -> None:
        for watch in watches:
            if self._callbacks.pop(watch, None) and self._inotify:
                self._inotify.forget(watch)
