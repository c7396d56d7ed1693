"""Every kind of shortage ends in an action and a message, and the pilot lives."""

import collections
import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support import LONG, MIB, counters, wait_for
from support.pilots import steps
from support.slots import Slot

from pilotcg.backends.kernel.pilot_brake import PilotBrake
from pilotcg.decide.budget import Surroundings
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.serving.loop import Loop

WAYS = [
    ("delegated", "scope"),
    pytest.param("delegated", "flat", marks=pytest.mark.long),
    pytest.param("admin", "slurm", marks=pytest.mark.both_modes),
    *(pytest.param("admin", layout, marks=pytest.mark.long) for layout in ("scope", "flat")),
]


def clear_shared_memory():
    subprocess.run("find /dev/shm -mindepth 1 -delete; ipcrm --all=shm", shell=True, check=True)


@pytest.fixture(autouse=True)
def _cleared():
    yield
    clear_shared_memory()


def pool_mib(pilot):
    return pilot.status()["pool"]["limit"] // MIB


def brakes(pilot):
    cgroups = [path for path in pilot.slot.path.glob("**/") if path not in (pilot.slot.path, pilot.pool)]
    return [
        path.name
        for path in cgroups
        if (path / "memory.high").exists() and (path / "memory.high").read_text() != "max\n"
    ]


@pytest.mark.both_kernels
@pytest.mark.parametrize(("mode", "layout"), WAYS)
def test_a_burst_in_the_pilot_is_held_until_a_payload_has_made_room(new_pilot, mode, layout):
    pilot = new_pilot(mode, layout=layout)
    older, newer = pilot.resident(150, 180), pilot.resident(230, 260)
    wait_for(lambda: brakes(pilot), "the pilot's brake")
    pilots, manager = pilot.slot.pilots_cgroup, pilot.signal_manager(signal.SIGSTOP)
    touches = counters(pilots / "memory.events")["high"]
    # Before Linux 5.18 a brake holds a process only between system calls.
    is_held_in_a_call = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 18)
    script = (
        "fallocate -l 200M $0" if is_held_in_a_call else "dd if=/dev/zero of=$0 bs=1M count=200 status=none"
    )
    burst = pilot.spawn(["sh", "-c", f"exec {script}", "/dev/shm/stage-in"])
    wait_for(lambda: counters(pilots / "memory.events")["high"] > touches + 3, "the brake to hold")
    os.kill(manager, signal.SIGCONT)
    assert (newer.outcome, burst.wait(), older.go().outcome) == ("evicted", 0, "exited")
    pilot.assert_settled()
    wait_for(lambda: not brakes(pilot), "the brake to lift")


def test_a_burst_between_a_survey_and_its_use_does_not_raise_the_pilots_brake():
    slot = Slot("flat", 512)
    brake = PilotBrake(Loop(), Cgroup(str(slot.path)), Cgroup(str(slot.path)))
    subprocess.run(["fallocate", "-l", "100M", "/dev/shm/burst"], preexec_fn=slot.enter, check=True)
    brake.set(Surroundings(512 * MIB, 0, 0, pilots_use=60 * MIB, others_use=60 * MIB), [], lambda: None)
    assert int((slot.path / "memory.high").read_text()) == (512 - 60 - 16) * MIB
    slot.clean_up()


def test_a_pilot_that_only_moves_files_keeps_its_cache_and_evicts_nobody(new_pilot, disk):
    pilot = new_pilot("delegated")
    run = pilot.resident(60)
    assert pilot.call(steps(f"write:{disk}/staged:150 read:{disk}/staged")).returncode == 0
    assert counters(pilot.slot.pilots_cgroup / "memory.stat")["file"] > 100 * MIB
    assert pool_mib(pilot) > 390 and run.go().outcome == "exited"
    (disk / "staged").unlink()


def test_a_limit_recovers_when_the_pilot_gives_memory_back(new_pilot):
    pilot = new_pilot("delegated", mib=600)
    pilot.shell("fallocate -l 300M /dev/shm/held")
    wait_for(lambda: pool_mib(pilot) < 260)
    run = pilot.launch("trap:USR1 say:up await alloc:340", 400, warn_signal="USR1").expect("up")
    os.unlink("/dev/shm/held")
    wait_for(lambda: run.status["memory"]["limit"] == 400 * MIB)
    assert (run.go().outcome, run.report["warnings"]) == ("exited", 0)


