"""What counts as use, who is to blame for a death, and the brakes."""

import collections
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import LONG, MIB, counters, is_alive, wait_for
from support.pilots import Pilot, steps
from support.slots import Slot

ROUNDS_OF_FIVE = 10 if LONG else 1
delegated_only = pytest.mark.parametrize("mode", ["delegated"], indirect=True, scope="session")


@pytest.mark.both_kernels
@delegated_only
def test_page_cache_is_no_use_and_brings_no_warning(pilot, disk):
    path = disk / "big"
    run = pilot.launch(
        f"trap:USR1 alloc:20 write:{path}:300 read:{path} say:done await", 128, warn_signal="USR1"
    )
    memory = run.expect("done").status["memory"]
    assert memory["used"] < 40 * MIB < memory["cache"]
    assert (run.go().outcome, run.report["warnings"]) == ("exited", 0)
    assert run.report["memory"]["peak"] < 64 * MIB
    path.unlink()


def test_a_pool_full_of_page_cache_evicts_nobody(pilot, disk):
    bystander = pilot.resident(200, 250)
    reader = pilot.launch(f"write:{disk}/fill:250 read:{disk}/fill say:done await", 400, priority=1).expect(
        "done"
    )
    assert counters(pilot.pool / "memory.events.local")["high"] > 0
    assert (reader.go().outcome, bystander.go().outcome) == ("exited", "exited")
    (disk / "fill").unlink()


@delegated_only
def test_what_is_left_in_tmpfs_is_reported_and_still_counts(pilot):
    leaver = pilot.run("trap:USR1 write:/dev/shm/left:116 sleep:1", 128, warn_signal="USR1")
    try:
        assert (leaver.outcome, leaver.report["warnings"]) == ("exited", 1)
        assert leaver.report["memory"]["left_behind"] == 116 * MIB and "left 116 MiB" in leaver.stderr
        assert pilot.status()["pool"]["used"] >= 116 * MIB
        assert "left 1" in pilot.run("alloc:300 hold", 340).report["message"]
    finally:
        os.unlink("/dev/shm/left")


@pytest.mark.both_kernels
def test_a_limit_that_the_payload_nested_is_named_as_the_cause(pilot):
    script = """cd "$PILOTCG_CGROUP/job"; mkdir inner; echo 0 >inner/cgroup.procs
        echo +memory >cgroup.subtree_control; echo 20M >inner/memory.max; exec "$@" """
    run = pilot.run(["sh", "-ec", script, "sh", *steps("alloc:100000")], 200)
    assert (run.outcome, run.report["cause"]) == ("memory_limit", "nested_limit")
    assert "will not help" in run.stderr


@delegated_only
def test_a_plain_sigkill_is_not_blamed_on_memory(pilot):
    run = pilot.run("raise:KILL")
    assert (run.outcome, run.report["oom_kills"], run.stderr) == ("signaled", 0, "")


def test_a_kill_by_the_hosts_oom_killer_is_named_as_such(new_pilot):
    pilot = new_pilot("delegated")
    (pilot.slot.path / "memory.oom.group").write_text("0")  # or it would take the whole slot
    run = pilot.resident(150)
    Path("/proc/sysrq-trigger").write_text("f")
    assert run.outcome == "host_oom" and "run it again unchanged" in run.stderr


def test_swap_does_not_hide_the_limit(pilot, disk):
    swap = disk / "swap"
    script = f"dd if=/dev/zero of={swap} bs=1M count=64; chmod 600 {swap}; /sbin/mkswap {swap}; /sbin/swapon {swap}"
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)
    (pilot.slot.path / "memory.swap.max").write_text("max")
    try:
        assert pilot.run("alloc:90", 64).outcome == "memory_limit"
    finally:
        (pilot.slot.path / "memory.swap.max").write_text("0")
        subprocess.run(["/sbin/swapoff", swap], check=True)
        swap.unlink()


