"""With swap, a shortage costs no work."""

import os
import signal
import time
from pathlib import Path

import pytest
from support import LONG, MIB, counters, is_alive, wait_for
from support.chaos import Chaos
from support.pilots import steps
from support.slots import Slot

PAUSE = {
    "pool": {"overbook": 4, "on_shortage": "pause"},
    "stall": {"after": "1s", "action": "kill"},
    "warning": {"grace": "3s"},
}


@pytest.fixture
def new_pausing_pilot(swap, new_pilot):
    def make(mode="delegated", swap_max="max", mib=320, **pool):
        slot, policy = Slot("flat", mib), {**PAUSE, "pool": {**PAUSE["pool"], **pool}}
        (slot.path / "memory.swap.max").write_text(swap_max)
        policy["payload"] = {"linger": "8s"}
        return new_pilot(mode, policy, site_policy=policy, slot=slot)

    return make


def crowd_out(pilot, victim):
    grower = pilot.resident(150, 200, priority=1)
    wait_for(lambda: victim.status["state"] == "paused" and victim.status["memory"]["used"] < 10 * MIB)
    return grower


@pytest.mark.both_modes
def test_a_victim_is_paused_resumes_intact_and_still_dies_at_its_limit(new_pausing_pilot, mode):
    pilot = new_pausing_pilot(mode)
    assert "possible, with" in pilot.cli("doctor").stdout
    victim = pilot.resident(120, 160, then="await check await alloc:100000")
    grower = crowd_out(pilot, victim)
    assert "paused payload must go on first" in pilot.run(["true"], 8).stderr
    assert "PilotcgPaused = 1" in pilot.cli("status", "--classad").stdout
    assert grower.go().outcome == "exited"
    victim.go().expect("intact")
    assert (victim.cgroup / "memory.swap.max").read_text() == "0\n"
    assert (victim.go().outcome, victim.report["pauses"], victim.report["stalled"]) == (
        "memory_limit",
        1,
        False,
    )


def test_a_paused_payload_handles_a_passing_signal_sleeps_again_and_obeys_a_soft_kill(new_pausing_pilot):
    pilot = new_pausing_pilot()
    victim = pilot.launch("trap:USR2 trap:TERM:exit:7 alloc:120 say:up hold", 160).expect("up")
    grower, events = crowd_out(pilot, victim), victim.cgroup / "cgroup.events"
    victim.process.send_signal(signal.SIGUSR2)
    victim.expect("got USR2")
    wait_for(lambda: counters(events)["frozen"])
    os.kill(victim.status["pid"], signal.SIGTERM)  # past its supervisor
    assert (victim.wait().code, victim.outcome, grower.go().outcome) == (7, "exited", "exited")


def test_tmpfs_and_a_nested_run_are_paused_like_the_rest(new_pausing_pilot):
    pilot = new_pausing_pilot(mib=400)
    nested = [*pilot.command, "run", "--memory", "90", "--", *steps("write:/dev/shm/part:70 say:up await")]
    victim = pilot.launch(
        ["sh", "-c", 'head -c 50M /dev/zero >/dev/shm/rest; "$@"; rm /dev/shm/*', "sh", *nested], 160
    )
    victim.expect("up")
    other = pilot.resident(60, priority=1)
    grower = pilot.resident(160, 200, priority=2)
    wait_for(lambda: victim.status["state"] == "paused" and victim.status["memory"]["used"] < 10 * MIB)
    assert [(run.go().outcome, run.report["pauses"]) for run in (grower, other, victim)] == [
        ("exited", 0),
        ("exited", 0),
        ("exited", 1),
    ]


def test_a_pause_that_cannot_work_is_given_up_at_once(new_pausing_pilot):
    pilot, swappiness = new_pausing_pilot(), Path("/proc/sys/vm/swappiness")
    victim = pilot.resident(120, 160)
    (victim.cgroup / "job/memory.swap.max").write_text("0")
    assert (pilot.resident(150, 200, priority=1).go().outcome, victim.outcome) == ("exited", "evicted")
    assert "will swap no more" in pilot.log

    before = swappiness.read_text()
    swappiness.write_text("0")
    try:
        assert "vm.swappiness is 0" in pilot.cli("doctor").stdout
        victim = pilot.resident(120, 160)
        pilot.resident(150, 200, priority=1)
        assert (victim.outcome, victim.report["pauses"]) == ("evicted", 0)
    finally:
        swappiness.write_text(before)


@pytest.mark.parametrize(
    ("options", "words"), [({"swap_max": "0"}, "no swap"), ({"pause_max": "3s"}, "pause_max")]
)
def test_it_falls_back_to_a_warned_eviction(new_pausing_pilot, options, words):
    pilot = new_pausing_pilot(**options)
    victim = pilot.launch("trap:USR1 alloc:120 say:up hold", 160, warn_signal="USR1").expect("up")
    grower = pilot.resident(150, 200, priority=1)
    assert (victim.outcome, victim.output, grower.go().outcome) == ("evicted", "got USR1\n", "exited")
    assert words in pilot.log


def test_a_pause_takes_nothing_from_the_linger(new_pausing_pilot):
    pilot = new_pausing_pilot()
    writer = steps("alloc:120 say:up until:go say:whole")
    victim = pilot.launch(["sh", "-c", '"$@" & read line', "sh", *writer], 160).expect("up")
    grower = pilot.launch("say:up await alloc:150 await", 200, priority=1).expect("up")
    main = victim.status["pid"]
    victim.go()
    wait_for(lambda: not is_alive(main))
    grower.go()
    wait_for(lambda: victim.status["state"] == "paused")
    time.sleep(9)  # longer than the linger
    (pilot.directory / "go").touch()
    assert (grower.go().outcome, victim.outcome, victim.output) == ("exited", "exited", "whole\n")
    assert (victim.report["pauses"], victim.report["leftover_processes"]) == (1, 0)


def test_no_dead_manager_leaves_it_frozen(new_pausing_pilot):
    pilot = new_pausing_pilot()
    victim = pilot.resident(120, 160, then="await check")
    cgroup, grower = victim.cgroup, crowd_out(pilot, victim)
    pilot.await_new_manager(pilot.signal_manager(signal.SIGKILL))
    assert victim.status["state"] == "paused"
    pilot.kill_keepers_for_good()
    wait_for(lambda: not counters(cgroup / "cgroup.events")["frozen"])
    assert (grower.go().outcome, victim.go().expect("intact").outcome) == ("exited", "exited")


@pytest.mark.long
def test_the_storm_with_blows_during_pauses_and_resumes(new_pausing_pilot):
    chaos = Chaos(new_pausing_pilot(), seed=3, strike_at=("paused, and", "resumed after"))
    chaos.run(payloads=24 if LONG else 6, at_once=3, blow_every=99, kinds=["large"])
    chaos.check()
    assert set(chaos.timed_blows) == {"paused, and", "resumed after"}
