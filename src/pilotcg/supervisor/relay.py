"""Passes each signal to the payload exactly once.

A signal sent to the supervisor alone must be forwarded, and one that the payload got too must not, but the
kernel does not say which kind a signal was. Witnesses do.

A batch system starts its job as the leader of a process group, and scripts rely on that with `kill -- -$$`.
So where the supervisor leads a group, the payload gets one of its own, and signals to the first are passed on
to the second. On a terminal it stays in the supervisor's group, so that job control works.
"""

from __future__ import annotations

import os
import time

from pilotcg.batch import slurm
from pilotcg.linux import proc
from pilotcg.linux.signals import signal
from pilotcg.supervisor.child import Child
from pilotcg.supervisor.witness import Witness

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

ALL_SIGNALS = signal.valid_signals()
_FROM_KERNEL = 0x80
_JOB_CONTROL_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_JOB_CONTROL_STOPS)
_ONE_BY_ONE_SECONDS = 0.03  # for a sender that goes through the job's processes to reach the witnesses too
_SAME_ROUND_SECONDS = 1.0  # and to get from the payload to this process, on a busy machine


def has_children() -> bool:
    """Whether any process but its payload's could become this one's child: it has one already, or is the first."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return os.getpid() == 1
    return True


def leadership() -> Callable[[], object] | None:
    """If this process leads a session or a group and has no terminal, the call that makes a child lead one too."""
    own = proc.stat(os.getpid())
    if os.getpgrp() != os.getpid() or own is None or own.has_terminal:
        return None
    return os.setsid if os.getsid(0) == os.getpid() else os.setpgrp


class Relay:
    """Every signal must be blocked for as long as this is in use."""

    def __init__(self, payload: Child, *, payload_leads: bool, has_other_children: bool) -> None:
        self.payload, self.has_other_children = payload, has_other_children
        self.cpu_seconds = 0.0  # of the payload's processes that it has reaped
        self.side_tasks: list[Child] = []
        self.signals_received = self.times_continued = 0  # the first leaves SIGCONT out
        self.is_asked_to_end = False
        self.was_ever_asked_to_end = self.was_terminated_as_a_whole = False
        self.was_terminated = False  # a notebook goes on after SIGINT, so that does not count
        self.list_pool_processes: Callable[[], list[int]] = list
        self.on_signal: Callable[[], object] = lambda: None
        self._in_group = Witness()
        self._apart = Witness(apart=True) if payload_leads else None
        self._asked_to_stop = False
        self._died_of_sigterm_at: float | None = None
        self._stopped_by: int | None = None

    def dismiss_witnesses(self) -> None:
        for witness in filter(None, (self._in_group, self._apart)):
            witness.dismiss()

    def _recipients(self, number: int, code: int, sender: int) -> list[int]:
        """Whom to pass the signal on to: pids, or a negative number for a process group."""
        # The kernel signals a group's newest member first, so the witness never lags behind such a signal.
        went_further = self._in_group.saw(number)
        if (self._apart or not went_further) and code != _FROM_KERNEL:
            time.sleep(_ONE_BY_ONE_SECONDS)
            went_further = went_further or self._in_group.saw(number)
        if self._in_group.pid is None:
            went_further = code == _FROM_KERNEL and number in _FROM_TERMINAL
        went_to_everyone = bool(self._apart and self._apart.saw(number))
        is_relayed = slurm.is_relay(sender)
        if not (went_further or is_relayed):
            return [self.payload.pid]
        self.was_terminated_as_a_whole |= number == signal.SIGTERM and self.was_terminated
        if is_relayed:
            return []
        if slurm.is_step_daemon(sender) and (pids := self.list_pool_processes()):
            return pids
        if self._apart:
            return [] if went_to_everyone else [-self.payload.pid]
        return [] if os.getpgid(self.payload.pid) == os.getpgrp() else [self.payload.pid]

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
            self._pass_on(number, info.si_code, info.si_pid)
        if self._asked_to_stop and self._stopped_by:
            self._stop_too(self._stopped_by)

    def _pass_on(self, number: int, code: int, sender: int) -> None:
        self.signals_received += number != signal.SIGCONT
        self.times_continued += number == signal.SIGCONT
        if number == signal.SIGTERM and self._reached_the_payload_first(sender):
            self.was_ever_asked_to_end = self.was_terminated = self.was_terminated_as_a_whole = True
            self.on_signal()
            return
        self.is_asked_to_end |= number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
        self.was_ever_asked_to_end |= self.is_asked_to_end or number in (signal.SIGHUP, signal.SIGXCPU)
        self.was_terminated |= number == signal.SIGTERM and not self._is_payloads_own(sender)
        if number not in (signal.SIGCONT, signal.SIGWINCH, signal.SIGURG, *_JOB_CONTROL_STOPS):
            self.on_signal()
        if number in _JOB_CONTROL_STOPS or number == signal.SIGCONT:
            self._asked_to_stop = number != signal.SIGCONT
        for recipient in [] if self.payload.has_ended else self._recipients(number, code, sender):
            try:
                os.kill(recipient, number)
            except (PermissionError, ProcessLookupError):
                pass

    def _reached_the_payload_first(self, sender: int) -> bool:
        """Whether a SIGTERM is from an outsider who goes through all processes, and has just ended the main one."""
        if self._died_of_sigterm_at is None or self.was_terminated or sender == self.payload.pid:
            return False
        is_soon = time.monotonic() < self._died_of_sigterm_at + _SAME_ROUND_SECONDS
        # A sender in another pid namespace has no pid here. One that has gone may have been the payload's.
        is_known = sender == 0 or proc.stat(sender) is not None
        return is_soon and is_known and sender not in proc.descendants(os.getpid())

    def _is_payloads_own(self, sender: int) -> bool:
        """A script may end its helpers with `kill 0`, and then exit at once."""
        return sender == self.payload.pid or self.payload.has_ended

    def _stop_too(self, number: int) -> None:
        """A shell takes the job for stopped only when this process is."""
        self._asked_to_stop, self._stopped_by = False, None
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def reap(self) -> bool:
        """Whether any child is left."""
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                if pid == self.payload.pid:
                    stop = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None
                    self._stopped_by = stop if stop in _JOB_CONTROL_STOPS else None
                continue
            is_side_task = any(task.pid == pid for task in self.side_tasks)
            if pid == self.payload.pid or not (self.has_other_children or is_side_task):
                self.cpu_seconds += used.ru_utime + used.ru_stime
            if pid == self.payload.pid and os.waitstatus_to_exitcode(status) == -signal.SIGTERM:
                self._died_of_sigterm_at = time.monotonic()
            for child in (self.payload, *self.side_tasks):
                if child.pid == pid:
                    child.wait_status = status
            for witness in filter(None, (self._in_group, self._apart)):
                if witness.pid == pid:
                    witness.forget()
