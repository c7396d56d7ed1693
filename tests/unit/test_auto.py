"""What `auto` offers, on the test's clock and in replay."""

import random

import attrs
import pytest
from support import MIB

from pilotcg.analysis import replay
from pilotcg.decide import experience
from pilotcg.decide.demand import Demand
from pilotcg.errors import Invalid
from pilotcg.manager.core import booking
from pilotcg.policy import file as policy_file
from pilotcg.policy.keys import AUTO, Policy, Prior
from pilotcg.policy.merge import merge

HOUR = 3600
DAY_PILOT = replay.Slot(16384 * MIB, 15600 * MIB, 8, 0.9, lifetime=24 * HOUR)
BOTH_AUTO = {"overbook": AUTO, "overbook_cpus": AUTO}
RAMP, FLAT, LATE_PEAK = (
    [(1, 0.9)],
    [(0.1, 0.38), (1, 0.4)],
    [(0.02, 0.15), (0.85, 0.15), (0.9, 0.9), (1, 0.9)],
)


def keep_full(model, seconds, duration, mib, use, cpu_rate=0.0, cores=99, exit_code=0):
    """Returns the most that ran at once. They share `cores`."""
    running, most = {}, 0
    for _ in range(round(seconds / duration * 10)):
        while (job := model.launch(mib)).payload:
            running[job.use(use)] = 0.0
        model.supervisors[:] = running
        most, speed = max(most, len(running)), min(1, cores / (cpu_rate * len(running) or 1))
        step = duration / 10 / (steps := max(1, duration // 10))
        for _ in range(steps):
            for job in running:
                running[job] += speed * step
                job.enclosure.cpu_seconds += cpu_rate * speed * step
                job.enclosure.waited += (1 - speed) * step
            model.pass_time(step)
        for job in [job for job, done in running.items() if done >= duration - 1e-6 or job.report]:
            del running[job]
            if not job.report:
                job.finish(exit_code)
        model.pass_time(0.01)
    return most


def pool_of(model):
    return model.status["pool"]


@pytest.mark.parametrize("duration", [10, 100])
def test_without_a_lifetime_auto_rises_with_the_payloads_own_durations_and_survives_a_manager(
    new_model, duration
):
    model = new_model(pool_overbook="auto")
    assert "learning: no payload has run for 30 min" in pool_of(model)["overbook_reason"]
    assert keep_full(model, duration, duration, 100, 30) == 10
    assert 20 <= keep_full(model, duration * 5, duration, 100, 30) <= 29
    before = pool_of(model)
    model.replace_manager()
    assert pool_of(model)["overbook"] == pytest.approx(before["overbook"], abs=0.1)
    assert "peak at 30%" in before["overbook_reason"] and "evicted" not in model.status["totals"]["outcomes"]


def test_auto_learns_from_payloads_that_still_run_once_they_have_settled(new_model):
    model = new_model(pool_overbook="auto", plan={"lifetime": 480})
    jobs = [model.launch(250).use(100) for _ in range(4)]
    model.pass_time(9)
    assert pool_of(model)["overbook"] == 1
    model.pass_time(2)
    assert 1.7 < pool_of(model)["overbook"] < 2.2 and "peak at 40%" in pool_of(model)["overbook_reason"]
    for mib in range(101, 130, 3):
        for job in jobs:
            job.use(mib)
        model.pass_time(1)
    assert pool_of(model)["overbook"] == 1


@pytest.mark.parametrize(("exit_code", "lifetime"), [(1, None), (1, 24 * HOUR), (0, 24 * HOUR)])
def test_payloads_that_end_at_once_raise_no_factor(new_model, exit_code, lifetime):
    model = new_model(pool_overbook="auto", pool_overbook_cpus="auto", plan={"lifetime": lifetime})
    assert keep_full(model, 10, 1, 250, 1, exit_code=exit_code) == 4
    assert max(pool_of(model)["overbook"], pool_of(model)["overbook_cpus"]) < 1.01


def test_auto_backs_off_after_evictions_and_books_a_returning_payload_in_full(new_model):
    model = new_model(pool_overbook="auto")
    keep_full(model, 50, 10, 100, 30)
    while (job := model.launch(100)).payload:
        job.use(30)
    jobs = [each for each in model.supervisors if each.payload]
    model.pass_time(5)  # it backs off by the work that is lost
    for job in jobs:
        job.use(60)
    model.pass_time(1)
    evicted = next(job for job in jobs if job.report)
    assert "backed off" in pool_of(model)["overbook_reason"]
    assert booking.take_in(model.books, Demand(name=evicted.name, request=100 * MIB)).is_returning


def test_a_new_kind_of_payload_counts_in_full_as_soon_as_it_shows(new_model):
    model = new_model(pool_overbook="auto")
    keep_full(model, 50, 10, 100, 10)
    for job in [job for job in model.supervisors if job.payload]:
        job.finish()
    model.pass_time(0.1)
    stranger = model.launch(100)
    assert pool_of(model)["overbook"] > 3
    for mib in range(1, 5):
        stranger.use(mib)
        model.pass_time(0.5)
    assert pool_of(model)["overbook"] == 1 and "a new kind" in pool_of(model)["overbook_reason"]


@pytest.mark.parametrize(
    ("factor", "cpu_rate", "cores", "most"),
    [("1.5", 0.1, 4, 6), ("auto", 0.5, 4, 8), ("auto", 1, 4, 4), ("auto", 1, 3.6, 4), ("auto", 0.5, 2, 5)],
)
def test_cores_are_booked_by_a_factor_or_until_payloads_would_wait_too_long(
    new_model, factor, cpu_rate, cores, most
):
    model = new_model(pool_overbook_cpus=factor)
    assert keep_full(model, 300, 50, 10, 5, cpu_rate, cores) == most


def test_slowdown_max_says_how_much_slower_payloads_may_get(new_model):
    model = new_model(pool_overbook_cpus="auto", pool_slowdown_max=1.55)
    assert keep_full(model, 280, 50, 10, 5, cpu_rate=1, cores=4) == 6
    assert pool_of(model)["slowdown"] == pytest.approx(1.5, abs=0.1)
    assert "slowdown_max allows no more" in pool_of(model)["overbook_cpus_reason"]


def test_where_waiting_cannot_be_measured_no_core_is_overbooked(new_model):
    model = new_model(pool_overbook_cpus="auto")
    model.backend.counts_waits = False
    jobs = [model.launch(10) for _ in range(4)]
    for job in jobs[:3]:
        job.end()
    jobs[3].enclosure.cpu_seconds = 1
    model.pass_time(2)
    assert (pool_of(model)["overbook_cpus"], pool_of(model)["slowdown"]) == (1, None)
    assert "cannot be measured" in pool_of(model)["overbook_cpus_reason"]
    jobs[3].end()
    assert keep_full(model, 150, 50, 10, 5, cpu_rate=0.9) <= 5


def test_no_core_is_added_once_slowed_payloads_would_outlast_the_pilot(new_model):
    model = new_model(pool_overbook_cpus="auto", pool_slowdown_max=2, plan={"lifetime": 400})
    assert keep_full(model, 380, 50, 10, 5, cpu_rate=1, cores=4) > 5
    assert (
        pool_of(model)["overbook_cpus"] < 1.1
        and "before the pilot ends" in pool_of(model)["overbook_cpus_reason"]
    )


def test_a_prior_gains_from_the_first_moment_within_a_sites_cap(new_model):
    prior = {
        "pool.prior": {"memory": "0.4", "cpus": "0.5"},
        "pool.overbook": "auto",
        "pool.overbook_cpus": "auto",
    }
    for site, factor in (({}, 1.25), ({"pool.overbook_max": "1.1", "pool.overbook_cpus": "1.1"}, 1.1)):
        pool = pool_of(new_model(plan={"settings": merge(site, prior)}))
        assert (pool["overbook"], pool["overbook_cpus"]) == (factor, factor)
    assert Policy.of(merge({"pool.slowdown_max": "1.2"}, {"pool.slowdown_max": "3"})).slowdown_max == 1.2


def test_a_prior_is_read_from_the_policy_file():
    def read(text):
        return Policy.of(policy_file.parse(f"pool:\n  prior: {text}\n".encode(), "file")).prior

    assert read("{memory: 0.45, cpus: 0.9, duration: 8h}") == Prior(0.45, 0.9, 8 * HOUR)
    for text in ("0.5", "{memory: 0.5}", "{memory: 45, cpus: 1}", "{memory: 0.5, cpus: 1, size: 2}"):
        with pytest.raises(Invalid, match=r"line 2: pool\.prior"):
            read(text)


def test_growth_is_that_of_the_peak():
    sawtooth = [(age, 100 if age % 2 else 10) for age in range(1, 21)]
    assert (experience.growth_at(sawtooth, 20), experience.growth_at([(20, 100)], 8)) == (0, 5)


def jobs(count, hours, points, seed, cpu_share=0.95, mib=4000):
    dice = random.Random(seed)
    for seconds in (hours * HOUR * dice.uniform(0.9, 1.1) for _ in range(count)):
        ages, uses = zip((0, 0), *((at * seconds, share * mib * MIB) for at, share in points))
        yield replay.Run(mib * MIB, 0, seconds, cpu_share * seconds, ages, uses, succeeded=True)


def in_a_day(campaigns, slot=DAY_PILOT, **policy):
    """The work over that without overbooking, and the forecast."""
    queues = [
        [run for campaign in campaigns for run in jobs(*campaign[:3], seed, *campaign[3:])]
        for seed in range(5)
    ]
    base, found = (
        replay.replay(queues[0], slot, each, queues=queues)
        for each in (Policy(), Policy(**BOTH_AUTO, **policy))
    )
    return found.cores_at_work / base.cores_at_work, found


@pytest.mark.parametrize(
    ("campaigns", "prior", "most_lost"),
    [
        ([(99, 4, RAMP)], None, 0.02),
        ([(400, 1, LATE_PEAK)], None, 0.02),
        ([(40, 0.006, [(1, 0.01)]), (99, 4, RAMP)], None, 0.02),
        ([(100, 0.17, [(0.02, 0.08), (1, 0.08)]), (99, 4, RAMP)], None, 0.05),
        ([(99, 4, RAMP)], Prior(0.45, 0.85, 9 * HOUR), 0.05),
    ],
    ids=["ramps", "late peaks", "short ones first", "a new campaign", "a wrong prior"],
)
def test_shapes_that_could_fool_it_cost_little(campaigns, prior, most_lost):
    work, found = in_a_day(campaigns, prior=prior)
    assert work >= 0.98 and found.work_lost <= most_lost


def test_jobs_of_hours_gain_in_a_pilot_of_a_day_and_so_does_its_scale_model():
    work, found = in_a_day([(99, 6, FLAT)])
    assert work > 1.8 and found.work_lost < 0.01 and found.slowdown <= 1.1
    small = replay.Slot(DAY_PILOT.allocation, DAY_PILOT.limit, 8, 0.9, lifetime=150)
    assert in_a_day([(99, 6 / 576, FLAT)], small)[0] == pytest.approx(work, rel=0.01)


def test_without_a_lifetime_jobs_of_days_that_keep_growing_are_not_overbooked():
    runs, slot = list(jobs(40, 96, RAMP, seed=1)), replay.Slot(DAY_PILOT.allocation, DAY_PILOT.limit, 8, 0.9)
    assert replay.replay(runs, slot, Policy(**BOTH_AUTO)).work_lost < 0.02


def test_slowed_jobs_are_not_cut_off_by_the_pilots_end():
    queues = [list(jobs(200, 7, [(0.01, 0.1)], seed, 1.0, 2000)) for seed in range(5)]
    policies = Policy(overbook=1.25, overbook_cpus=1.25), Policy(**BOTH_AUTO, slowdown_max=1.25)
    slot = attrs.evolve(DAY_PILOT, lifetime=17 * HOUR)
    fixed, auto = (replay.replay(queues[0], slot, policy, queues=queues) for policy in policies)
    assert auto.cut_off < 0.1 and fixed.cut_off > 0.2
