"""The watchdog's place among the pilot's processes, and its patience."""

import os
import signal
import time
from pathlib import Path

import psutil
from support import state_of, wait_for

from pilotcg.linux import libc
from pilotcg.pilot import Pilot

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207


def test_a_python_pilots_watchdog_is_its_child_and_no_orphan(tmp_path):
    with Pilot.start(memory=400, mode="polling", state_dir=tmp_path) as pilot:
        assert psutil.Process(pilot.status()["watchdog_pid"]).ppid() == os.getpid()


def test_a_manager_that_keeps_crashing_is_replaced_more_and_more_slowly(new_pilot):
    pilot = new_pilot("polling")
    for _ in range(6):
        began = time.monotonic()
        pilot.await_new_manager(pilot.signal_manager(signal.SIGKILL))
    assert time.monotonic() - began >= 1.25


def is_pending(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def test_a_stop_that_discards_the_timers_sigcont_does_not_stop_the_watchdog_for_good(tmp_path):
    """A tracer holds the watchdog for as long as a busy node might, between the timer's signal and its delivery."""
    with Pilot.start(memory=400, mode="polling", state_dir=tmp_path) as pilot:
        watchdog = pilot.status()["watchdog_pid"]
        try:
            libc.call("ptrace", PTRACE_SEIZE, watchdog, 0, 0)
            libc.call("ptrace", PTRACE_INTERRUPT, watchdog, 0, 0)
            wait_for(lambda: state_of(watchdog) == "t" and is_pending(watchdog, signal.SIGCONT))
            os.kill(watchdog, signal.SIGSTOP)
            libc.call("ptrace", PTRACE_DETACH, watchdog, 0, 0)
            wait_for(lambda: state_of(watchdog) == "T", "the stop")
            wait_for(lambda: state_of(watchdog) == "S", "the watchdog to go on")
        finally:
            os.kill(watchdog, signal.SIGCONT)
