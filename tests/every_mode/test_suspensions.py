"""A batch system may stop all of a pilot's processes for a while. No deadline runs meanwhile."""

import contextlib
import os
import signal
import time

from support import is_alive, state_of, wait_for
from support.pilots import steps


@contextlib.contextmanager
def stopped(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_a_suspended_pilot_stays_still_and_its_linger_goes_on_afterwards(new_pilot, mode):
    pilot = new_pilot(mode, {"payload": {"linger": "8s"}})
    run = pilot.launch(["sh", "-c", '"$@" & read line', "sh", *steps("pid until:go say:whole")])
    writer, before = int(run.line()), pilot.status()
    run.go()
    wait_for(lambda: not is_alive(before["payloads"][0]["pid"]))
    with stopped([writer, run.process.pid, before["watchdog_pid"], before["manager_pid"]]):
        time.sleep(11)  # longer than the linger, and than the watchdog takes to wake and lose patience
        assert [state_of(pid) for pid in (writer, before["manager_pid"])] == ["T", "T"]
        (pilot.directory / "go").touch()
    assert (run.outcome, run.output, run.report["leftover_processes"]) == ("exited", "whole\n", 0)
    assert pilot.status()["manager_pid"] == before["manager_pid"]
