"""Classes, kinds and feedback, through the manager's core on the test's clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB

from pilotcg.decide.budget import Budget
from pilotcg.decide.scheduler import Scheduler
from pilotcg.decide.snapshot import Ask, Snapshot, Use
from pilotcg.policy.keys import AUTO, DEFAULTS, Policy
from pilotcg.policy.merge import merge

HOUR = 3600
BOTH_AUTO = {"pool_overbook": "auto", "pool_overbook_cpus": "auto"}


def keep_full(model, seconds, duration, mib, use, cpu_rate=0.0, cores=99, exit_code=0, **options):
    """Returns the most that ran at once. They share `cores`."""
    running, most = {}, 0
    for _ in range(round(seconds / duration * 10)):
        while (job := model.launch(mib, **options)).payload:
            running[job.use(use)] = 0.0
        model.supervisors[:] = running
        most, speed = max(most, len(running)), min(1, cores / (cpu_rate * len(running) or 1))
        step = duration / 10 / (steps := max(1, duration // 10))
        for _ in range(steps):
            for job in running:
                running[job] += speed * step
                job.group.cpu_seconds += cpu_rate * speed * step
                job.group.waited += (1 - speed) * step
            model.pass_time(step)
        for job in [job for job, done in running.items() if done >= duration - 1e-6 or job.report]:
            del running[job]
            if not job.report:
                job.finish(exit_code)
        model.pass_time(0.01)
    return most


def pool_of(model):
    return model.status["pool"]


def classes(*jobs):
    return [job.payload.demand.payload_class if job.payload else None for job in jobs]


def let_end(model):
    for job in [job for job in model.supervisors if job.payload]:
        job.end()


@pytest.fixture
def taught(new_model):
    """It knows that ann's payloads use 30 of their 256 MiB and hardly any CPU. Three fit its allocation."""
    model = new_model(**BOTH_AUTO)
    model.backend.has_weights = True
    keep_full(model, 20, 10, 256, 30, owner="ann")
    let_end(model)
    return model


@pytest.mark.parametrize("duration", [10, 100])
def test_a_kind_is_overbooked_once_it_is_known_and_a_new_manager_knows_it_too(new_model, duration):
    model = new_model(pool_overbook="auto")
    assert "learning: no kind" in pool_of(model)["overbook_reason"]
    assert keep_full(model, duration, duration, 100, 30) == 10
    assert 22 <= keep_full(model, duration * 3, duration, 100, 30) <= 29
    let_end(model)
    model.replace_manager()
    assert pool_of(model)["overbook"] > 2.2 and "evicted" not in model.status["totals"]["outcomes"]


def test_a_known_kind_is_let_in_as_extra_and_an_unknown_one_counts_in_full(taught):
    known = [taught.launch(256, owner="ann").use(30) for _ in range(4)]
    assert classes(*known) == ["guaranteed"] * 3 + ["extra"]
    assert (
        classes(taught.launch(950, owner="bob"), taught.launch(256, owner="ann", needs_guarantee=True))
        == [None] * 2
    )
    assert [each["class"] for each in taught.status["payloads"]] == classes(*known)
    assert [job.group.limits.weight for job in known] == [100, 100, 100, 1]
    known[0].end()
    assert (classes(known[3]), known[3].group.limits.weight, known[3].end()["class"]) == (
        ["guaranteed"],
        100,
        "guaranteed",
    )


def test_extra_payloads_go_first_and_come_back_only_to_a_guaranteed_place(taught):
    jobs = [taught.launch(256, owner="ann", name=f"job{n}").use(30) for n in range(6)]
    for job in jobs[:3]:
        job.use(250)
    jobs[3].use(120)
    taught.pass_time(1)
    evicted = [job for job in jobs if job.report]
    assert evicted and {job.report["class"] for job in evicted} == {"extra"}
    for job in jobs[:3]:
        job.use(30)
    assert "evicted before" in taught.launch(256, owner="ann", name=evicted[0].name).report["message"]


