"""A shortage costs the least valuable payload, and nothing else."""

import os
import signal

import pytest
from support import IN_GUEST, LONG, MIB, oom_score, wait_for

TRIALS = 20 if LONG else 2
GUEST_WAYS = [
    ("delegated", "flat"),
    ("admin", "flat"),
    *(pytest.param("admin", layout, marks=pytest.mark.long) for layout in ("scope", "slurm")),
]
pytestmark = pytest.mark.parametrize(
    ("mode", "layout"), GUEST_WAYS if IN_GUEST else [("polling", None)], indirect=True
)


def pool_mib(pilot):
    return pilot.status()["pool"]["limit"] // MIB


def test_the_low_priority_payload_of_many_small_processes_is_evicted(pilot):
    room = pool_mib(pilot)
    protected = pilot.resident(room * 65 // 100, room, priority=10)
    for _ in range(TRIALS):
        victim = pilot.run(f"workers:6:{room // 10} hold", room)
        assert (victim.outcome, victim.report["cause"]) == ("evicted", "pool")
        assert "not its fault" in victim.stderr
    assert protected.go().outcome == "exited"
    pilot.assert_settled()


@pytest.mark.both_modes
def test_an_idle_victim_is_evicted_when_the_other_grows(pilot):
    room = pool_mib(pilot)
    growth = f"await alloc:{room * 30 // 100} say:grown await free:{room * 30 // 100} say:shrunk " * TRIALS
    protected = pilot.resident(room * 40 // 100, room, then=growth, priority=10)
    for _ in range(TRIALS):
        victim = pilot.launch(f"workers:6:{room // 20} say:up hold", room).expect("up")
        protected.go().expect("grown")
        assert victim.outcome == "evicted"
        protected.go().expect("shrunk")
    assert protected.outcome == "exited"
    pilot.assert_settled()


@pytest.mark.long
def test_among_equals_the_newest_goes_and_the_tiny_are_passed_over(pilot):
    room = pool_mib(pilot)
    oldest = pilot.resident(room * 4 // 10, room, then=f"await alloc:{room * 3 // 10} say:grown await")
    newer = pilot.resident(room * 4 // 10, room)
    tiny = pilot.launch(["sh", "-c", "echo up; read line"], 16).expect("up")
    oldest.go().expect("grown")
    assert newer.outcome == "evicted"
    assert "chosen because it was the newest" in pilot.cli("history", newer.name).stdout
    assert (oldest.go().outcome, tiny.go().outcome) == ("exited", "exited")


def test_without_strict_limits_the_one_over_its_request_goes_first(new_pilot, mode, layout):
    loose = {"payload": {"strict": False}}
    pilot = new_pilot(mode, loose, site_policy=loose, mib=256, layout=layout)
    room = pool_mib(pilot)
    greedy = pilot.resident(room // 2, 16)
    honest = pilot.resident(room * 6 // 10, 200)
    assert (greedy.outcome, greedy.report["memory"]["limit"]) == ("evicted", None)
    assert honest.go().outcome == "exited"


def test_a_payload_that_the_pool_cannot_hold_is_told_so_and_not_blamed(pilot):
    run = pilot.run("alloc:600 hold", 1000)
    assert (run.outcome, run.report["suggested_request"]) == ("evicted", None)
    assert run.report["memory"]["limit"] < 512 * MIB and "where there is more memory" in run.report["message"]
    assert "can give it at most" in run.stderr.splitlines()[0]


@pytest.mark.long
def test_a_payload_that_nearly_fills_the_pool_is_not_blamed_for_a_neighbour(pilot):
    room = pool_mib(pilot)
    small = pilot.launch(f"say:up await alloc:{room // 12}:0.01 hold", 100).expect("up")
    large = pilot.resident(room * 95 // 100, 500, priority=1)
    assert (small.go().outcome, large.go().outcome) == ("evicted", "exited")


@pytest.mark.long
def test_admission_goes_by_bookings_and_waiters_keep_their_turn(pilot):
    first = pilot.resident(1, 900)
    refused = pilot.run(["true"], 200)
    assert (refused.code, refused.outcome) == (75, "refused")

    large = pilot.launch("say:up await", 1000, wait="5m")
    wait_for(lambda: pilot.status()["pool"]["waiting"] == 1)
    small = pilot.launch(["true"], 100, wait="5m")  # it would fit, but it came later
    wait_for(lambda: pilot.status()["pool"]["waiting"] == 2)
    assert pilot.status()["pool"]["room"] == 0
    first.go()
    large.expect("up")
    assert pilot.status()["pool"]["waiting"] == 1
    assert (large.go().outcome, small.outcome) == ("exited", "exited")


def test_admission_goes_by_measured_use_too(pilot):
    run = pilot.resident(pool_mib(pilot) * 92 // 100, 500)
    wait_for(lambda: pilot.status()["pool"]["room"] == 0)
    refused = pilot.run(["true"], 16)
    assert refused.code == 75 and "the pool is using" in refused.stderr
    assert run.go().outcome == "exited"


@pytest.mark.long
def test_a_wait_ends_by_its_deadline_or_by_a_signal(pilot):
    pilot.resident(1, 1000)
    assert pilot.run(["true"], 100, wait="200ms").code == 75
    waiter = pilot.launch(["true"], 100, wait="5m")
    wait_for(lambda: pilot.status()["pool"]["waiting"])
    assert (waiter.end().code, waiter.outcome) == (-signal.SIGTERM, "refused")
    wait_for(lambda: [entry for entry in pilot.entries() if entry["report"]["name"] == waiter.name])


@pytest.mark.long
def test_a_request_that_can_never_fit_is_invalid(pilot):
    run = pilot.run(["true"], 1025, wait="5m")
    assert run.code == 125 and "Ask for less" in run.stderr


def test_oom_scores_follow_the_eviction_order_from_the_inherited_floor(pilot):
    floor = 800 if pilot.slot else oom_score(os.getpid())
    first = pilot.run(["sh", "-c", "cat /proc/self/oom_score_adj"])
    assert int(first.output) > floor

    runs = [pilot.launch("daemon:1 await", priority=priority) for priority in (5, 0, 9)]
    daemons = [int(run.line()) for run in runs]
    wait_for(
        lambda: floor < oom_score(daemons[2]) < oom_score(daemons[0]) < oom_score(daemons[1]) == 1000,
        "the order",
    )
    runs[1].go().wait()
    wait_for(lambda: oom_score(daemons[0]) == 1000, "the order to be renewed")


@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.both_modes
def test_a_shortage_without_the_manager_spares_the_pilot_and_throttles_nobody(pilot, blow):
    room = pool_mib(pilot)
    protected = pilot.resident(room // 2, room, then="await alloc:8 say:unhindered await", priority=10)
    grower = pilot.launch(f"say:up await alloc:{room * 7 // 10} hold", room).expect("up")
    old = pilot.signal_manager(blow)
    grower.go()
    assert grower.outcome == "evicted"
    pilot.await_new_manager(old)
    assert pilot.status()["pool"]["booked"] == room * MIB
    assert protected.go().expect("unhindered").go().outcome == "exited"
