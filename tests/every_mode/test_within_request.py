"""A payload that keeps within its request is neither clipped nor blamed."""

import pytest
from support import MIB, wait_for
from support.pilots import steps


@pytest.mark.long
def test_a_lone_payload_can_use_1880_of_a_2000_mib_pilot(new_pilot, mode):
    run = new_pilot(mode, mib=2000).run("alloc:1880 sleep:1", 2000)
    assert (run.outcome, run.stderr) == ("exited", "")


def test_waiting_runs_evict_nobody(new_pilot, mode):
    pilot = new_pilot(mode, mib=1000)
    running = [pilot.resident(385, 500) for _ in range(2)]
    waiters = [pilot.launch(["true"], 500, wait="1h") for _ in range(32)]
    wait_for(lambda: pilot.status()["pool"]["waiting"] + sum(not run.is_running for run in waiters) == 32)
    assert [run.go().outcome for run in running] == ["exited"] * 2
    assert {run.outcome for run in waiters} <= {"exited", "refused" if pilot.slot else "exited"}


def test_lazily_freed_memory_is_not_use(pilot):
    run = pilot.run("trap:USR1" + " lazy:120 sleep:0.6" * 3, 200, warn_signal="USR1")
    assert (run.outcome, run.report["warnings"]) == ("exited", 0)


@pytest.mark.long
def test_the_largest_process_is_found_among_hundreds(pilot):
    script = 'for i in $(seq 300); do sleep 999 & done; echo $$; exec "$@"'
    run = pilot.launch(["sh", "-c", script, "sh", *steps("workers:1:100 say:up await")], 400)
    run.line()
    run.expect("up")
    wait_for(lambda: len(run.status["trend"]) > 1 and run.status["trend"][-1] > 100 * MIB)
    run.process.kill()
    pilot.assert_settled()
    assert pilot.entries()[-1]["report"]["largest_processes"][0]["used"] > 100 * MIB


@pytest.mark.both_modes
def test_an_observing_pilot_harms_nobody_and_says_what_it_would_have_done(new_pilot, mode):
    policy = {"observe": True, "pool": {"overbook": 2}, "payload": {"pids_max": 1}}
    pilot = new_pilot(mode, policy, "--memory", "300", site_policy=policy, mib=900)
    assert pilot.environment["PILOTCG_ADVERTISE_MEMORY"] == "300"
    over = pilot.launch("trap:USR1 threads:1 alloc:90 say:up await", 32, warn_signal="USR1").expect("up")
    older, newer = pilot.resident(130, 250), pilot.resident(130, 250)
    wait_for(lambda: "would have ended it as evicted" in pilot.log)
    huge = pilot.run(["true"], 5000)
    assert [run.go().outcome for run in (over, older, newer)] == ["exited"] * 3
    assert [run.report["would_have"] for run in (over, older, newer, huge)] == [
        "memory_limit",
        None,
        "evicted",
        "refused",
    ]
    assert (over.report["warnings"], over.report["memory"]["limit"], over.stderr, huge.code) == (
        0,
        None,
        "",
        0,
    )
    assert "enforcement would have ended 3 of them" in pilot.cli("history").stdout
    pilot.cli("htcondor", "configure", "config")
    fragment = (pilot.directory / "config/90-pilotcg.config").read_text()
    assert "\nSTART " not in fragment and "\nMEMORY " not in fragment
