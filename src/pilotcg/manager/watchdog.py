"""The manager's parent. When the manager dies or falls silent, it lifts every brake and starts another.

    watchdog PLAN_FD LEDGER_FD [--detach]

It says `ready` on standard output, once. It imports only the standard library, to stay small.
"""

from __future__ import annotations

import os
import select
import sys
import time

from pilotcg import boot
from pilotcg.base.text import tell
from pilotcg.errors import Incompatible
from pilotcg.linux import files, libc, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.signals import ignore_notices, signal
from pilotcg.wire import plan

BEAT, READY = b".", b"R"
BEAT_SECONDS = 1.0
HOPELESS = 78  # the exit status of a manager whose successor would fail in the same way
_SILENCE_SECONDS = 5.0
_STARTUP_SECONDS = 60.0
# Silence is counted in ticks, not read off the clock: time that the whole slot spent frozen is no silence.
_TICK_SECONDS = 1.0
_MAX_FAILURES_IN_A_ROW = 20


def release_payloads(pool: Cgroup, *, own_their_brakes: bool) -> None:
    """Lift every brake and thaw every payload, leaving only the hard limits."""
    pool.try_write("memory.high", "max")
    payloads = pool.children()
    for payload in payloads:
        if own_their_brakes:
            payload.try_write("memory.high", "max")
        payload.try_write("cgroup.freeze", 0)
        payloads += [child for child in payload.children() if child.name != "job"]


def release_pilot(pilots: Cgroup) -> None:
    for cgroup in (pilots, pilots.parent.child("pilotcg-pilot")):
        cgroup.try_write("memory.high", "max")


def _never_stay_stopped() -> None:
    signal.signal(signal.SIGCONT, lambda *_: None)  # a timer whose signal is ignored may not be re-armed
    try:
        libc.signal_every(2, signal.SIGCONT)
    except OSError as error:
        tell(f"watchdog: if it is stopped, it will stay so: {error}")


class Watchdog:
    def __init__(self, shared_fds: list[str]) -> None:
        self._shared_fds = shared_fds
        self._plan = plan.read(int(shared_fds[0]))
        self._manager = 0
        self._was_ever_ready = os.fstat(int(shared_fds[1])).st_size > 0
        self._failures = 0

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, self._forward)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _never_stay_stopped()
        if path := self._plan["manager_cgroup"]:
            Cgroup(path).try_write("cgroup.procs", 0)
        while self._failures < _MAX_FAILURES_IN_A_ROW:
            self._failures += 1
            exit_code = None
            try:
                exit_code = self._tend_one_manager()
            except OSError as error:
                tell(f"watchdog: cannot start a manager: {error}")
            if exit_code == 0:
                return 0
            self._release_payloads()
            if not self._was_ever_ready:
                return 1
            if exit_code == HOPELESS:
                break
            time.sleep(min(5.0, 0.25 * max(0, self._failures - 1)))
        if path := self._plan["pilot_cgroup"]:  # while a successor was coming, that brake kept the slot alive
            release_pilot(Cgroup(path))
        tell("watchdog: no manager can run; payloads keep their hard limits")
        return 1

    def _forward(self, number: int, _frame: object) -> None:
        if self._manager:
            os.kill(self._manager, number)

    def _release_payloads(self) -> None:
        if self._plan["pool"]:
            release_payloads(Cgroup(self._plan["pool"]), own_their_brakes=self._plan["owns_payload_brakes"])

    def _tend_one_manager(self) -> int | None:
        """Its exit code."""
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
        """True if the manager fell silent. A wait for a CPU is no silence: a successor would wait longer."""
        ticks, patience, queued_before = 0, _STARTUP_SECONDS, 0.0
        while True:
            if not select.select([beats], [], [], _TICK_SECONDS)[0]:
                ticks += 1
                queued = proc.seconds_queued(self._manager)
                if ticks == 1:
                    queued_before = queued
                if ticks * _TICK_SECONDS - (queued - queued_before) >= patience:
                    return True
            elif heard := os.read(beats, 4096):
                ticks, patience = 0, _SILENCE_SECONDS
                if READY in heard:
                    self._announce_ready()
            else:
                return False

    def _announce_ready(self) -> None:
        self._was_ever_ready, self._failures = True, 0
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
    if (
        "--detach" in sys.argv
    ):  # so that a pilot which waits for its children does not find this one among them
        if os.fork():
            os._exit(0)
        os.setsid()
    try:
        return Watchdog(sys.argv[1:3]).run()
    except Incompatible as error:
        tell(f"watchdog: {error}")
        return HOPELESS