def test_priorities_decide_who_is_guaranteed(taught):
    jobs = [taught.launch(256, owner="ann", priority=priority) for priority in (0, 0, 0, 5)]
    taught.pass_time(0.1)
    assert classes(*jobs) == ["guaranteed", "guaranteed", "extra", "guaranteed"]


def test_a_wide_payloads_place_is_kept_for_the_next_wide_one_and_then_given_to_the_extras(taught):
    wide = taught.launch(128, cpus=4, owner="bob").use(1)
    taught.pass_time(301)
    small = [taught.launch(256, owner="ann", is_claimed=True).use(30) for _ in range(2)]
    wide.end()
    assert classes(*small, taught.launch(256, owner="ann", is_claimed=True)) == ["extra"] * 3
    assert pool_of(taught)["openings"][0]["least_cpus"] == 4
    second = taught.launch(128, cpus=4, owner="bob")
    assert classes(second, *small) == [
        "guaranteed",
        "extra",
        "extra",
    ]
    third = taught.launch(128, cpus=4, owner="bob", is_claimed=True)
    second.end()
    assert classes(third, *small) == ["guaranteed", "extra", "extra"]
    third.end()
    taught.pass_time(302)
    assert classes(*small) == ["guaranteed"] * 2


@pytest.mark.parametrize("warn_signal", [None, 10])
def test_an_extra_payload_that_starves_is_sent_back_and_that_counts_as_loss(new_model, warn_signal):
    model = new_model(**BOTH_AUTO, plan={"lifetime": 480})
    model.backend.has_weights = True
    busy, extra = model.launch(10, cpus=4), model.launch(10, is_claimed=True, warn_signal=warn_signal)
    for second in range(45):
        assert second > 19 or not extra.report
        busy.group.cpu_seconds += 4
        extra.group.cpu_seconds += 0.01
        extra.group.waited += 0.99
        model.pass_time(1)
    assert (extra.report["outcome"], extra.report["cause"], busy.report) == ("evicted", "starved", None)
    assert extra.report["cpu_wait_seconds"] > 19 and model.state.scheduler.learnt.cpu_seconds_lost > 0


def test_running_payloads_speak_for_their_kind_once_they_have_settled(new_model):
    model = new_model(pool_overbook="auto", plan={"lifetime": 480})
    jobs = [model.launch(250).use(100) for _ in range(4)]
    model.pass_time(9)
    assert pool_of(model)["overbook"] == 1
    model.pass_time(2)
    assert pool_of(model)["overbook"] == 1.5
    for mib in range(101, 130, 3):
        for job in jobs:
            job.use(mib)
        model.pass_time(1)
    assert pool_of(model)["overbook"] == 1


@pytest.mark.parametrize(("exit_code", "lifetime"), [(1, None), (1, 24 * HOUR), (0, 24 * HOUR)])
def test_payloads_that_end_at_once_prove_nothing(new_model, exit_code, lifetime):
    model = new_model(**BOTH_AUTO, plan={"lifetime": lifetime})
    assert keep_full(model, 10, 1, 250, 1, exit_code=exit_code) == 4


def test_a_kind_that_stops_behaving_as_it_did_counts_in_full(taught):
    stranger = taught.launch(256, owner="ann").use(30)
    assert pool_of(taught)["overbook"] > 3
    stranger.use(150)
    taught.pass_time(1)
    assert pool_of(taught)["overbook"] == 1


def test_once_evictions_have_cost_loss_max_requests_count_in_full(taught):
    jobs = [taught.launch(256, owner="ann").use(30) for _ in range(6)]
    for job in jobs:
        job.group.cpu_seconds = 10
        job.use(200)
    taught.pass_time(1)
    let_end(taught)
    jobs = [taught.launch(256, owner="ann") for _ in range(4)]
    assert "pool.loss_max" in jobs[3].report["message"]


