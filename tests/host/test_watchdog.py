"""The watchdog's place among the pilot's processes, and its patience."""

import os
import signal
import time

import psutil

from pilotcg.pilot import Pilot


def test_a_python_pilots_watchdog_is_its_child_and_no_orphan(tmp_path):
    with Pilot.start(memory=400, mode="polling", state_dir=tmp_path) as pilot:
        assert psutil.Process(pilot.status()["watchdog_pid"]).ppid() == os.getpid()


def test_a_manager_that_keeps_crashing_is_replaced_more_and_more_slowly(new_pilot):
    pilot = new_pilot("polling")
    for _ in range(6):
        began = time.monotonic()
        pilot.await_new_manager(pilot.signal_manager(signal.SIGKILL))
    assert time.monotonic() - began >= 1.25
