"""For tools that know only a command's exit status."""

import subprocess

from support import MIB, wait_for
from support.pilots import steps


def test_an_eviction_and_a_runaway_can_have_exit_codes_of_their_own(pilot):
    codes = {"exit_code_for": ["evicted=42", "memory_limit=43", "refused=44"]}
    room = pilot.status()["pool"]["limit"] // MIB
    victim = pilot.resident(room * 6 // 10, room, **codes)
    pilot.resident(room * 6 // 10, room, priority=1)
    ends = [victim.wait(), pilot.run("alloc:300:0.003 hold", 32, **codes), pilot.run(["true"], 9999, **codes)]
    assert [run.code for run in (*ends, pilot.run("exit:3", 32, **codes))] == [42, 43, 44, 3]
    assert "The outcomes are" in pilot.run(["true"], exit_code_for="killed=1").stderr


def test_an_evicted_payload_waits_until_it_would_fit_and_runs_again_as_often_as_allowed(pilot):
    room = pilot.status()["pool"]["limit"] // MIB
    command = ["sh", "-c", 'exec "$@" >&2', "sh", *steps(f"alloc:{room * 6 // 10} say:up hold")]
    victim = pilot.launch(command, room, retry_evicted=1, popen={"stdin": subprocess.DEVNULL})
    wait_for(lambda: "up" in victim.stderr)
    grower = pilot.resident(
        room * 6 // 10, room, then=f"await free:9999 await alloc:{room * 6 // 10} hold", priority=1
    )
    wait_for(lambda: pilot.status()["pool"]["waiting"])
    assert victim.is_running and not victim.report_path.exists()
    grower.go()
    wait_for(lambda: victim.stderr.count("up\n") == 2)
    grower.go()
    assert (victim.outcome, victim.code, "Retries left: 0" in victim.stderr) == ("evicted", -9, True)
    assert [entry["report"]["name"] for entry in pilot.entries()[-2:]] == [victim.name] * 2


def test_a_soft_request_sets_no_limit(pilot):
    run = pilot.run("alloc:100 sleep:1", 32, soft=True)
    assert (run.outcome, run.report["memory"]["limit"]) == (
        ("memory_limit", 32 * MIB) if pilot.mode == "admin" else ("exited", None)
    )
