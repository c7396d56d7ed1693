"""Verdicts, warning phases, stalls and sampling."""

import pytest
from support import MIB

from pilotcg.decide import sampling, stalls, verdict, warnings
from pilotcg.decide.life import State
from pilotcg.decide.verdict import Ending, Evidence


@pytest.mark.parametrize(
    ("ending", "cause", "outcome"),
    [
        (Ending(None, 9, "pool", Evidence(1, own_ooms=1)), "pool", "evicted"),
        (Ending(None, 9, None, Evidence(2, 1, 1), "pool"), "own_limit", "memory_limit"),
        (Ending(None, 9, None, Evidence(1, 0, 1), "pool"), "nested_limit", "memory_limit"),
        (Ending(None, 9, None, Evidence(2, 0, 1), "pool"), "pool", "evicted"),
        (Ending(None, 9, None, Evidence(1), "pool"), "pool", "evicted"),
        (Ending(None, 9, None, Evidence(1)), "host", "host_oom"),
        (Ending(137, None, None, Evidence(1, 1)), "own_limit", "memory_limit"),
        (Ending(None, 9, None, Evidence(0, 1), "pool"), None, "signaled"),
        (Ending(None, 11, None, Evidence(1, 1)), None, "signaled"),
        (Ending(0, None, "pool"), None, "exited"),
        (Ending(None, 9, "supervisor_lost", Evidence(1, 1)), "own_limit", "memory_limit"),
        (Ending(None, 9, None, Evidence(is_lost=True)), None, "unknown"),
    ],
)
def test_causes_are_found_in_order(ending, cause, outcome):
    assert (verdict.find_cause(ending), verdict.outcome_of(ending, cause)) == (cause, outcome)
    message = verdict.message_for(ending, cause, 128 * MIB, 128 * MIB, "")
    assert ("ask for more" in message) == (cause == "own_limit")
    assert ("run it again unchanged" in message) == (outcome in ("evicted", "host_oom"))


def test_a_payload_living_at_95_percent_is_warned_once_and_then_left_alone():
    phase, brakes = State.RUNNING, []
    for used, grace_is_over in [
        (80, True),
        (90, True),
        (95, False),
        (95, True),
        (85, True),
        (95, True),
        (60, True),
    ]:
        phase = warnings.next_state(phase, used * MIB, 100 * MIB, 0.9, grace_is_over=grace_is_over)
        brakes.append((warnings.brake_for(phase, 100 * MIB, 0.9) or 0) // MIB)
    assert brakes == [90, 95, 95, 0, 0, 0, 90]


def diagnosis(blocked):
    history = stalls.History()
    for time in range(12):
        history = stalls.advance(history, stalls.Look(time, blocked(time)))
    return (stall := stalls.diagnose(history, after=10)) and stall.kind


def test_only_a_wait_without_progress_is_a_stall():
    assert diagnosis(lambda t: {7: ("rpc_wait_bit_killable", 3)}) == "d_state"
    assert diagnosis(lambda t: {7: ("io_schedule", t)}) is None
    assert diagnosis(lambda t: {7: ("rpc_wait_bit_killable", 3)} if t != 5 else {}) is None
    for harmless in ("__mem_cgroup_handle_over_high", "__refrigerator", "kernel_clone"):
        assert diagnosis(lambda t, wchan=harmless: {7: (wchan, 3)}) is None


def pace(payloads, idle_for=0, headroom=2**62):
    return sampling.Pace(payloads, 1000, idle_for, headroom, 300, False, ran_since_inspection=not idle_for)


def test_polling_is_faster_near_a_limit():
    near, far = (sampling.when_polling(pace(4, headroom=mib * MIB), 2**62)[0] for mib in (5, 4000))
    assert near == 0.01 < far == 0.25


@pytest.mark.parametrize("payloads", [1, 256, 2560])
def test_an_idle_payload_is_looked_at_often_enough_to_see_a_stall(payloads):
    (busy, inspection), (idle, _) = (sampling.with_cgroups(pace(payloads, each)) for each in (0, 10))
    assert busy <= idle <= 300 / 4
    assert inspection <= busy


def test_a_bounded_profile_keeps_a_spike():
    profile = []
    for second in range(1000):
        sampling.extend_profile(profile, second, 900 if second == 321 else 100 + second % 3)
    assert len(profile) == sampling.PROFILE_POINTS and (321, 900) in profile
