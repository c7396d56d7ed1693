"""The figures in the rules of `decide`, each on both sides of its threshold."""

import attrs
import pytest
from support import MIB

from pilotcg.base.text import label
from pilotcg.decide import (
    budget,
    limits,
    pausing,
    returns,
    sampling,
    shares,
    shortage,
    stalls,
    verdict,
    victims,
    warnings,
)
from pilotcg.decide.budget import Budget, Neighbour, Surroundings
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.decide.thrashing import Strain
from pilotcg.decide.victims import Candidate
from pilotcg.policy.keys import Policy

GIB = 1024 * MIB
POOL = Budget(1000 * MIB, 0, backstop=1100 * MIB, limit=1000 * MIB)


def drawn(mib, supervisors=0, policy=None, leftovers=0, **around):
    surroundings = Surroundings(
        **{"ceiling": mib * MIB, "host_total": 2**40, "host_available": 2**40, **around}
    )
    return budget.draw_up(
        policy or Policy(), mib * MIB, mib * MIB, surroundings, supervisors, leftovers=leftovers * MIB
    )


@pytest.mark.parametrize(
    ("mib", "supervisors", "reserve", "limit"),
    [
        (200, 1, 50, 141),
        (1000, 1, 72, 904),
        (1000, 4, 72, 895),
        (1000, 5, 96, 872),
        (12_048, 1, 172, 11_852),
        (500_000, 2, 1096, 481_442),
    ],
)
def test_the_reserve_and_the_limit(mib, supervisors, reserve, limit):
    result = drawn(mib, supervisors)
    assert (result.reserve // MIB, result.limit // MIB, result.pilot_has_outgrown) == (reserve, limit, False)
    assert drawn(mib, 2, Policy(reserve=40 * MIB)).reserve == 52 * MIB


def test_the_pool_gives_way_to_the_pilot_the_site_and_a_neighbour():
    grown = drawn(4000, pilots_use=1600 * MIB)
    assert (grown.reserve, grown.pilot_has_outgrown) == (1700 * MIB, True)
    assert drawn(1000, others_use=501 * MIB).backstop == 464 * MIB
    late, settled = (drawn(1000, neighbours=(Neighbour(1000 * MIB, held * MIB),)) for held in (900, 540))
    assert (late.backstop, late.waits_for_neighbour) == (68 * MIB, True)
    assert (settled.backstop, settled.waits_for_neighbour, settled.share) == (428 * MIB, False, 500 * MIB)
    assert drawn(1000, pilots_use=200 * MIB, neighbours=(Neighbour(1000 * MIB, 0),)).reserve == 132 * MIB


def test_a_burst_leaves_the_host_a_tenth():
    around = Surroundings(2**40, 10_000 * MIB, 2000 * MIB, pool_used=500 * MIB)
    result = budget.draw_up(Policy(burst=2, reserve=100 * MIB), 1000 * MIB, 2000 * MIB, around, 0)
    assert (result.backstop, result.host_is_short) == (1500 * MIB, True)


def test_leftovers_count_from_a_twentieth_and_an_eighth_must_remain():
    assert [drawn(1000, leftovers=mib).leftovers // MIB for mib in (45, 46)] == [0, 48]
    assert [drawn(1000, leftovers=mib).is_usable for mib in (779, 780)] == [True, False]


def test_the_pilots_brake_lends_it_some_of_the_pools_idle_memory():
    assert [budget.pilots_loan(idle, 100, 50) for idle in (-8, 200, 400)] == [0, 150, 200]
    around = Surroundings(1000 * MIB, 0, 0, others_use=70 * MIB, braked_use=50 * MIB)
    assert [budget.pilots_brake(around, pool * MIB, 10 * MIB) // MIB for pool in (800, 990)] == [174, 16]
    assert budget.private_claim(Policy(headroom=2), 450 * MIB) == 1056 * MIB


def test_a_sites_bound_allows_for_a_startds_rounding():
    assert [bool(budget.why_past_the_most(Policy(), POOL, 900 * MIB, n * MIB)) for n in (101, 102)] == [
        False,
        True,
    ]


def test_limits_follow_the_policy_and_the_life():
    policy = Policy(
        headroom=1.5, memory_max=400 * MIB, swap_max=10 * MIB, pids_max=7, files=(("cpu.max", "cores"),)
    )
    demand, life = Demand(name="", request=200 * MIB, cpus=2, warn_signal=10), Life(0)

    def derived(life, **changes):
        return limits.derive(attrs.evolve(demand, **changes), policy, POOL, life)

    running = derived(life)
    assert (running.own, running.brake, running.swap, running.pids) == (300 * MIB, 270 * MIB, 10 * MIB, 7)
    assert (running.files, running.reprieve) == ((("cpu.max", "200000 100000"),), (0, 0))
    assert derived(life, request=300 * MIB).own == 400 * MIB and derived(life, warn_signal=None).brake is None
    assert derived(life.told("own_limit", 50, None)).reprieve == (51, 50.1)
    assert derived(life.doomed("pool", 100 * MIB)).brake == 116 * MIB
    paused = derived(life.paused(320 * MIB, 1))
    assert (paused.swap, paused.brake, paused.is_frozen, paused.is_swapped_out) == (
        354 * MIB,
        None,
        True,
        True,
    )
    assert derived(life.paused(320 * MIB, 1).woken()).brake == 29 * MIB
    assert derived(life.paused(320 * MIB, 1).killed("pool", 2)).brake is None
    assert (
        limits.derive(attrs.evolve(demand, request=MIB), Policy(), POOL, life, kill_first=True).backstop
        == 7 * MIB
    )
    hook, salvage = (limits.for_side_task(paused, POOL, each) for each in (life, life.ended(1, 0, None)))
    assert (hook.own, hook.backstop, salvage.own, hook.is_frozen, hook.is_swapped_out) == (
        100 * MIB,
        100 * MIB,
        256 * MIB,
        False,
        False,
    )


def test_a_life_counts_its_pauses_apart():
    life = Life(10).paused(1, 20).resumed(25).paused(1, 30)
    assert (life.pauses, life.paused_seconds(32), life.running_seconds(32)) == (2, 7, 15)
    assert (life.ended(33, 0, None).paused_seconds(99), life.ended(33, 0, None).running_seconds(99)) == (
        8,
        15,
    )
    assert [life.told("pool", 40, None).has_had(5, now) for now in (44.9, 45)] == [False, True]
    assert not life.woken().resumed(31).paused(1, 32).is_awake
    with pytest.raises(AssertionError):
        life.ended(33, 0, None).resumed(34)


def test_a_warning_comes_just_below_its_threshold_and_is_rearmed_well_below():
    def after(state, mib):
        return warnings.next_state(state, mib * MIB, 1000 * MIB, 0.9, grace_is_over=False)

    assert [after(State.RUNNING, mib) for mib in (881, 882)] == [State.RUNNING, State.WARNED]
    assert [after(State.RELEASED, mib) for mib in (764, 765)] == [State.RUNNING, State.RELEASED]


def member(id, mib, life=None, request=900, priority=0):
    return shortage.Member(Candidate(id, priority, request * MIB, mib * MIB, 0), life or Life(0))


def steps(members, mib, now=100, pool=POOL):
    return [
        (step.action, step.id, step.cause) for step in shortage.resolve(members, mib * MIB, pool, 10, now)
    ]


def test_memory_that_is_on_its_way_out_condemns_nobody_else():
    other = member("other", 800, priority=1)
    killed, paused = (member("a", 200, life) for life in (Life(0).killed("pool", 98), Life(0).paused(1, 1)))
    condemned = [("condemn", "other", "pool")]
    assert (steps([killed, other], 1000), steps([killed, other], 1000, now=101)) == ([], condemned)
    assert (steps([paused, other], 1199), steps([paused, other], 1200)) == ([], condemned)
    assert steps([member("a", 200, paused.life.woken()), other], 1000) == condemned


def test_a_victim_is_spared_early_only_with_room_to_spare():
    doomed = member("a", 200, Life(0).doomed("pool", 0).told("pool", 95, None))
    assert [steps([doomed], mib) for mib in (989, 990, 1049)] == [[("spare", "a", "pool")], [], []]
    assert [steps([doomed], mib, 105)[0][0] for mib in (999, 1000)] == ["spare", "kill"]
    assert steps([doomed, member("b", 850)], 1050) == [("kill", "a", "pool")]


def test_only_a_payload_that_fills_the_pool_beyond_its_request_is_blamed():
    assert [steps([member("a", 1000, request=mib)], 1000)[0][2] for mib in (999, 1000)] == [
        "own_limit",
        "pool",
    ]
    assert steps([member("a", 990, priority=1), member("b", 10)], 1000) == [("condemn", "b", "pool")]
    assert steps([member("a", 949)], 1000)[0][2] == "pool"
    assert steps([member("a", 1000)], 1000, pool=attrs.evolve(POOL, host_is_short=True))[0][2] == "host_short"


STRAINS = [  # in each second: the wait, major faults, touches of the brake and MiB reread; then MiB mapped of 100
    (0.25, 1, 1, 1, 0, True),
    (0.25, 0, 1, 1, 50, True),
    (0.24, 99, 1, 99, 99, False),
    (1, 0, 1, 99, 49, False),
    (1, 99, 0, 99, 99, False),
    (1, 99, 1, 0, 99, False),
    (None, 0, 1, 10, 50, True),
    (None, 99, 1, 9, 99, False),
    (None, 99, 1, 0, 99, False),
    (None, 99, 1, 99, 49, False),
]


def strain_at(second, waited, faults, touches, reread, mapped):
    rising = faults * second, touches * second, reread * second * MIB
    return Strain(waited and waited * second, *rising, 100 * MIB, mapped * MIB)


@pytest.mark.parametrize("share", [0.84, 0.85])
@pytest.mark.parametrize("row", STRAINS)
def test_what_makes_a_pool_thrash(row, share):
    found = shortage.Thrashing()
    for half in range(7):
        assert found.narrow(POOL) == POOL
        found = found.advanced(50 + half / 2, strain_at(half / 2, *row[:-1]), share)
    assert found.narrow(POOL).limit == (850 if row[-1] and share == 0.85 else 1000) * MIB


def test_a_victim_is_told_why_it_was_chosen():
    victim, over = Candidate("a", 0, 100 * MIB, 100 * MIB, 0), Candidate("a", 0, 50 * MIB, 100 * MIB, 0)
    equal, better = Candidate("b", 0, 1, 1, 0), Candidate("c", 1, 1, 1, 0)
    cases = {
        "only": (victim, []),
        "newest": (victim, [equal]),
        "more than": (over, [equal]),
        "lowest": (over, [better]),
    }
    assert all(words in victims.why_chosen(one, [one, *rest]) for words, (one, rest) in cases.items())
    assert [victims.eviction_margin(mib * MIB) // MIB for mib in (10, 1000, 99_000)] == [1, 10, 64]


def test_scores_step_by_standing_and_a_little_by_age():
    pool = [Candidate(str(age), 0, 9, 1, -age) for age in range(4)] + [Candidate("kept", 1, 9, 1, 0)]
    assert victims.scores(pool, 799) == {"0": 1000, "1": 992, "2": 983, "3": 975, "kept": 833}


def test_a_bar_lasts_ten_seconds_at_least_and_ten_minutes_if_nothing_explains_it():
    job = returns.SentBack("1.0", "evicted", 100, peak=300 * MIB, request=500 * MIB)

    def barred(job, age, mib):
        return returns.is_barred(job, 100 + age, POOL, 0.9, mib * MIB)

    assert [barred(job, *row) for row in ((9.9, 0), (10, 600), (10, 601))] == [True, False, True]
    assert barred(attrs.evolve(job, peak=0), 10, 401) and barred(
        attrs.evolve(job, outcome="stalled"), 9999, 0
    )
    assert [barred(attrs.evolve(job, peak=940 * MIB), 10, mib) for mib in (10, 11)] == [False, True]
    assert [barred(attrs.evolve(job, lacked_room=False), age, 0) for age in (599, 600)] == [True, False]


def test_a_paused_payload_resumes_when_it_fits_or_is_alone():
    paused = [Candidate("a", 0, 500, 400, 0)]
    assert [bool(pausing.next_to_resume(paused, used, 1000, has_company=True)) for used in (549, 550)] == [
        True,
        False,
    ]
    assert pausing.next_to_resume(paused, 999, 1000, has_company=False)
    life = Life(0).paused(400 * MIB, 5)
    assert [bool(pausing.why_give_up(Policy(), life, mib * MIB, 46)) for mib in (100, 101)] == [False, True]
    assert [bool(pausing.why_give_up(Policy(), life.woken(), GIB, now)) for now in (1805, 1806)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("changes", "with_cgroups", "when_polling"),
    [
        ({}, (1, 0.5), (0.25, 0.5)),
        ({"age": 4, "headroom": GIB // 5}, (0.5, 0.5), (0.1, 0.5)),
        ({"age": 0, "stall_after": 0.4}, (0.25, 0.05), (0.25, 0.05)),
        ({"payloads": 80, "idle_for": 5, "headroom": 0}, (10, 0.5), (0.5, 0.5)),
        ({"payloads": 80, "idle_for": 6, "ran_since_inspection": False}, (40, 160), (6, 20)),
        (
            {"payloads": 80, "idle_for": 6, "ran_since_inspection": False, "may_be_stuck": True},
            (10, 0.5),
            (0.8, 0.5),
        ),
        ({"payloads": 800, "idle_for": 6, "ran_since_inspection": False}, (75, 270), (6, 75)),
        ({"ran_since_inspection": False}, (1, 2), (0.25, 1)),
    ],
)
def test_the_pace_of_looks_and_inspections(changes, with_cgroups, when_polling):
    pace = attrs.evolve(sampling.Pace(1, 1000, 0, 2**62, 300, False, True), **changes)
    assert sampling.with_cgroups(pace) == pytest.approx(with_cgroups)
    assert sampling.when_polling(pace, 2**62) == pytest.approx(when_polling)


def test_a_crowd_of_idle_payloads_is_checked_less_often():
    assert [sampling.between_wake_checks(count) for count in (1, 100, 200, 4000)] == [0.25, 0.5, 1, 1.5]


def test_nice_values_keep_the_weights_ratio_and_never_fall():
    assert shares.nice_values({1, 2, 0.01}, {}, 2) == {2: 2, 1: 5, 0.01: 19}
    assert shares.nice_values({1, 2}, {1: 8}, 0) == {2: 5, 1: 8}
    assert shares.nice_values({1}, {1: 8}, 0) == {1: 0}


@pytest.mark.parametrize(
    ("traffic", "is_stall"),
    [
        (lambda t: {"/a": (5, t)}, True),
        (lambda t: {"/a": (t, t)}, False),
        (lambda t: {"/a": (5, t), "/b": (t, t)}, True),
        (lambda t: {"/idle": (5, 5), "/b": (t, t)}, False),
        (lambda t: {}, False),
    ],
)
def test_retries_on_nfs_are_a_stall_while_a_server_is_silent(traffic, is_stall):
    history = stalls.History()
    for time in range(100, 111):
        assert stalls.diagnose(history, 10) is None
        history = stalls.advance(history, stalls.Look(time, {7: ("rpc_wait", time)}, nfs=traffic(time)))
    assert history.is_suspect and bool(stalls.diagnose(history, 10)) == is_stall


@pytest.mark.parametrize("row", [*STRAINS, None])
def test_what_makes_a_payload_thrash(row):
    history = stalls.History()
    for time in range(100, 111):
        assert stalls.diagnose(history, 10) is None
        history = stalls.advance(history, stalls.Look(time, {}, row and strain_at(time, *row[:-1])))
    assert history.is_suspect == bool(stalls.diagnose(history, 10)) == bool(row and row[-1])


def test_quitting_at_a_warning_counts_as_an_eviction_only_within_the_grace():
    def cause(warned_of, ended_at):
        return verdict.fatal_warning(Life(0).told(warned_of, 50, None).ended(ended_at, 1, None), 10)

    assert [cause("pool", 61), cause("pool", 61.1), cause("own_limit", 51)] == ["pool", None, None]
    assert "signal 15 (SIGTERM)" in verdict.message_for(verdict.Ending(None, 15), None, 1, 1, "")
    assert "signal 40." in verdict.message_for(verdict.Ending(None, 40), None, 1, 1, "")
    assert verdict.suggest_request(100 * MIB, 200 * MIB) == 320 * MIB


def test_a_label_that_could_not_be_quoted_back_is_dropped():
    assert [label(text) for text in ("", "a b", "a,b", "\u00e9", "a\n", "x" * 201)] == [None] * 6
    assert label("x" * 200) == "x" * 200
