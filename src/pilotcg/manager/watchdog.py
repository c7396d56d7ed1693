"""The manager's parent. When the manager dies or falls silent, it lifts every brake and starts another.

    watchdog PLAN_FD LEDGER_FD

It says `ready` on standard output, once. It imports only the standard library, to stay small.
"""

from __future__ import annotations

import _thread
import os
import select
import sys
import time

from pilotcg import boot
from pilotcg.base import text
from pilotcg.errors import Incompatible
from pilotcg.linux import brakes, files, libc, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import ignore_notices, signal
from pilotcg.wire import plan, statedir
from pilotcg.wire.ledger import Ledger

BEAT, READY, DONE = b".", b"R", b"D"
BEAT_SECONDS = 1.0
HOPELESS = 78  # the exit status of a manager whose successor would fail in the same way
_SILENCE_SECONDS = 5.0
_STARTUP_SECONDS = 60.0
# Silence is counted in ticks, not read off the clock: time that the whole slot spent frozen is no silence.
_TICK_SECONDS = 1.0
_MOST_FAILED_STARTS = 20
_STABLE_SECONDS = 30.0  # a manager that ends sooner is replaced a little later each time
# A SIGSTOP discards a SIGCONT that is still pending, and the timer that sent it then never fires again.
# So the timers are restarted at every tick, and the second one stands in for a first that was lost.
_WAKING_SECONDS = (2, 10)


def tell(line: str) -> None:
    """Log a line from a thread, since the log's disk may hang."""
    try:
        _thread.start_new_thread(text.tell, (line,))
    except RuntimeError:
        text.tell(line)


def _never_stay_stopped() -> list[libc.SignalTimer]:
    signal.signal(signal.SIGCONT, lambda *_: None)  # a timer whose signal is ignored may not be re-armed
    try:
        return [libc.SignalTimer(seconds, signal.SIGCONT) for seconds in _WAKING_SECONDS]
    except OSError as error:
        tell(f"watchdog: if it is stopped, it will stay so: {error}")
        return []


def _forbid_revival(directory: str) -> None:
    try:
        os.unlink(os.path.join(directory, statedir.PLAN))
    except OSError:
        pass


class Watchdog:
    def __init__(self, shared_fds: list[str]) -> None:
        self._shared_fds = shared_fds
        self._plan = plan.read(int(shared_fds[0]))
        self._manager = 0
        self._was_ever_ready = os.fstat(int(shared_fds[1])).st_size > 0
        self._failed_starts = self._quick_ends = 0
        self._is_done = False
        self._wakers = _never_stay_stopped()

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, self._forward)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if path := self._plan["manager_cgroup"]:
            Cgroup(path).try_write("cgroup.procs", 0)
        if self._was_ever_ready:  # an earlier watchdog and its manager have gone
            self._release_payloads()
        while self._failed_starts < _MOST_FAILED_STARTS:
            self._failed_starts += 1
            exit_code, began = None, time.monotonic()
            try:
                exit_code = self._tend_one_manager()
            except OSError as error:
                tell(f"watchdog: cannot start a manager: {error}")
            if exit_code == 0 or self._is_done:
                return 0
            self._release_payloads()
            if not self._was_ever_ready:
                return 1
            if exit_code == HOPELESS:
                break
            self._quick_ends = self._quick_ends + 1 if time.monotonic() < began + _STABLE_SECONDS else 0
            time.sleep(min(5.0, 0.25 * max(0, self._quick_ends - 1)))
        self._release_payloads(for_good=True)
        _forbid_revival(self._plan["directory"])
        text.tell("watchdog: no manager can run; payloads keep their hard limits")
        return 1

    def _forward(self, number: int, _frame: object) -> None:
        if self._manager:
            os.kill(self._manager, number)

    def _release_payloads(self, *, for_good: bool = False) -> None:
        if pool := self._plan["pool"]:
            owns_brakes = self._plan["owns_payload_brakes"]
            brakes.release_payloads(Cgroup(pool), own_their_brakes=owns_brakes, for_good=for_good)
        if for_good and (pilots := self._plan["pilot_cgroup"]):
            brakes.release_pilot(Cgroup(pilots).parent, Cgroup(pilots))

    def _tend_one_manager(self) -> int | None:
        """Start a manager, watch it until it ends, and return its exit code."""
        beats, their_end = os.pipe()
        try:
            os.set_inheritable(their_end, True)
            command = [*boot.command_for("pilotcg.manager.main"), *self._shared_fds, str(their_end)]
            no_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            try:
                self._manager = os.posix_spawn(command[0], command, os.environ, file_actions=no_stdout)
            finally:
                os.close(their_end)
            fell_silent = self._listen(beats)
            manager, self._manager = self._manager, 0
            if fell_silent:
                tell("watchdog: the manager fell silent")
                os.kill(manager, signal.SIGKILL)
                self._release_payloads()  # at once: reaping it can take a while
            return self._reap(manager)
        finally:
            os.close(beats)

    def _listen(self, beats: int) -> bool:
        """True if the manager fell silent. Time that it waits for a CPU does not count, since a successor would wait too."""
        ticks, patience, queued_before = 0, _STARTUP_SECONDS, 0.0
        while True:
            for timer in self._wakers:
                timer.restart()
            if not select.select([beats], [], [], _TICK_SECONDS)[0]:
                ticks = 0 if self._pilot_is_suspended() else ticks + 1
                _, queued = proc.thread_times(self._manager) or (0, 0.0)
                if ticks <= 1:
                    queued_before = queued
                if ticks * _TICK_SECONDS - (queued - queued_before) >= patience:
                    return True
            elif heard := os.read(beats, 4096):
                ticks, patience = 0, _SILENCE_SECONDS
                self._is_done |= DONE in heard
                if READY in heard:
                    self._announce_ready()
            else:
                return False

    def _pilot_is_suspended(self) -> bool:
        """Whether the manager was stopped together with every supervisor, or with the pilot if there is none."""
        if not proc.is_stopped(self._manager):
            return False
        saved = Ledger(int(self._shared_fds[1])).inherited.values()
        supervisors = [
            proc.Process(*each["supervisor_identity"]) for each in saved if "main_identity" in each
        ]
        pids = [each.pid for each in supervisors if each.is_alive()] or [(self._plan["pilot"] or (0, 0))[0]]
        return all(map(proc.is_stopped, pids))

    def _announce_ready(self) -> None:
        self._was_ever_ready, self._failed_starts = True, 0
        try:
            os.write(1, b"ready\n")
        except OSError:
            pass
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.close(null)

    def _reap(self, manager: int) -> int | None:
        """Its exit code. A manager stuck in the kernel is left behind, and reaped with a later one."""
        for _ in range(400):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == manager:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.005)
        return None


def main() -> int:
    ignore_notices()  # and so does each manager, which inherits that
    files.fill_standard_fds()
    try:
        return Watchdog(sys.argv[1:3]).run()
    except Incompatible as error:
        text.tell(f"watchdog: {error}")
        return HOPELESS