@pytest.mark.parametrize(
    ("factor", "cpu_rate", "cores", "most"),
    [("1.5", 0.1, 4, 6), ("auto", 0.5, 4, 7), ("auto", 1, 4, 4), ("auto", 1, 3.6, 4)],
)
def test_without_cpu_classes_cores_are_booked_until_payloads_would_wait_too_long(
    new_model, factor, cpu_rate, cores, most
):
    model = new_model(pool_overbook_cpus=factor)
    assert keep_full(model, 300, 50, 10, 5, cpu_rate, cores) == most


@pytest.mark.parametrize(("speed", "is_let_in"), [(0.92, True), (0.3, False)])
def test_cores_count_as_taken_by_others_only_as_far_as_the_waits_show(speed, is_let_in):
    scheduler, ask = Scheduler(Policy(overbook_cpus=AUTO)), Ask(MIB, 1, "a")
    scheduler.book("1", ask, is_extra=False)
    pilot = Snapshot(POOL, 1, measure=lambda: {"1": Use(HOUR, MIB, 0, 0.4, speed)}, has_cpu_classes=True)
    assert (scheduler.obstacle(ask, pilot) is None) == is_let_in


def test_the_eviction_of_a_guaranteed_payload_does_not_stop_overbooking(taught):
    jobs = [taught.launch(330, owner="bob") for _ in range(3)]
    for job in jobs:
        job.group.cpu_seconds = 10
        job.use(330)
    taught.pass_time(1)
    assert [job.report["class"] for job in jobs if job.report] == ["guaranteed"]
    let_end(taught)
    assert classes(*(taught.launch(256, owner="ann") for _ in range(4)))[3] == "extra"


@pytest.mark.parametrize(("cpus", "expected"), [(1, "extra"), (2, None)])
def test_no_extra_payload_starts_on_the_memory_of_a_kept_place(taught, cpus, expected):
    first = taught.launch(512, cpus=cpus, owner="bob").use(1)
    small = [taught.launch(256, owner="ann", is_claimed=True).use(30) for _ in range(2)]
    assert classes(first, *small) == ["guaranteed", "guaranteed", "extra"]
    first.end()
    assert classes(taught.launch(256, owner="ann").use(30)) != [None]
    assert classes(taught.launch(600, owner="cat")) == [expected]


def test_a_small_job_that_was_matched_as_a_wide_one_ended_does_not_take_its_place(taught):
    taught.launch(128, cpus=4, owner="bob", is_claimed=True, job_id="1.0").use(1).end()
    small = taught.launch(128, is_claimed=True, job_id="2.0")
    wide = taught.launch(128, cpus=4, owner="bob", is_claimed=True, job_id="1.1")
    assert (small.payload.demand.is_extra, wide.payload.demand.is_extra) == (True, False)


def test_a_small_job_that_was_matched_to_a_guaranteed_place_has_it_although_it_was_kept(taught):
    taught.launch(128, cpus=4, owner="bob", is_claimed=True, job_id="1.0").use(1).end()
    taught.launch(128, is_claimed=True, job_id="2.0")
    small = taught.launch(128, is_claimed=True, job_id="3.0", needs_guarantee=True)
    assert not small.payload.demand.is_extra


def test_wide_payloads_that_leave_their_cores_idle_share_them(new_model):
    assert keep_full(new_model(pool_overbook_cpus="auto"), 150, 50, 10, 5, cpu_rate=1, cores=4, cpus=4) == 4


def test_slowdown_max_says_how_much_slower_payloads_may_get(new_model):
    model = new_model(pool_overbook_cpus="auto", pool_slowdown_max=1.55)
    assert keep_full(model, 280, 50, 10, 5, cpu_rate=1, cores=4) == 6
    assert 1.2 < pool_of(model)["slowdown"] < 1.6


