"""A retry starts as the first run did, or is not made."""

import shlex
import signal
import subprocess
import sys

import pytest
from support import MIB, PATIENCE, wait_for

JOB = """if True:
    import os, sys, time
    if sys.argv[1] == "early":
        print("header", flush=True)
    total = sum(map(int, sys.stdin))
    if not os.path.exists("up"):
        held = b"x" * (250 << 20)
        open("up", "w").close()
        time.sleep(999)
    print("sum", total)
"""
WAYS = {
    "files": ("{run} early <in >out", "header\nsum 6\n"),
    "a pipe that was not yet written to": ("{run} late <in | cat >out", "sum 6\n"),
    "a pipe that was written to": ("{run} early <in | cat >out", None),
    "a pipe to read from": ("(cat in; exec >&-; sleep 0) | {run} late >out", None),
    "a file that is appended to": ("{run} early <in >>out", None),
    "a file that the pilot writes too": ("exec >out; {run} early <in; exit", None),
}


def evict(pilot, directory):
    wait_for((directory / "up").exists)
    assert pilot.run("alloc:300:0.002 sleep:0.5", 400, priority=1).outcome == "exited"


@pytest.mark.parametrize("way", WAYS)
def test_the_output_is_that_of_one_whole_run_or_the_run_fails(pilot, tmp_path, way):
    script, expected = WAYS[way]
    (tmp_path / "in").write_text("1\n2\n3\n")
    run = [*pilot.command, "run", "--memory", "400", "--retry-evicted", "1", "--", sys.executable, "-c", JOB]
    words = ["bash", "-o", "pipefail", "-c", script.format(run=shlex.join(run))]
    process = pilot.spawn(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    evict(pilot, tmp_path)
    said = process.communicate(timeout=PATIENCE)[1]
    if expected:
        assert (process.returncode, (tmp_path / "out").read_text()) == (0, expected)
    else:
        assert process.returncode != 0 and "is not started again" in said
        assert "sum" not in (tmp_path / "out").read_text()


def test_all_output_passes_through_and_a_reader_that_leaves_still_ends_the_payload(pilot):
    run = shlex.join([*pilot.command, "run", "--memory", "50", "--retry-evicted", "1", "--"])
    done = pilot.call(["sh", "-c", f"{run} head -c 30M /dev/zero | wc -c; {run} yes | head -1"])
    assert done.stdout.split() == [str(30 * MIB), "y"]


@pytest.mark.parametrize("name", ["INT", "HUP", "TERM"])
def test_a_run_that_anyone_asked_to_end_is_not_retried(pilot, name):
    options = {"retry_evicted": 1, "popen": {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}}
    victim = pilot.launch(f"trap:{name} alloc:250 write:up:0 hold", 400, **options)
    wait_for((pilot.directory / "up").exists)
    victim.process.send_signal(getattr(signal, f"SIG{name}"))
    evict(pilot, pilot.directory)
    (pilot.directory / "up").unlink()
    assert victim.outcome == "evicted" and "starts again" not in victim.stderr
