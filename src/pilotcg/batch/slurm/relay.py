"""Passes Slurm's signals on to the processes below a task, which Slurm does not list: `relay TASK KILL_FD`.

It runs as root beside slurmstepd, where SignalChildrenProcesses=yes brings it each signal that is meant for the whole job.
SIGKILL cannot be passed on, so a child waits in the task for the relay's death, and then kills all that is there.
Neither needs the site service, and both stay until the step ends.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from pilotcg import boot
from pilotcg.batch import slurm
from pilotcg.errors import PilotcgError
from pilotcg.linux import files, proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.slot import MANAGER_LEAF

_LOOK_SECONDS = 10


def ensure(slot: Cgroup) -> None:
    """Call this from inside the slot, before its processes are moved. Only root can open the file that it locks."""
    import subprocess

    if not (slurm.is_task(slot) and slurm.step_daemon(slot.path)):
        return
    with open(slot.file("cgroup.kill"), "wb", buffering=0) as kill:
        if not files.lock(kill.fileno()):
            return
        command = [*boot.command_for(__name__), slot.path, str(kill.fileno())]
        quiet = subprocess.DEVNULL
        relay = subprocess.Popen(
            command,
            stdin=quiet,
            stdout=subprocess.PIPE,
            stderr=quiet,
            pass_fds=[kill.fileno()],
            cwd="/",
            start_new_session=True,
        )
    if not (relay.stdout and relay.stdout.readline()):
        raise PilotcgError("the relay for Slurm's signals did not start")


def _pass_on(number: int, task: Cgroup) -> None:
    """Through pidfds, so that a pid which is used again meanwhile gets nothing."""

    def members() -> set[int]:
        return {pid for child in task.children() if child.name != MANAGER_LEAF for pid in child.pids()}

    with contextlib.ExitStack() as cleanup:
        handles = {}
        for pid in members():
            with contextlib.suppress(OSError):
                handles[pid] = os.pidfd_open(pid)
                cleanup.callback(os.close, handles[pid])
        still_there = members()
        for handle in (handles[pid] for pid in handles if pid in still_there):
            with contextlib.suppress(OSError):
                signal.pidfd_send_signal(handle, number)


def _guard(life_line: int, kill: int) -> None:
    """The relay sends a byte once it is in its place, so that one which fails to start kills nothing."""
    os.close(1)
    if os.read(life_line, 1):
        os.read(life_line, 1)
        os.write(kill, b"1")


def main() -> int:
    task, kill, every = Cgroup(sys.argv[1]), int(sys.argv[2]), signal.valid_signals()
    daemon = proc.Process.find(slurm.step_daemon(task.path) or 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, every)
    files.try_write("/proc/self/oom_score_adj", -1000)
    theirs, ours = os.pipe()
    if os.fork() == 0:
        os.close(ours)
        _guard(theirs, kill)
        return 0
    Cgroup(f"{slurm.step_of(task.path)}/slurm").write("cgroup.procs", 0)
    os.write(ours, b".")
    with contextlib.suppress(BrokenPipeError):  # the start was given up, which must not end the job
        os.write(1, b"ready\n")
    signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS, _LOOK_SECONDS)
    while daemon and daemon.is_alive():
        if (heard := signal.sigwaitinfo(every)).si_pid == daemon.pid and heard.si_uid == 0:
            with contextlib.suppress(OSError):
                _pass_on(heard.si_signo, task)
    return 0
