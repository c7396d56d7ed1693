"""`start --foreground` lives exactly as long as its manager."""

import contextlib
import os
import signal
import subprocess

import pytest
from support import PATIENCE, is_alive

from pilotcg.linux import proc
from pilotcg.wire import client

pytestmark = pytest.mark.long


def start_in_foreground(pilot, **popen):
    command = [*pilot.command, *map(str, pilot.start_arguments()), "--foreground"]
    process = pilot.spawn(command, stderr=subprocess.PIPE, text=True, **popen)
    assert any("to book" in line for line in process.stderr)
    return process


def full_pipe():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    for end in (reader, writer):
        os.set_blocking(end, True)
    return reader, writer


def assert_ends_after_its_keepers(process, status):
    assert process.wait(PATIENCE) == 0
    assert not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"])
    assert "Traceback" not in process.communicate()[1]


def test_sigterm_does_what_stop_does(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    process = start_in_foreground(pilot, stdout=subprocess.PIPE)
    assert process.stdout.read().count("export ") == 3
    run, status = pilot.resident(1, state_dir=pilot.state_dir), pilot.status()
    assert mode == "admin" or proc.stat(status["watchdog_pid"]).parent == process.pid
    process.terminate()
    assert_ends_after_its_keepers(process, status)
    assert run.report["cause"] == "pilot_stopped"
    assert not (pilot.state_dir / "journal.jsonl").is_symlink()
    assert [entry["report"] for entry in pilot.entries()] == [run.report]


@pytest.mark.parametrize("ending", ["signal", "stop", "signal and stop"])
def test_an_early_end_leaves_no_keeper_behind(new_pilot, mode, ending):
    pilot = new_pilot(mode, start=False)
    reader, writer = full_pipe()  # holds `start` at its exports
    process = start_in_foreground(pilot, stdout=writer)
    os.close(writer)
    status = pilot.status()
    os.kill(status["watchdog_pid"], signal.SIGSTOP)  # so that it is slow to end; it wakes itself

    if "signal" in ending:
        process.terminate()
    if "stop" in ending:
        client.ask(str(pilot.state_dir), {"op": "stop"})
    with open(reader, "rb") as exports:
        exports.read()
    assert_ends_after_its_keepers(process, status)


def test_neither_a_suspension_nor_a_hangup_under_nohup_stops_it(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    process = start_in_foreground(
        pilot, stdout=subprocess.PIPE, before=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    process.stdout.read()
    for number in (signal.SIGHUP, signal.SIGSTOP, signal.SIGCONT):
        process.send_signal(number)
        assert pilot.run(["sleep", "0.3"], state_dir=pilot.state_dir).code == 0  # longer than its naps
    status = pilot.status()
    process.terminate()
    assert_ends_after_its_keepers(process, status)
