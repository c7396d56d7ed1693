"""A real D state, real thrashing, and what only looks like them."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, ROOT, counters, is_alive, state_of, wait_for
from support.pilots import steps


@contextlib.contextmanager
def frozen(disk):
    subprocess.run(["/sbin/fsfreeze", "-f", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["/sbin/fsfreeze", "-u", disk], check=True)


@pytest.mark.both_kernels
@pytest.mark.parametrize("mode", ["delegated", "polling"])
def test_a_write_to_a_frozen_filesystem_is_flagged_and_cleared_on_thaw(new_pilot, disk, mode):
    pilot = new_pilot(mode, {"stall": {"after": "2s"}})
    with frozen(disk):
        run = pilot.launch(f"write:{disk}/stuck:1 await")
        stall = wait_for(lambda: (run.status or {}).get("stall"))
        assert run.status["state"] == "stalled" and stall["kind"] == "d_state"
        place = Path(f"/proc/{run.status['pid']}/wchan").read_text()
        assert f"in {'unknown' if place == '0' else place}" in stall["detail"]  # Linux 5.10 names none
    wait_for(lambda: run.status["state"] == "running")
    assert (run.go().outcome, run.report["stalled"], run.report["stall_kind"]) == ("exited", True, "d_state")
    (disk / "stuck").unlink()


def test_sleeping_busy_frozen_and_braked_payloads_are_not_stalls(new_pilot, disk):
    pilot = new_pilot("delegated", {"stall": {"after": "1s"}, "warning": {"grace": "5m", "at": 0.5}})
    sleeping = pilot.resident(1)
    busy = pilot.launch(f"say:up rewrite_for_ever:{disk}/busy").expect("up")
    in_hook = pilot.launch("alloc:40 hold", on_warning="sleep 1000")
    braked = pilot.launch("trap:USR1 alloc:100000", 200, warn_signal="USR1").expect("got USR1")
    pid = braked.status["pid"]
    wait_for(lambda: state_of(pid) == "D" and in_hook.status["state"] == "warned")
    age = braked.status["wall_seconds"]
    wait_for(lambda: braked.status["wall_seconds"] > age + 5, "five times stall.after")
    assert [run.end().report["stalled"] for run in (sleeping, busy)] == [False, False]
    assert not [event for event in pilot.status()["events"] if "stalled" in event["text"]]
    (disk / "busy").unlink()


def test_thrashing_is_a_kind_of_its_own_and_a_job_that_is_only_slowed_is_told_what_would_do(new_pilot, disk):
    pilot = new_pilot("delegated", {"stall": {"after": "2s", "action": "kill"}})
    run = pilot.run(f"write:{disk}/mapped:100 alloc:110 thrash:{disk}/mapped", 128)
    assert (run.outcome, run.report["stall_kind"]) == ("stalled", "memory_thrash")

    slowed = pilot.launch(f"trap:TERM:exit:0 thrash:{disk}/mapped", 64)
    wait_for(lambda: (slowed.status or {}).get("stall"))
    pid = slowed.status["pid"]
    wait_for(lambda: counters(Path(f"/proc/{pid}/io"))["read_bytes:"] > 700 * MIB)
    assert (slowed.end().outcome, slowed.report["stalled"]) == (
        "exited",
        True,
    ) and "rereading" in slowed.stderr

    enough = pilot.launch(f"thrash:{disk}/mapped", slowed.report["suggested_request"] // MIB)
    wait_for(lambda: (enough.status or {}).get("wall_seconds", 0) > 6, "three times stall.after")
    assert not (enough.end().report["stalled"] or enough.report["suggested_request"])
    (disk / "mapped").unlink()


@pytest.mark.both_modes
def test_run_ends_by_a_deadline_when_its_payload_cannot_die(new_pilot, disk, mode):
    pilot = new_pilot(mode, {"stall": {"after": "1s", "action": "kill"}})
    with frozen(disk):
        run = pilot.launch(f"alloc:100 pid write:{disk}/unkillable:1", 200)
        pid = int(run.line())
        assert (run.outcome, run.report["survivors"]) == ("stalled", [pid])
        assert "run it elsewhere" in run.stderr and is_alive(pid)
        assert pilot.status()["pool"]["used"] > 100 << 20
        successor = pilot.run(["true"], name=run.name).report  # while the old cgroup cannot be removed
        assert (successor["outcome"], successor["survivors"]) == ("exited", [])
        assert successor["memory"]["peak"] < 20 << 20
    pilot.assert_settled()
    (disk / "unkillable").unlink(missing_ok=True)


def test_salvage_to_a_dead_filesystem_ends_and_changes_no_status(new_pilot, disk):
    pilot = new_pilot("delegated")
    with frozen(disk):
        run = pilot.run(steps("write:job.log:1 exit:3"), salvage=["job.log"], salvage_dir=disk / "saved")
        assert (run.code, run.outcome, run.report["salvaged"]) == (3, "exited", [])
        assert "salvage was cut short" in run.stderr
    pilot.assert_settled()


@contextlib.contextmanager
def fuse(directory, delay):
    subprocess.run(["/sbin/modprobe", "fuse"], check=True)
    directory.mkdir()
    command = [sys.executable, "-IS", ROOT / "tests/support/fuse.py", directory, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"mounted\n"
        yield directory


def test_a_fuse_server_that_never_answers_is_a_stall_and_a_slow_one_is_not(new_pilot):
    pilot = new_pilot("delegated", {"stall": {"after": "3s"}})
    with fuse(pilot.directory / "dead", 9999) as dead, fuse(pilot.directory / "slow", 1) as slow:
        stuck, patient = pilot.launch(["cat", dead / "setup.sh"]), pilot.launch(f"miss:{slow}:9999")
        idle = pilot.launch(["sh", "-c", f"cd {slow}; read line"])
        assert "request_wait_answer" in wait_for(lambda: (stuck.status or {}).get("stall"))["detail"]
        wait_for(lambda: patient.status["wall_seconds"] > 9, "three times stall.after")
    assert [run.end().report["stalled"] for run in (stuck, patient, idle)] == [True, False, False]


def test_with_its_own_disk_frozen_the_manager_admits_evicts_and_reports_stalls(new_pilot, disk):
    pilot = new_pilot("delegated", start=False)
    pilot.state_dir = disk / "state"
    pilot.start({"stall": {"after": "2s"}, "pool": {"overbook": 2}})
    pilot.cli("htcondor", "configure", "config")
    manager, victim = pilot.status()["manager_pid"], pilot.resident(230, 260)
    cron = pilot.spawn([pilot.directory / "config/pilotcg.d/startd-cron"], stdout=subprocess.PIPE, text=True)
    ads = iter(cron.stdout.readline, "")
    assert "PilotcgStalled = 0\n" in ads
    with frozen(disk):
        stuck = pilot.launch(f"write:{disk}/stuck:1", 16, priority=1)
        assert "PilotcgStalled = 1\n" in ads
        grower = pilot.resident(230, 260, priority=1)
        assert (victim.outcome, grower.go().outcome) == ("evicted", "exited")
        assert "does not answer" in pilot.status()["problems"][0]
    assert stuck.outcome == "exited" and pilot.status()["manager_pid"] == manager
    assert [entry["report"] for entry in pilot.entries()] == [victim.report, grower.report, stuck.report]
    cron.stdout.close()
    (disk / "stuck").unlink()
