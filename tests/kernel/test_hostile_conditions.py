"""Faults that need a real kernel: full disks, no inotify, fork bombs, frozen slots."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import counters, wait_for

from pilotcg.analysis.reader import Reader, entries_in


@pytest.mark.both_modes
def test_with_a_full_state_directory_entries_wait_for_room(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    full = Path("/run/pilotcg/pilots") if mode == "admin" else pilot.state_dir
    full.mkdir(exist_ok=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size=64k,mode={755 if mode == 'admin' else 777}", "small", full],
        check=True,
    )
    try:
        pilot.start()
        with contextlib.suppress(OSError):
            (full / "ballast").write_bytes(b"x" * 65536)
        runs = [pilot.run(["true"]), pilot.run(["tail", "/dev/zero"], 24)]
        assert [run.outcome for run in runs] == ["exited", "memory_limit"]
        assert "journal cannot be written" in pilot.status()["problems"][0]
        (full / "ballast").unlink()
        wait_for(lambda: [entry["report"] for entry in pilot.entries()] == [run.report for run in runs])
        pilot.assert_settled()

        with contextlib.suppress(OSError):
            (full / "ballast").write_bytes(b"x" * 65536)
        runs += [
            pilot.run(["true"], name="x" * 128) for _ in range(3)
        ]  # more than the last page has room for
        assert len(pilot.entries()) < len(runs)
        (log := pilot.directory / "log").write_text(pilot.cli("stop", "--print-journal").stderr)
        assert [entry["report"] for entry in entries_in(Reader([str(log)]))] == [run.report for run in runs]
    finally:
        subprocess.run(["umount", "-l", full], check=True)


def test_warnings_and_verdicts_need_no_inotify(new_pilot, mode):
    knob = Path("/proc/sys/fs/inotify/max_user_instances")
    before = knob.read_text()
    knob.write_text("0")
    try:
        pilot = new_pilot(mode, {"warning": {"grace": "1s"}})
    finally:
        knob.write_text(before)
    run = pilot.run("trap:USR1 alloc:100000", warn_signal="USR1")
    assert (run.outcome, run.output) == ("memory_limit", "got USR1\n")
    if mode == "delegated":
        assert "no inotify" in pilot.started.stderr
        script = (
            'cd "$PILOTCG_CGROUP"; echo max >memory.max; while grep -q max memory.max; do sleep 0.1; done'
        )
        assert pilot.run(["sh", "-c", script]).report["tampered"] == ["memory.max"]


def test_a_fork_bomb_ends_at_its_own_limit(pilot):
    bystander = pilot.resident(1)
    bomb = pilot.run(["sh", "-c", "b() { b & b & sleep 1000; }; b"], 24)
    assert (bomb.outcome, bomb.report["survivors"]) == ("memory_limit", [])
    assert bystander.go().outcome == "exited"


def test_freezing_the_whole_slot_is_no_silence(pilot):
    run, before = pilot.resident(1, warn_signal="USR1"), pilot.status()
    (pilot.slot.path / "cgroup.freeze").write_text("1")
    try:
        wait_for(lambda: counters(pilot.slot.path / "cgroup.events")["frozen"])
        time.sleep(6)  # longer than the watchdog's patience
    finally:
        (pilot.slot.path / "cgroup.freeze").write_text("0")
    assert (run.go().outcome, run.report["stalled"]) == ("exited", False)
    assert pilot.status()["manager_pid"] == before["manager_pid"]


def test_a_payload_whose_cgroup_was_removed_under_it_is_unknown(pilot):
    run = pilot.resident(1)
    cgroup = run.cgroup
    run.process.send_signal(signal.SIGSTOP)
    (cgroup / "cgroup.kill").write_text("1")
    wait_for(lambda: not counters(cgroup / "cgroup.events")["populated"])
    for directory in (cgroup / "job", cgroup):
        os.rmdir(directory)
    run.process.send_signal(signal.SIGCONT)
    assert run.outcome == "unknown"


def test_a_refused_oom_score_is_reported_once_and_harms_nobody(new_pilot):
    pilot = new_pilot("delegated")
    # PR_SET_DUMPABLE 0 gives the process's files in /proc to root.
    program = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print('up', flush=True); input()"
    hidden = [pilot.launch([sys.executable, "-IS", "-c", program], priority=1).expect("up") for _ in range(2)]
    lesser = pilot.resident(1)  # both must now move up
    wait_for(lambda: "refused an oom_score_adj" in str(pilot.status()["limitations"]))
    assert pilot.log.count("refused an oom_score_adj") == 1
    assert [run.go().outcome for run in (*hidden, lesser)] == ["exited"] * 3


def test_a_directory_that_cannot_hold_a_socket_is_named_with_the_fix(new_pilot):
    pilot = new_pilot("delegated", start=False)
    script = """modprobe -a vfat nls_cp437 nls_ascii loop; truncate -s 40M image; /run/busybox mkdosfs image
        mkdir scratch; mount -o loop,umask=0 image scratch"""
    subprocess.run(["sh", "-ec", script], check=True, cwd=pilot.directory, env={"PATH": "/usr/sbin:/usr/bin"})
    run = pilot.run(["true"], popen={"env": {"TMPDIR": pilot.directory / "scratch"}})
    assert run.code == 125 and "cannot make a socket" in run.stderr and "TMPDIR" in run.stderr
    subprocess.run(["umount", "-l", pilot.directory / "scratch"], check=True)