def test_a_lone_payload_that_the_pilot_squeezes_out_is_not_blamed(new_pilot):
    pilot = new_pilot("delegated")
    run = pilot.resident(370, 400)
    pilot.shell("fallocate -l 120M /dev/shm/held")
    assert (run.outcome, run.report["suggested_request"]) == ("evicted", None)


def test_leftovers_come_off_the_room_and_a_pilot_without_room_drains(new_pilot):
    pilot = new_pilot("delegated")
    pilot.run("segment:200 raise:KILL", 256, name="careless")
    status = pilot.status()
    assert "careless (20" in status["problems"][0] and status["pool"]["usable"]
    assert 190 * MIB < status["pool"]["room"] < 230 * MIB and pilot.run(["true"], 300).code == 75

    pilot.run("write:/dev/shm/left:180 raise:KILL", 200)
    status = pilot.status()
    assert (status["pool"]["room"], pilot.run(["true"], 8).code) == (0, 75) and "no usable room" in status[
        "problems"
    ][1]
    assert (
        "PilotcgHealthy = false" in pilot.cli("status", "--classad").stdout and Path("/dev/shm/left").exists()
    )

    clear_shared_memory()
    wait_for(lambda: not pilot.status()["problems"] and pilot.status()["pool"]["room"] == 512 * MIB)


@pytest.mark.parametrize(("holding", "is_freed"), [("write:/dev/shm/kept:110", False), ("shared:110", True)])
def test_a_victim_is_chosen_by_what_its_end_would_free(pilot, holding, is_freed):
    valuable = pilot.launch(
        f"say:up await alloc:{pool_mib(pilot) - 180} say:grown await", 450, priority=10
    ).expect("up")
    plain = pilot.resident(110, priority=1)
    holder = pilot.launch(f"{holding} say:up await", 150).expect("up")
    valuable.go().expect("grown")
    victim, spared = (holder, plain) if is_freed else (plain, holder)
    assert (victim.outcome, spared.go().outcome, valuable.go().outcome) == ("evicted", "exited", "exited")


@pytest.mark.both_kernels
def test_a_pool_that_thrashes_is_short(pilot, disk):
    share = pool_mib(pilot) * 46 // 100
    for name in ("a", "b"):
        subprocess.run(
            f"dd if=/dev/zero of={disk}/{name} bs=1M count=40 oflag=direct status=none",
            shell=True,
            check=True,
        )
    valuable = pilot.launch(f"alloc:{share} say:up await mapped:{disk}/a", 400, priority=1).expect("up")
    lesser = pilot.launch(f"alloc:{share} say:up mapped:{disk}/b", 400).expect("up")
    valuable.go()
    assert lesser.outcome == "evicted" and valuable.is_running
    assert "the pool was thrashing" in str(pilot.entries()[-1]["timeline"])
    valuable.end()
    for name in ("a", "b"):
        (disk / name).unlink()


def test_a_mapped_file_that_is_read_once_is_no_thrashing(pilot, disk):
    share = pool_mib(pilot) * 44 // 100
    subprocess.run(["fallocate", "-l", "100M", disk / "table"], check=True)
    steady, reader = pilot.resident(share, 400), pilot.run(f"alloc:{share} peek:{disk}/table", 400)
    assert (reader.outcome, steady.go().outcome) == ("exited", "exited")
    (disk / "table").unlink()


def test_memory_that_only_looks_reclaimable_leaves_no_brake_on(pilot):
    """Each file's long name costs more than its inode, and is listed as reclaimable."""
    maker = pilot.launch("touch:/dev/shm/empty:30000 say:up await", 100, priority=2).expect("up")
    lesser = pilot.resident(40)
    pool = pilot.status()["pool"]
    gap = (pool["limit"] - pool["used"]) // MIB
    neighbour = pilot.launch(f"alloc:{gap - 7} say:grown await", 500, priority=1)
    assert lesser.outcome == "evicted"
    assert (neighbour.expect("grown").go().outcome, maker.go().outcome) == ("exited", "exited")


def test_looking_up_missing_files_is_no_use(pilot, disk):
    report = pilot.run(f"miss:{disk}:60000", 100).report
    assert report["outcome"] == "exited" and report["memory"]["peak"] < 12 * MIB