def test_where_waiting_cannot_be_measured_no_core_is_overbooked(new_model):
    model = new_model(pool_overbook_cpus="auto")
    model.backend.counts_waits = False
    keep_full(model, 50, 50, 10, 5, cpu_rate=0.1)
    jobs = [model.launch(10) for _ in range(4)]
    jobs[3].group.cpu_seconds = 1
    model.pass_time(2)
    assert (pool_of(model)["overbook_cpus"], pool_of(model)["slowdown"]) == (1, None)
    assert (
        "cannot be measured" in pool_of(model)["overbook_cpus_reason"]
        and jobs[3].end()["cpu_wait_seconds"] is None
    )


def test_no_extra_payload_starts_that_would_outlast_the_pilot(new_model):
    model = new_model(pool_overbook_cpus="auto", plan={"lifetime": 400})
    assert keep_full(model, 380, 50, 10, 5, cpu_rate=0.5, cores=4) > 5
    assert "before the pilot ends" in [model.launch(10) for _ in range(5)][-1].report["message"]


def test_a_prior_gains_from_the_first_moment_within_a_sites_cap(new_model):
    line = "/100/1/ = 40 0.25; 3600; " + "; ".join(" ".join([mib] * 10) for mib in ("10", "0"))
    prior = {
        "pool.prior": {"memory": "1", "cpus": "1", "kinds": line},
        "pool.overbook": "auto",
        "pool.overbook_cpus": "auto",
    }
    for site, factor in (({}, 2.25), ({"pool.overbook_cpus": "1.5"}, 1.5)):
        model = new_model(plan={"settings": merge(site, prior)})
        assert (
            pool_of(model)["overbook_cpus"] == factor and "kinds" not in model.status["policy"]["pool.prior"]
        )
    assert Policy.of(merge({"pool.loss_max": "0.01"}, {"pool.loss_max": "0.5"})).loss_max == 0.01


def test_what_is_shown_as_a_default_can_be_written_with_no_effect(new_model):
    assert Policy.of(DEFAULTS) == Policy()
    model = new_model(plan={"settings": DEFAULTS})
    assert all(model.launch(10).is_admitted for _ in range(9))


def test_every_barred_job_outlasts_a_manager(new_model):
    model = new_model()
    model.launch(1000), model.launch(1000)
    for number in range(24):
        model.launch(500, job_id=f"{'schedd' * 30}#{number}", claim="c" * 24)
    model.replace_manager()
    assert len(model.status["barred_jobs"]) == 24


POOL = Budget(1000 * MIB, 0, 900 * MIB, 900 * MIB)


@given(st.lists(st.integers(1, 1500), max_size=30), st.floats(1, 4))
def test_bookings_stay_within_a_fixed_factor(requests, factor):
    scheduler, pilot = Scheduler(Policy(overbook=factor)), Snapshot(POOL, 4)
    for number, ask in enumerate(Ask(mib * MIB, 1, "") for mib in requests):
        fits = scheduler.booked.memory + ask.request <= int(1000 * MIB * factor)
        assert (scheduler.why_not(ask, pilot) is None) == fits
        if fits:
            scheduler.admit(str(number), ask, pilot)
    assert not scheduler.extra


@given(
    st.lists(st.tuples(st.integers(1, 240), st.floats(0, 1)), min_size=4, max_size=4),
    st.integers(0, 60),
    st.floats(0, 1),
)
def test_more_use_never_lets_in_what_less_use_kept_out(uses, more_mib, more_busy):
    def is_let_in(more_mib, more_busy):
        scheduler, ask = Scheduler(Policy(overbook=AUTO, overbook_cpus=AUTO)), Ask(250 * MIB, 1, "a")
        measured = {
            str(n): Use(HOUR, (mib + more_mib) * MIB, 0, busy + more_busy)
            for n, (mib, busy) in enumerate(uses)
        }
        for id in measured:
            scheduler.book(id, ask, is_extra=False)
        return not scheduler.obstacle(ask, Snapshot(POOL, 4, measure=lambda: measured))

    assert is_let_in(more_mib, more_busy) <= is_let_in(0, 0)
