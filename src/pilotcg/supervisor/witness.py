"""An idle `cat` with every signal blocked. What is pending on it was sent to more than the supervisor."""

from __future__ import annotations

import os

from pilotcg.linux import proc
from pilotcg.linux.signals import signal
from pilotcg.wire.protocol import WITNESS_MARK


class Witness:
    """In the supervisor's process group, or `apart` from it, where only a signal to every process finds it."""

    def __init__(self, *, apart: bool = False) -> None:
        self._apart = apart
        self.pid: int | None = None
        self._pipe = -1  # keeps it alive
        self._seen_earlier: set[int] = set()
        self._start()

    def _start(self) -> None:
        stdin, self._pipe = os.pipe()
        actions = [*((os.POSIX_SPAWN_DUP2, stdin, fd) for fd in (0, 1)), (os.POSIX_SPAWN_CLOSE, 2)]
        mark = dict([WITNESS_MARK.split("=")])
        try:
            if self._apart:
                self.pid = os.posix_spawn("/bin/cat", ["cat"], mark, file_actions=actions, setpgroup=0)
            else:
                self.pid = os.posix_spawn("/bin/cat", ["cat"], mark, file_actions=actions)
        except OSError:
            self.forget()
        os.close(stdin)

    def forget(self) -> None:
        os.close(self._pipe)
        self.pid = None

    def dismiss(self) -> None:
        if pid := self.pid:
            self.forget()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def saw(self, number: int) -> bool:
        """Whether it has got this signal since the last call.

        Nothing can clear its pending signal, so the `cat` is replaced.
        """
        if number in self._seen_earlier:
            self._seen_earlier.remove(number)
            return True
        if not (self.pid and proc.has_signal(proc.status(self.pid), number, "ShdPnd")):
            return False
        old, old_pipe = self.pid, self._pipe
        self._start()
        pending = proc.status(old)
        self._seen_earlier |= {n for n in signal.sigpending() if proc.has_signal(pending, n, "ShdPnd")}
        os.close(old_pipe)
        os.kill(old, signal.SIGKILL)
        os.waitpid(old, 0)
        return True