def test_a_pilot_cannot_observe_its_way_out_of_the_sites_policy(new_pilot):
    pilot = new_pilot("admin", None, "--observe")
    assert "not observing" in pilot.started.stderr and pilot.run("alloc:100000").outcome == "memory_limit"


@pytest.mark.long
def test_a_storm_of_every_kind_blames_nobody_within_its_request(new_pilot, mode, disk):
    pilot, dice = (
        new_pilot(mode, {"pool": {"overbook": 2}, "warning": {"grace": "1s"}}, slot=Slot("flat", 320)),
        random.Random(11),
    )
    subprocess.run(steps(f"write:{disk}/library:30"), check=True)
    kinds = {
        "quick": (["true"], 16),
        "runaway": (["tail", "/dev/zero"], 24),
        "tmpfs": (["sh", "-c", "head -c 14M /dev/zero >/dev/shm/$$"], 32),
        "segment": ("segment:14", 32),
        "mapped": (["timeout", "4", *steps(f"alloc:40 mapped:{disk}/library")], 96),
        "large": ("trap:USR1 alloc:100 sleep:7", 256),
    }
    runs, running, bursts = [], collections.deque(), []

    def is_blocked():
        status = pilot.status()
        return status["pool"]["leftovers"] and not status["payloads"]

    def drain_to(count):
        """Leftovers rightly keep a large request waiting, until someone clears them."""
        while len(running) > count:
            wait_for(lambda: not running[0].is_running or (is_blocked() and clear_shared_memory()))
            running.popleft().wait()

    for number, kind in enumerate(
        dice.choices(list(kinds), weights=[25, 12, 12, 9, 12, 30], k=200 if LONG else 30)
    ):
        command, request = kinds[kind]
        run = pilot.launch(command, request, wait="5m", warn_signal="USR1" if number % 2 else None)
        runs.append((kind, run))
        running.append(run)
        if number % 10 == 5:
            bursts.append(
                pilot.spawn(["sh", "-c", "fallocate -l 90M /dev/shm/burst; sleep 5; rm -f /dev/shm/burst"])
            )
        drain_to(5)
    drain_to(0)

    reports = {run.name: run.report for _, run in runs}
    assert [
        (kind, run.report)
        for kind, run in runs
        if kind != "runaway" and run.outcome not in ("exited", "evicted", "refused")
    ] == []
    assert not LONG or "evicted" in {report["outcome"] for report in reports.values()}
    assert {burst.wait() for burst in bursts} == {0}
    pilot.assert_settled()
    wait_for(lambda: not brakes(pilot), "every brake to lift")
    assert {entry["report"]["name"]: entry["report"] for entry in pilot.entries()} == reports
    (disk / "library").unlink()


def test_a_victim_with_a_low_weight_gets_the_cpu_to_die_and_costs_no_second_payload(pilot):
    room = pool_mib(pilot)
    low = pilot.resident(room * 6 // 10)
    busy = pilot.resident(room * 2 // 10, then="await spin", priority=1)
    grower = pilot.launch(f"say:up await alloc:{room * 3 // 10}", room // 2, priority=5).expect("up")
    for run, weight in ((low, 1), (busy, 10_000), (grower, 10_000)):
        (run.cgroup / "cpu.weight").write_text(str(weight))
    wait_for(lambda: low.status["cpu_weight"] == 1)
    busy.go()
    assert (grower.go().outcome, low.outcome, busy.is_running) == ("exited", "evicted", True)


def test_a_pilot_that_has_the_whole_node_evicts_before_the_machine_runs_out(new_pilot):
    def available():
        return proc.host_memory()[1] // MIB

    system = Path("/dev/shm/system")
    subprocess.run(["fallocate", "-l", f"{min(1400, available() - 500)}M", system], check=True)
    hog = subprocess.Popen(steps(f"alloc:{max(0, available() - 500)} say:up await"), stdin=-1, stdout=-1)
    with hog:
        hog.stdout.readline()
        pilot, kills = new_pilot("delegated", slot=Slot("flat", None)), counters("/proc/vmstat")["oom_kill"]
        each = available() * 55 // 100
        first = pilot.resident(each)
        second = pilot.run(f"alloc:{each}:0.002 hold", each + 32)
        assert (second.report["cause"], first.go().outcome) == ("host_short", "exited")
        assert counters("/proc/vmstat")["oom_kill"] == kills
