"""`resize`, and `set NAME priority`."""

import pytest
from support import MIB


@pytest.mark.both_modes
def test_a_resized_payload_uses_its_new_room_unwarned(pilot):
    run = pilot.launch("trap:USR1 say:up await alloc:200 say:grown await", 100, warn_signal="USR1").expect(
        "up"
    )
    pilot.cli("resize", run.name, "--memory", "300Mi")
    assert pilot.status()["pool"]["booked"] == 300 * MIB
    run.go().expect("grown")
    assert (run.go().outcome, run.report["warnings"], run.report["memory"]["limit"]) == (
        "exited",
        0,
        300 * MIB,
    )


def test_growth_is_booked_or_refused_and_shrinking_never_kills(pilot):
    pilot.resident(1, 700)
    run = pilot.resident(60, 200, then="await alloc:100 hold")
    assert "is booked" in pilot.cli("resize", run.name, "--memory", "400", expect=75).stderr
    assert "Ask for less" in pilot.cli("resize", run.name, "--memory", "2G", expect=75).stderr
    assert "is using" in pilot.cli("resize", run.name, "--memory", "50", expect=75).stderr
    assert run.status["memory"]["limit"] == 200 * MIB
    pilot.cli("resize", run.name, "--memory", "80")
    assert run.is_running and pilot.status()["pool"]["booked"] == 780 * MIB
    assert (run.go().outcome, run.report["memory"]["limit"]) == ("memory_limit", 80 * MIB)


@pytest.mark.long
def test_a_new_priority_changes_who_is_evicted(pilot):
    room = pilot.status()["pool"]["limit"] // MIB
    older = pilot.resident(room * 4 // 10, room)
    newer = pilot.resident(room * 4 // 10, room, then=f"await alloc:{room * 3 // 10} say:grown await")
    pilot.cli("set", older.name, "priority", "-1")
    assert pilot.status()["next_victim"] == older.status["id"]
    newer.go().expect("grown")
    assert (older.outcome, newer.go().outcome) == ("evicted", "exited")


@pytest.mark.long
def test_a_payload_can_do_neither_for_itself(pilot):
    script = '"$@" resize me --memory 200; "$@" set me priority 9'
    run = pilot.run(["sh", "-c", script, "sh", *pilot.command], name="me")
    assert "may not resize" in run.stderr and "may not change a priority" in run.stderr
    assert (run.report["memory"]["request"], pilot.entries()[-1]["priority"]) == (64 * MIB, 0)


@pytest.mark.long
def test_resize_does_not_pass_the_policy(new_pilot, mode):
    policy = {"payload": {"memory_max": "200M"}}
    pilot = new_pilot(mode, None if mode == "admin" else policy, site_policy=policy)
    run = pilot.resident(1)
    assert "payload.memory_max" in pilot.cli("resize", run.name, "--memory", "201", expect=2).stderr