def test_burst_borrows_idle_memory_and_sheds_it_before_the_host_runs_out(new_pilot):
    policy = {"pool": {"burst": 4, "overbook": 4}}
    pilot = new_pilot("delegated", policy, "--memory", "256", slot=Slot("flat", None))
    kept, borrower = pilot.resident(100, priority=1), pilot.resident(400)
    assert pilot.status()["pool"]["used"] > 500 * MIB

    host = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    kills_before = counters("/proc/vmstat")["oom_kill"]
    more_than_is_free = int(host["MemAvailable:"]) // 1024 + 50
    subprocess.run(steps(f"alloc:{more_than_is_free}"), check=True)
    assert (borrower.outcome, borrower.report["cause"]) == ("evicted", "host_short")
    assert counters("/proc/vmstat")["oom_kill"] == kills_before
    assert kept.go().outcome == "exited"


@pytest.mark.long
def test_a_storm_never_reaches_the_slots_limit(new_pilot, mode, disk):
    pilot, dice = new_pilot(mode, {"pool": {"overbook": 3}}, mib=256), random.Random(7)
    subprocess.run(steps(f"write:{disk}/input:60"), check=True)
    drop_cache = f"dd if={disk}/input iflag=nocache count=0 status=none"
    kinds = {
        "quick": (["true"], 16, {"exited"}),
        "runaway": (["tail", "/dev/zero"], 24, {"memory_limit", "evicted"}),
        "tmpfs": (
            ["sh", "-c", "exec 3>/dev/shm/$$; rm /dev/shm/$$; head -c 12M /dev/zero >&3"],
            32,
            {"exited", "evicted"},
        ),
        "reader": (["sh", "-c", f"{drop_cache}; cat {disk}/input >/dev/null"], 16, {"exited"}),
        "large": (steps("alloc:90 sleep:1"), 128, {"exited", "evicted"}),
    }
    runs, running = [], collections.deque()
    for kind in dice.choices(list(kinds), weights=[50, 17, 15, 4, 14], k=200 if LONG else 25):
        command, request, outcomes = kinds[kind]
        runs.append((pilot.launch(command, request, wait="5m", priority=int(len(outcomes) == 1)), outcomes))
        running.append(runs[-1][0])
        if len(running) >= 5:
            running.popleft().wait()

    journal = {run.name: run.report for run, _ in runs}
    assert [(run.name, run.outcome) for run, outcomes in runs if run.outcome not in outcomes] == []
    assert not LONG or "evicted" in {report["outcome"] for report in journal.values()}
    pilot.assert_settled()
    assert sorted((e["report"] for e in pilot.entries()), key=lambda r: r["name"]) == [
        journal[n] for n in sorted(journal)
    ]
    (disk / "input").unlink()


def test_cpu_time_follows_the_weights_before_and_after_set(pilot):
    def ratio():
        def used():
            return [counters(cgroup / "cpu.stat")["usage_usec"] for cgroup in cgroups]

        start = used()
        wait_for(lambda: sum(used()) - sum(start) > 2_000_000)
        first, second = (after - before for before, after in zip(start, used()))
        return first / second

    command = ["taskset", "-c", "0", *steps("say:up spin")]
    runs = [pilot.launch(command, cpus=cpus).expect("up") for cpus in (0.3, 0.9)]
    cgroups = [run.cgroup for run in runs]
    assert ratio() == pytest.approx(1 / 3, rel=0.2)
    pilot.cli("set", runs[0].name, "cpu.weight", "180")
    assert ratio() == pytest.approx(2, rel=0.2)


@pytest.fixture(scope="module")
def hasty_pilot():
    with Pilot("delegated") as pilot:
        yield pilot.start({"warning": {"grace": "2s"}})


def test_a_full_speed_allocator_is_always_warned(hasty_pilot):
    for _ in range(ROUNDS_OF_FIVE):
        runs = [hasty_pilot.launch("trap:USR1 alloc:100000", 32, warn_signal="USR1") for _ in range(5)]
        assert [(run.outcome, run.output) for run in runs] == [("memory_limit", "got USR1\n")] * 5


