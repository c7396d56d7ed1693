"""The learner's arithmetic, in examples that were worked out from docs/design.md."""

import math

import attrs
import pytest
from pytest import approx

from pilotcg.decide import experience, overbooking
from pilotcg.decide.experience import Experience, Situation, Tenant
from pilotcg.policy.keys import AUTO, Policy, Prior

PILOT = Situation(allocation=1000, limit=900, cpus=4, age=500)
MORTAL = PILOT._replace(lifetime=4800, time_left=4000, cpus=8)  # its payloads settle in 100 s
JUMPER = Tenant(request=200, used=160, peak=160, growth=0, age=100, cpus=2, cpu_rate=1)
JUMP = [(10, 20), (50, 60), (80, 60), (90, 144), (100, 160)]
KNOWN = Experience([50, 100, 100, 150], weight=1e12, ratio=0.5, cpu_ratio=0.5, settling=1e6, turnovers=5)


def tenant(age, request=400, used=100, growth=0.0, cpu_rate=0.0, cpus=1):
    return Tenant(request, used, used, growth, age, cpus, cpu_rate)


def offer(tenants, learnt=None, pilot=PILOT, **policy):
    both_auto = Policy(overbook=AUTO, overbook_cpus=AUTO, **policy)
    return overbooking.offer(both_auto, learnt or Experience(), tenants, pilot)


def test_a_profile_is_read_between_its_points():
    assert [experience.peak_until(JUMP, age) for age in (0, 5, 30, 95)] == [0, 10, 40, 152]
    assert (experience.growth_at(JUMP, 100), experience.growth_at(JUMP, 0)) == (4, 0)


def test_each_success_counts_by_its_request_and_its_time():
    learnt = Experience()
    assert (learnt.typical_seconds, learnt.jump) == (0, 0.15)
    learnt.note_success(JUMPER, JUMP, PILOT)
    # Its first half foretold 110 of the 160, and it had 140 to spare then.
    assert (learnt.squared_jumps, learnt.squared_gaps, learnt.jump) == approx((0.0625, 0.49, 0.25))
    assert (learnt.ratio, learnt.cpu_ratio, learnt.settling) == approx((0.8, 0.5, 90))
    learnt.note_success(tenant(300, 100, 20, cpu_rate=1), [(1, 20), (300, 20)], PILOT._replace(age=600))
    share = 30_000 / (20_000 * 127 / 128 + 30_000)
    assert (learnt.ratio, learnt.cpu_ratio) == approx((0.8 - 0.6 * share, 0.5 + 0.5 * share))
    assert (learnt.squared_jumps, learnt.squared_gaps) == approx((0.0625 * (1 - share), 0.49 + 0.15 * share))
    assert (learnt.turnovers, learnt.core_turnovers, learnt.settling) == approx((0.35, 0.875, 90 * 127 / 128))
    assert (learnt.last_start, learnt.core_seconds_done, learnt.has_history) == (400, 500, False)
    learnt.note_success(JUMPER._replace(age=0.5), JUMP, PILOT)
    assert (learnt.has_history, learnt.durations) == (True, [100, 300, 0.5])


@pytest.mark.parametrize(("age", "durations", "turnovers"), [(1100, [50, 150, 100], 7.2), (1101, [100], 0.2)])
def test_a_campaign_that_ended_long_ago_is_forgotten(age, durations, turnovers):
    learnt = Experience([50, 150], weight=1e6, last_finish=500, turnovers=7)
    learnt.note_success(JUMPER, JUMP, PILOT._replace(age=age))
    assert (learnt.durations, learnt.turnovers) == (durations, approx(turnovers))
    assert (learnt.weight == 20_000) == (len(durations) == 1)


def test_it_remembers_only_the_latest_durations():
    learnt = Experience([1.0] * 128, last_finish=500)
    learnt.note_success(JUMPER, JUMP, PILOT)
    assert learnt.durations == [1] * 127 + [100]


def test_a_stranger_climbs_for_twice_as_long_as_the_known_and_started_after_them():
    learnt = attrs.evolve(KNOWN, settling=20, last_start=400)
    found = [learnt.is_stranger(tenant(age, growth=2), PILOT) for age in (40, 41, 99, 100)]
    assert found == [False, True, True, False] and not learnt.is_stranger(tenant(50, growth=0.8), PILOT)


@pytest.mark.parametrize(
    ("pilot", "booked", "expected_work"),
    [
        (MORTAL, 16, 72_000),
        (MORTAL, 2, 48_000),
        (MORTAL._replace(time_left=-5), 8, 40_000),
        (PILOT, 8, 46_000),
        (PILOT, 0, 40_000),
    ],
)
def test_caution_grows_with_the_share_of_the_pilots_work_that_is_lost(pilot, booked, expected_work):
    learnt = attrs.evolve(KNOWN, core_seconds_done=40_000)
    learnt.note_eviction(JUMPER)
    assert learnt.caution(pilot, booked) == approx((200 / (expected_work / 100)) ** 2)
    assert attrs.evolve(learnt, core_seconds_lost=1e9).caution(pilot, booked) == 1


