"""Pushes a paused payload out to swap."""

from __future__ import annotations

import contextlib
import threading
import time

from pilotcg.base.units import MIB
from pilotcg.linux.cgroup import Cgroup

_STEP = 32 * MIB
_MOST_VAIN_TRIES = 3


class Swapper:
    """Moves a paused payload to swap from a thread, because the kernel does the reclaiming in whoever asks for it."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup, self._is_wanted = cgroup, False
        self._thread: threading.Thread | None = None
        self.is_refused = False  # the kernel will move no more

    def want(self, is_wanted: bool) -> None:
        self.is_refused &= is_wanted
        self._is_wanted = is_wanted
        if is_wanted and not (self.is_refused or (self._thread and self._thread.is_alive())):
            self._thread = threading.Thread(target=self._work, daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # no thread is to be had
                self.is_refused = True

    def _unmoved(self) -> int:
        """Pages on their way to a slow disk already have their place there."""
        stat = self._cgroup.memory()
        return stat.used - stat.swap_cached

    def _work(self) -> None:
        vain_tries = 0
        with contextlib.suppress(OSError):
            while self._is_wanted and (before := self._unmoved()) > MIB:
                if (
                    self._cgroup.try_write("memory.reclaim", min(before, _STEP))
                    or self._unmoved() < before - MIB
                ):
                    vain_tries = 0
                elif (vain_tries := vain_tries + 1) < _MOST_VAIN_TRIES:
                    time.sleep(0.05)
                else:
                    self.is_refused = self._is_wanted
                    return
