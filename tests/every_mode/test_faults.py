"""Whatever breaks, the pilot lives, healthy payloads run on, and each has exactly one journal entry."""

import collections
import os
import resource
import shutil
import signal
import socket
import subprocess

import pytest
from support import IN_GUEST, LONG, MIB, is_alive, wait_for
from support.chaos import Chaos

from pilotcg.wire import statedir

pytestmark = pytest.mark.both_modes


def names_in_journal(pilot):
    return collections.Counter(entry["report"]["name"] for entry in pilot.entries())


@pytest.mark.parametrize("keeper", ["manager_pid", "watchdog_pid"])
def test_a_killed_keeper_is_replaced_and_payloads_are_adopted(pilot, keeper):
    run = pilot.resident(10, 100, then="await alloc:300 hold")
    before = pilot.status()
    os.kill(before[keeper], signal.SIGKILL)
    pilot.await_new_manager(before["manager_pid"])
    after = pilot.status()
    assert is_alive(after["watchdog_pid"]) and after["watchdog_pid"] != 1
    assert (after["pool"]["booked"], after["payloads"][0]["id"]) == (100 * MIB, before["payloads"][0]["id"])
    assert run.go().outcome == "memory_limit"
    assert names_in_journal(pilot)[run.name] == 1


@pytest.mark.long
@pytest.mark.parametrize("blows", [("STOP", "STOP"), ("STOP", "KILL"), ("KILL", "STOP")], ids="-".join)
def test_a_stopped_keeper_recovers_whatever_befalls_the_other(pilot, blows):
    before = pilot.status()
    for name, keeper in sorted(zip(blows, ("manager_pid", "watchdog_pid")), reverse=True):
        os.kill(before[keeper], getattr(signal, f"SIG{name}"))
    pilot.await_new_manager(before["manager_pid"])
    assert pilot.run(["true"]).outcome == "exited"


def test_the_manager_comes_back_when_it_is_killed_together_with_its_watchdog(new_pilot, mode):
    pilot = new_pilot(mode)
    runaway, before = pilot.resident(10, 100, then="await alloc:300 hold"), pilot.status()
    home = pilot.home
    killed = statedir.read_info(home)["keepers"]
    os.killpg(before["watchdog_pid"], signal.SIGKILL)
    # Killed keepers take a moment to die, so only new names in pilot.json show the return.
    wait_for(lambda: statedir.read_info(home).get("keepers", killed) != killed, "new keepers")
    after = pilot.status()
    assert (after["pilot_id"], after["pool"]["booked"]) == (before["pilot_id"], 100 * MIB)
    assert (runaway.go().outcome, pilot.run(["true"]).code) == ("memory_limit", 0)
    pilot.assert_settled()


def test_a_payload_whose_supervisor_is_killed_is_ended_and_cleaned_up(pilot):
    run = pilot.launch(["sh", "-c", "(setsid sleep 1000 & echo $!); read line"])
    daemon = int(run.line())
    run.process.kill()
    pilot.assert_settled()
    assert not is_alive(daemon)
    # The journal is written in the background, and there is no supervisor left to wait for that.
    wait_for(lambda: run.name in names_in_journal(pilot), "its journal entry")
    assert [e["report"]["cause"] for e in pilot.entries() if e["report"]["name"] == run.name] == [
        "supervisor_lost"
    ]


@pytest.mark.long
def test_blows_at_random_moments(new_pilot, mode):
    pilot = new_pilot(mode, {"pool": {"overbook": 4}, "warning": {"grace": "2s"}}, mib=320)
    chaos = Chaos(pilot, seed=1)
    chaos.run(payloads=36 if LONG else 12, at_once=3, blow_every=2)
    chaos.check()
    assert len(set(chaos.blows)) == 6


def test_a_deleted_state_directory_is_made_again(new_pilot, mode):
    pilot = new_pilot(mode)
    earlier, running = pilot.run(["true"]), pilot.resident(1)
    shutil.rmtree(pilot.state_dir)
    wait_for(lambda: pilot.run(["true"], name="later").code == 0)
    assert running.go().outcome == "exited"
    assert mode == "admin" or wait_for((pilot.state_dir / "manager.log").exists)
    history = pilot.cli("history", "--json").stdout
    assert [history.count(f'"name": "{run.name}"') for run in (earlier, running)] == [1, 1]


@pytest.mark.long
def test_a_stale_socket_and_two_starts_at_once_give_one_manager(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    pilot.shell("mkdir state")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(pilot.state_dir / "manager.sock"))
    refused = pilot.run(["true"], state_dir=pilot.state_dir)
    assert refused.code == 125 and "pilotcg start" in refused.stderr

    command = [*pilot.command, *map(str, pilot.start_arguments())]
    starts = [pilot.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    (first, said), (second, said_too) = (start.communicate() for start in starts)
    assert first == second != b""
    assert (said + said_too).count(b"already runs") == 1
    assert pilot.run(["true"], state_dir=pilot.state_dir).code == 0


@pytest.mark.long
def test_a_dead_socket_in_place_of_a_running_managers_is_replaced(pilot):
    manager, home = pilot.status()["manager_pid"], pilot.home
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(home / "stale"))
    (home / "stale").replace(home / "manager.sock")
    assert pilot.status()["manager_pid"] == manager


@pytest.mark.long
def test_a_manager_out_of_descriptors_kills_nobody_and_recovers(pilot):
    healthy = pilot.resident(1)
    manager = pilot.status()["manager_pid"]
    limits = resource.prlimit(manager, resource.RLIMIT_NOFILE)
    resource.prlimit(manager, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        newcomer = pilot.launch(["true"])
        wait_for(lambda: "Too many open files" in pilot.log)
    finally:
        resource.prlimit(manager, resource.RLIMIT_NOFILE, limits)
    assert (newcomer.outcome, healthy.go().outcome) == ("exited", "exited")


@pytest.mark.long
def test_many_launches_at_once(new_pilot, mode):
    pilot, count = new_pilot(mode, mib=1200), 16 if IN_GUEST and not LONG else 64
    runs = [pilot.launch(["cat", "/proc/self/cgroup"], 16) for _ in range(count)]
    assert [run.stderr for run in runs if run.outcome != "exited"] == []
    assert not IN_GUEST or len({run.output for run in runs if run.output.endswith("/job\n")}) == count
    assert pilot.status()["totals"]["managers"] == 1
    pilot.assert_settled()
    assert names_in_journal(pilot) == {run.name: 1 for run in runs}


def test_with_both_keepers_gone_a_payload_still_ends_with_a_report(new_pilot, mode):
    pilot = new_pilot(mode)
    run = pilot.launch("daemon:1 await alloc:86 until:hooked exit:4", 100, on_warning="touch hooked; sleep 2")
    daemon = int(run.line())
    run.go()
    wait_for((pilot.directory / "hooked").exists)  # the worst moment: it is frozen
    pilot.kill_keepers_for_good()
    assert (run.outcome, run.code) == ("exited", 4)
    assert not is_alive(daemon)
    pilot.start()
    assert pilot.run(["true"], 300).code == 0 and pilot.status()["pool"]["limit"] > 300 * MIB
