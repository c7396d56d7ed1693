"""A payload meets its own limit, and nothing else suffers."""

import json
import signal

import pytest
from support import MIB, is_alive
from support.pilots import steps


def test_a_runaway_dies_alone_with_a_true_report(pilot):
    bystander = pilot.resident(20)
    runaway = pilot.run("alloc:300 hold", 64, name="reco")

    report = runaway.report
    assert runaway.code == -signal.SIGKILL
    assert (report["outcome"], report["signal"], report["exit_code"]) == ("memory_limit", 9, None)
    assert (report["mode"], report["memory"]["request"], report["memory"]["limit"]) == (
        pilot.mode,
        64 * MIB,
        64 * MIB,
    )
    assert report["memory"]["peak"] >= 64 * MIB
    assert "limit of 64 MiB" in runaway.stderr and "such as 128 MiB" in runaway.stderr
    assert bystander.go().outcome == "exited" and bystander.stderr == ""
    assert report in map(json.loads, pilot.cli("history", "--json").stdout.splitlines())


def test_the_next_payload_inherits_no_peak_or_kill(pilot):
    pilot.run("alloc:300 hold", 100, name="same")
    report = pilot.run(["true"], 100, name="same").report
    assert report["outcome"] == "exited"
    assert not report["oom_kills"] and (report["memory"]["peak"] or 0) < 20 * MIB


def test_a_daemonised_child_counts_towards_the_limit(pilot):
    assert pilot.run("daemon:300 hold", 64).outcome == "memory_limit"


def test_nothing_of_a_payload_is_left(pilot):
    run = pilot.launch("daemon:1 await")
    daemon = int(run.line())
    assert run.go().outcome == "exited"
    assert not is_alive(daemon)


@pytest.mark.long
def test_shared_pages_count_once(pilot):
    run = pilot.launch("alloc:60 workers:4:0 say:up await", 100).expect("up")
    assert 60 * MIB < run.status["memory"]["used"] < 90 * MIB
    assert run.go().report["memory"]["peak"] < 90 * MIB


def test_a_tiny_limit_kills_the_payload_and_not_its_supervisor(pilot):
    assert pilot.run("alloc:50 hold", 1).outcome == "memory_limit"


def test_the_whole_group_dies_with_one_worker(pilot):
    assert pilot.run("workers:3:5 workers:1:300 hold", 100).outcome == "memory_limit"


def test_without_oom_group_single_processes_die_and_are_counted(new_pilot, mode):
    pilot = new_pilot(mode, {"payload": {"oom_group": False}})
    run = pilot.run(["sh", "-c", '"$@"; echo survived', "sh", *steps("alloc:300 hold")])
    assert (run.outcome, run.code, run.output) == ("exited", 0, "survived\n")
    assert run.report["oom_kills"] >= 1 and "for lack of memory" in run.stderr


def test_a_nested_run_has_its_own_limit_and_books_nothing(pilot):
    inner = [*pilot.command, "run", "--name", "inner", "--exit-code", "--memory", "40", "--"]
    outer = pilot.launch([*inner, *steps("say:up await alloc:300 hold")], 200).expect("up")
    assert pilot.status()["pool"]["booked"] == 200 * MIB
    assert outer.go().wait().code == 137
    assert "inner: The payload went over its memory limit of 40 MiB" in outer.stderr


def test_a_nested_run_cannot_outgrow_its_parent(pilot):
    inner = [*pilot.command, "run", "--memory", "4G", "--"]
    assert pilot.run([*inner, *steps("alloc:300 hold")], 80).outcome == "memory_limit"


def test_a_payload_may_not_stop_the_manager_or_change_another(pilot):
    other = pilot.resident(1, name="other")
    stop = pilot.run([*pilot.command, "stop"])
    change = pilot.run([*pilot.command, "set", "other", "cpu.weight", "1"])
    assert (stop.code, change.code) == (1, 1)
    assert "may not stop" in stop.stderr and "may not change" in change.stderr
    assert other.status["cpu_weight"] == 100


@pytest.mark.parametrize("weight", ["0", "10001"])
@pytest.mark.long
def test_an_impossible_weight_is_named(pilot, weight):
    pilot.resident(1, name="reco")
    assert "from 1 to 10000" in pilot.cli("set", "reco", "cpu.weight", weight, expect=2).stderr


def test_run_without_a_manager_leaves_nothing_behind(new_pilot, mode):
    pilot = new_pilot(mode, start=False)
    before = pilot.slot and pilot.slot.snapshot()
    run = pilot.run("alloc:300 hold", 64)
    assert (run.outcome, run.report["mode"], run.report["memory"]["limit"]) == (
        "memory_limit",
        mode,
        64 * MIB,
    )
    assert not [path for path in pilot.directory.iterdir() if path.is_dir()]
    assert before == (pilot.slot and pilot.slot.snapshot())


def test_stop_ends_the_payloads_and_keeps_the_journal(new_pilot, mode):
    pilot = new_pilot(mode)
    run, status = pilot.resident(1), pilot.status()
    assert "1 signaled" in pilot.cli("stop").stderr
    assert (run.outcome, run.report["cause"]) == ("signaled", "pilot_stopped")
    assert not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"])
    assert not (pilot.state_dir / "journal.jsonl").is_symlink()
    assert [entry["report"] for entry in pilot.entries()] == [run.report]
