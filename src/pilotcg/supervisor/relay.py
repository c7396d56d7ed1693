"""Passes each signal to the payload exactly once.

The payload stays in the supervisor's process group, so that terminals and job control work as they
would without pilotcg. A signal sent to the group therefore reaches it directly, and one sent to the
supervisor alone must be forwarded, but the kernel does not say which kind a signal was. A witness
does: an idle `cat` in the same group with every signal blocked. What is pending on it went to the group.
"""

from __future__ import annotations

import os

from pilotcg.linux import proc
from pilotcg.linux.signals import signal
from pilotcg.supervisor.child import Child
from pilotcg.wire.protocol import WITNESS_MARK

ALL_SIGNALS = signal.valid_signals()
_FROM_KERNEL = 0x80
_JOB_CONTROL_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_JOB_CONTROL_STOPS)


class Relay:
    """Every signal must be blocked for as long as this is in use."""

    def __init__(self, payload: Child) -> None:
        self.payload = payload
        self.side_tasks: list[Child] = []
        self.signals_received = 0
        self._witness: tuple[int, int] | None = None  # its pid, and the pipe that keeps it alive
        self._seen_by_old_witness: set[int] = set()
        self._asked_to_stop = False
        self._stopped_by: int | None = None
        self._replace_witness()

    def _replace_witness(self) -> None:
        """A pending signal cannot be cleared from outside, so a witness serves once."""
        old, self._witness = self._witness, None
        stdin, keeper = os.pipe()
        actions = [
            (os.POSIX_SPAWN_DUP2, stdin, 0),
            (os.POSIX_SPAWN_DUP2, stdin, 1),
            (os.POSIX_SPAWN_CLOSE, 2),
        ]
        name, _, value = WITNESS_MARK.partition("=")
        try:
            self._witness = os.posix_spawn("/bin/cat", ["cat"], {name: value}, file_actions=actions), keeper
        except OSError:
            os.close(keeper)
        os.close(stdin)
        if old:
            saw = proc.status(old[0])
            self._seen_by_old_witness |= {n for n in signal.sigpending() if proc.has_signal(saw, n, "ShdPnd")}
            os.close(old[1])
            os.kill(old[0], signal.SIGKILL)

    def dismiss_witness(self) -> None:
        if self._witness:
            pid, keeper = self._witness
            self._witness = None
            os.close(keeper)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _went_to_the_group(self, number: int, code: int) -> bool:
        if number in self._seen_by_old_witness:
            self._seen_by_old_witness.remove(number)
            return True
        if self._witness is None:
            return code == _FROM_KERNEL and number in _FROM_TERMINAL
        # The kernel signals a group's newest member first, so the witness never lags behind.
        if not proc.has_signal(proc.status(self._witness[0]), number, "ShdPnd"):
            return False
        self._replace_witness()
        return True

    def await_signal(self, seconds: float | None) -> None:
        """Handle one signal, or return after `seconds`. Sockets wake this with SIGIO."""
        # Not sigtimedwait, which in Python returns garbage if a stop or a freeze outlasts its time-out.
        signal.setitimer(signal.ITIMER_REAL, 0 if seconds is None else max(seconds, 0.001))
        info = signal.sigwaitinfo(ALL_SIGNALS)
        number = info.si_signo
        is_ours = number in (signal.SIGALRM, signal.SIGIO) and info.si_code > 0
        if number == signal.SIGCHLD:
            self.reap()
        elif not is_ours and info.si_pid != os.getpid():
            self._pass_on(number, info.si_code)
        if self._asked_to_stop and self._stopped_by:
            self._stop_too(self._stopped_by)

    def _pass_on(self, number: int, code: int) -> None:
        self.signals_received += 1
        if number in _JOB_CONTROL_STOPS or number == signal.SIGCONT:
            self._asked_to_stop = number != signal.SIGCONT
        if not self.payload.has_ended:
            has_it = self._went_to_the_group(number, code) and os.getpgid(self.payload.pid) == os.getpgrp()
            if not has_it:
                try:
                    os.kill(self.payload.pid, number)
                except PermissionError:
                    pass

    def _stop_too(self, number: int) -> None:
        """A shell takes the job for stopped only when this process is."""
        self._asked_to_stop, self._stopped_by = False, None
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                if pid == self.payload.pid:
                    stop = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
                    self._stopped_by = stop if stop in _JOB_CONTROL_STOPS else None
                continue
            for child in (self.payload, *self.side_tasks):
                if child.pid == pid:
                    child.wait_status = status
            if self._witness and self._witness[0] == pid:
                os.close(self._witness[1])
                self._witness = None