def test_the_worst_moment_ahead_decides_what_is_to_spare():
    # In 70 s it will use 170, and four in five still run then. It may also jump by 15% of its 300 unused.
    doubt, grower = math.sqrt(45**2 + 0.3 * 0.8 * 0.2 * 170**2), [tenant(40, growth=1)]
    made = offer(grower, KNOWN)
    assert (made.spare, made.memory) == approx((900 - 136 - doubt, (400 + 2 * (764 - doubt)) / 1000))
    assert made.reason == "payloads peak at 50% of their requests; no more would be safe"
    assert offer(grower, KNOWN, PILOT._replace(can_pause=True)).spare == approx(900 - 136 - 0.7 * doubt)
    assert offer(grower, attrs.evolve(KNOWN, core_seconds_lost=1e9)).spare == approx(765 - 136 - doubt)
    assert offer(grower, KNOWN, overbook_max=1.5).reason.endswith("at pool.overbook_max")
    assert offer(grower, attrs.evolve(KNOWN, turnovers=0.3))[::2][:2] == (
        1.3,
        "payloads peak at 50% of their requests; rising as more do so",
    )


@pytest.mark.parametrize(
    ("running", "learnt", "pilot", "to_come"),
    [
        (tenant(5), KNOWN, PILOT, 200),  # too young to show anything, so it is like the others
        (tenant(200, growth=0.1), KNOWN, PILOT, 120),  # older than any other, so it may last as long again
        (tenant(200, growth=0.1), KNOWN, MORTAL, 220),  # or for a quarter of the pilot's life
        (tenant(2000, growth=0.01), None, MORTAL, 120),
        (tenant(2000, growth=0.01), None, PILOT, 316),  # a quarter of a day
        (tenant(200, growth=0.21), None, MORTAL, 400),  # it still climbs
        (tenant(99), None, MORTAL, 400),
        (tenant(40)._replace(is_returning=True), KNOWN, PILOT, 400),
    ],
)
def test_what_a_running_payload_counts_as(running, learnt, pilot, to_come):
    assert offer([running], learnt, pilot).spare == approx(900 - 45 - to_come)


def test_settled_payloads_and_a_prior_say_how_far_a_factor_may_rise():
    settled = [tenant(200, 500, growth=0.05)]
    assert offer(settled, pilot=MORTAL).memory == approx(1 + 2 * 340 / 1000)
    assert offer([], pilot=MORTAL, prior=Prior(0.5, 0.5))[:2] == (1.25, 1.25)
    assert offer([], pilot=MORTAL, prior=Prior(0.8, 1))[:2] == approx((0.9 / 0.8, 1.1))
    assert "peak at 36%" in offer(settled, pilot=MORTAL, prior=Prior(0.5, 0.5)).reason
    assert offer([], pilot=MORTAL)[:2] == (1, 1) and offer([], pilot=MORTAL).cpus_reason.startswith(
        "learning"
    )


@pytest.mark.parametrize(
    ("cpu_rate", "pilot", "more_cores", "words"),
    [
        (0.8, {}, 2, "rising as more do so"),
        (0.95, {}, (8.8 - 7.6) / 0.95, "allows no more"),
        (0.9, {"slowdown": 1.04}, (8.8 / 1.04 - 7.488) / 0.936, "take 1.04 times as long"),
        (0.7, {"slowdown": 1.08}, (5.6 * 1.1 - 6.048) / 0.756, "take 1.08 times as long"),
        (0.95, {"time_left": 210}, (8.4 - 7.6) / 0.95, "before the pilot ends"),
        (0.95, {"time_left": 10}, (8 - 7.6) / 0.95, "before the pilot ends"),
    ],
)
def test_cores_are_added_until_payloads_would_be_too_slow(cpu_rate, pilot, more_cores, words):
    made = offer([tenant(200, 10, 1, cpu_rate=2 * cpu_rate, cpus=2)] * 4, pilot=MORTAL._replace(**pilot))
    assert made.cpus == approx(1 + more_cores / 8) and words in made.cpus_reason


def test_newcomers_count_as_busy_and_are_given_time_to_show_it():
    old, new = [tenant(200, 10, 1, cpu_rate=0.5)] * 14, [tenant(24, 10, 1)] * 2
    assert offer(old + new, pilot=MORTAL).cpus == approx(2)
    assert offer(old + [tenant(25, 10, 1)] * 2, pilot=MORTAL).cpus == approx(2.25)
    assert offer(old + old[:2] + new, pilot=MORTAL).cpus == approx((18 + (8.8 - 9) / 0.5) / 8)
    assert offer(old, pilot=MORTAL, overbook_cpus_max=1.5).cpus_reason.endswith("at pool.overbook_cpus_max")
    assert offer(old[:1], pilot=MORTAL._replace(cpus=1)).cpus == 2
    assert offer(old[:1], pilot=MORTAL).cpus == 1.125
