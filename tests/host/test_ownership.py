"""In polling mode nothing but evidence says whose a process or a piece of shared memory is."""

import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, PATIENCE, is_alive, wait_for
from support.pilots import PILOTCG, Pilot, clean_environment, steps

PREFIX = f"/dev/shm/pilotcg-test-{os.getpid()}-"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


@pytest.fixture(autouse=True)
def _cleared():
    yield
    for path in Path("/dev/shm").glob(f"{Path(PREFIX).name}*"):
        path.unlink()


def pool_mib(pilot, figure):
    return pilot.status()["pool"][figure] // MIB


def python(program):
    return [sys.executable, "-c", "if True:" + program]


@pytest.mark.parametrize("seed", range(4))
def test_pilots_and_payloads_that_share_and_inherit_at_random_come_to_no_harm(new_pilot, seed):
    pilot = new_pilot("polling", mib=4096)
    script = Path(__file__).parents[1] / "support/sharing.py"
    dice = random.Random(seed)
    commands = [[sys.executable, script, str(dice.random()), f"{PREFIX}{n}-", *PILOTCG] for n in range(3)]
    pilots = [pilot.spawn(command, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [each.communicate(timeout=PATIENCE)[0] for each in pilots] == ["all is whole\n"] * 3
    assert [entry["report"]["outcome"] for entry in pilot.entries()] == ["exited"] * 6


def test_a_runaway_in_its_own_posix_memory_is_killed(pilot):
    program = f"""
        import mmap, time
        file = open("{PREFIX}own", "w+b")
        file.truncate(300 << 20)
        block = mmap.mmap(file.fileno(), 0)
        for _ in range(300):
            block.write(bytes(1 << 20)), time.sleep(0.01)
        time.sleep(999)
    """
    assert pilot.run(python(program), 60).outcome == "memory_limit"


def test_what_it_writes_to_its_output_in_tmpfs_counts(pilot):
    writer = python("""
        import os, time
        for _ in range(300):
            os.write(1, bytes(1 << 20)), time.sleep(0.01)
        time.sleep(999)
    """)
    with open(f"{PREFIX}out", "wb") as output:
        run = pilot.launch(writer, 60, popen={"stdout": output})
    assert run.outcome == "memory_limit"


def test_what_two_payloads_share_counts_against_the_pool_once(new_pilot):
    pilot = new_pilot("polling", mib=1000)
    Path(f"{PREFIX}both").write_bytes(bytes(200 * MIB))
    runs = [pilot.launch(f"posix:{PREFIX}both:200 say:up await", 32).expect("up") for _ in range(2)]
    wait_for(lambda: 200 < pool_mib(pilot, "used") < 240 and pool_mib(pilot, "room") < 760)
    assert [run.go().outcome for run in runs] == ["exited"] * 2


def test_what_ended_payloads_left_comes_off_the_room_until_it_is_deleted(new_pilot):
    pilot = new_pilot("polling", mib=500)
    for number in range(3):
        run = pilot.launch(f"posix:{PREFIX}{number}:80 say:up await", 100).expect("up")
        wait_for(lambda number=number: pool_mib(pilot, "used") > 80 * (number + 1))
        assert run.go().outcome == "exited"
    wait_for(lambda: pool_mib(pilot, "leftovers") == 240 and pool_mib(pilot, "room") < 260)
    for number in range(3):
        os.unlink(f"{PREFIX}{number}")
    wait_for(lambda: pool_mib(pilot, "room") == 500 and not pilot.status()["problems"])


def test_an_undumpable_payloads_shared_memory_counts_against_the_pool_and_costs_no_other():
    as_a_user = ["setpriv", "--bounding-set", "-all"] * (os.geteuid() == 0)  # root may read every process
    with Pilot("polling", mib=300, command=[*as_a_user, *PILOTCG]).start() as pilot:
        hider = python("""
            import ctypes, mmap, time
            ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
            block = mmap.mmap(-1, 400 << 20)
            input()
            for _ in range(400):
                block.write(bytes(1 << 20)), time.sleep(0.01)
            time.sleep(999)
        """)
        hidden, newer = pilot.launch(hider, 50), pilot.resident(1, priority=1)
        assert (hidden.go().outcome, newer.go().outcome) == ("evicted", "exited")


def test_the_helpers_that_a_wrapper_started_are_not_the_payloads_but_its_own_orphans_are(pilot, tmp_path):
    helper = shlex.join(steps("alloc:150 pid until:done"))
    orphaning = f"(until [ -e started ]; do sleep 0.05; done; {helper} &) &"
    run = shlex.join([*pilot.command, "run", "--memory", "60", "--report", "report", "--", "sh", "-c"])
    job = shlex.quote("touch started; (sleep 999 & echo $!); read line")
    wrapper = pilot.spawn(
        ["sh", "-c", f"{helper} & {orphaning} exec {run} {job}"], cwd=tmp_path, stdin=-1, stdout=-1, text=True
    )
    pids = [int(wrapper.stdout.readline()) for _ in range(3)]
    age = pilot.status()["payloads"][0]["wall_seconds"]
    wait_for(lambda: pilot.status()["payloads"][0]["wall_seconds"] > age + 1)
    wrapper.stdin.write("\n")
    wrapper.stdin.close()
    assert wrapper.wait(PATIENCE) == 0
    report = json.loads((tmp_path / "report").read_text())
    assert (report["leftover_processes"], sum(map(is_alive, pids))) == (1, 2) and report["memory"][
        "peak"
    ] < 20 * MIB
    (tmp_path / "done").touch()
    wrapper.stdout.close()


@as_root
@pytest.mark.parametrize(("job", "status"), [("sleep:0.5", 0), ("alloc:300:0.003 hold", 137)])
def test_run_works_as_a_containers_first_process(tmp_path, job, status):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*container, *PILOTCG, "run", "--memory", "60", "--report", "report", "--", *steps(job)]
    environment = {**clean_environment(), "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, bool(done.stderr)) == (status, bool(status))
    assert json.loads((tmp_path / "report").read_text())["leftover_processes"] == 0


def test_a_long_command_line_is_neither_charged_to_the_payload_nor_kept_many_times(pilot):
    files = [f"/store/data/run2024/file_{number:06}.root" for number in range(40_000)]
    run = pilot.run(["sh", "-c", "echo $# $(grep RssAnon /proc/$PPID/status)", "", *files], 20)
    count, _, kib, _ = run.output.split()
    assert (run.outcome, count) == ("exited", "40000") and int(kib) < 20 * 1024


@as_root
@pytest.mark.parametrize("is_main", [True, False])
def test_a_payload_that_became_another_user_is_not_said_to_be_killed_or_stuck(is_main):
    may_not_kill = ["setpriv", "--bounding-set", "-kill"]
    job = ["setpriv", "--reuid", "4242", "/usr/bin/python3", "-c", "held = b'x' * (100 << 20); input()"]
    with Pilot("polling", command=[*may_not_kill, *PILOTCG]).start() as pilot:
        run = pilot.launch(job if is_main else ["sh", "-c", '"$@"; exit', "sh", *job], 50)
        wait_for(lambda: "runs as another user" in pilot.log)
        assert (run.go().outcome, run.code) == ("exited", 0)
        assert "ran as another user" in run.stderr and "killed" not in run.stderr