@pytest.mark.both_kernels
def test_the_brake_always_holds_while_the_manager_is_stopped_for_3_s(hasty_pilot):
    pilot, command = hasty_pilot, "trap:USR1 alloc:48 say:up await alloc:100000"
    for _ in range(ROUNDS_OF_FIVE):
        runs = [pilot.launch(command, 64, warn_signal="USR1") for _ in range(5)]
        cgroups = [run.expect("up").cgroup for run in runs]
        manager = pilot.signal_manager(signal.SIGSTOP)
        for run in runs:
            run.go()
        time.sleep(3)  # the length of the outage is what is being tested
        touched = [counters(cgroup / "memory.events")["high"] > 0 for cgroup in cgroups]
        os.kill(manager, signal.SIGCONT)
        assert all(touched)
        assert [(run.outcome, run.output) for run in runs] == [("memory_limit", "got USR1\n")] * 5


@delegated_only
def test_a_handler_writes_an_8_mib_checkpoint_within_its_grace(pilot, disk):
    run = pilot.run(f"trap:USR1:checkpoint:{disk}/state:8 alloc:100000", 200, warn_signal="USR1")
    assert (run.outcome, (disk / "state").stat().st_size) == ("memory_limit", 8 * MIB)
    (disk / "state").unlink()


def test_only_those_that_asked_are_braked_and_never_for_long(hasty_pilot):
    pilot = hasty_pilot
    silent = pilot.resident(90, 100)
    assert counters(silent.cgroup / "memory.events")["high"] == 0
    tight = pilot.launch("trap:USR1 alloc:90 say:up await", 100, warn_signal="USR1")
    assert {tight.line(), tight.line()} == {"got USR1", "up"}
    wait_for(lambda: (tight.cgroup / "memory.high").read_text() == "max\n", "the brake to lift")
    assert (tight.go().outcome, tight.report["warnings"], silent.go().outcome) == ("exited", 1, "exited")


def test_the_watchdog_frees_a_braked_and_a_frozen_payload(pilot):
    braked = pilot.launch("say:up await alloc:100000", warn_signal="USR1").expect("up")
    frozen = pilot.launch("alloc:56 say:thawed await", on_warning="touch hooked; sleep 1000")
    wait_for((pilot.directory / "hooked").exists)
    (pilot.directory / "hooked").unlink()
    old = pilot.signal_manager(signal.SIGSTOP)
    assert braked.go().outcome == "memory_limit"
    assert frozen.expect("thawed").go().outcome == "exited"
    pilot.await_new_manager(old)
    assert not is_alive(old)


def test_java_and_node_see_their_limit(pilot):
    script = """cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max
        java -Xshare:auto -XX:MaxRAMPercentage=50 -XX:+PrintFlagsFinal -version 2>/dev/null | awk '/ MaxHeapSize/ {print $4}'
        node -p 'process.constrainedMemory()'"""
    assert list(map(int, pilot.run(["sh", "-c", script], 300).output.split())) == [
        300 * MIB,
        150 * MIB,
        300 * MIB,
    ]


def test_a_payload_sees_its_cpu_quota_in_its_own_cgroup(new_pilot):
    pilot = new_pilot(
        "delegated", {"payload": {"files": {"cpu.max": "cores"}}, "user_writable": ["cpu"]}, "--cpus", "4"
    )
    (pilot.slot.path / "cpu.max").write_text("200000 100000")
    look = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.max"
    assert pilot.run(["sh", "-c", look], cpus=4).output == "200000 100000\n"
    run = pilot.launch(["sh", "-c", f"{look}; read line; {look}"]).expect("100000 100000")
    pilot.cli("set", run.name, "cpu.max", "150000 100000")
    run.go().expect("150000 100000")
