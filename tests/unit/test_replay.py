"""The replay, its negotiator, and the advice that is drawn from them."""

import json
import random

import attrs
import pytest
from support import MIB, ROOT
from support.model import Model

from pilotcg.analysis import advice, comparison, replay, sample
from pilotcg.analysis.negotiator import Negotiator
from pilotcg.analysis.reader import Found
from pilotcg.analysis.replayed_pilot import ReplayedPilot, Slot
from pilotcg.analysis.runs import Run, prior_from
from pilotcg.backends.base import Wakeup
from pilotcg.decide import budget, kinds
from pilotcg.manager.core.payload import Measurements
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.prior import Prior
from pilotcg.wire import upgrade

ENTRY = json.loads((ROOT / "tests/data/release-0.1.0/journal.jsonl").read_text().splitlines()[0])
HOUR = 3600
DAY_PILOT = Slot(16384 * MIB, 15600 * MIB, 8, 0.9, 24 * HOUR)
BOTH_AUTO = Policy(overbook=AUTO, overbook_cpus=AUTO)
RAMP, FLAT = [(1, 0.9)], [(0.1, 0.38), (1, 0.4)]
LATE_PEAK = [(0.02, 0.15), (0.85, 0.15), (0.9, 0.9), (1, 0.9)]
CALM, JUMPS = ([(0.02, 0.1), (0.5, 0.1), (0.55, top), (1, top)] for top in (0.1, 0.95))


def entry(request, profile, seconds=100, cpu_share=0.0, cpus=1, pool=(1000, 64), **of_pool):
    report = {**ENTRY["report"], "wall_seconds": seconds, "cpu_seconds": cpu_share * seconds * cpus}
    report["memory"] = {**report["memory"], "request": request * MIB}
    shape = {**ENTRY["pool"], "allocation": pool[0] * MIB, "limit": int(pool[0] * 0.9) * MIB, "cpus": pool[1]}
    stored = {
        **ENTRY,
        "report": report,
        "cpus": cpus,
        "pool": {**shape, **of_pool},
        "profile": [[age, mib * MIB] for age, mib in profile],
    }
    return upgrade.entry(stored)


def sampled(entries):
    jobs = sample.Sample(sample.Size())
    for each in entries:
        jobs.add(Found(each, None))
    return jobs.runs_for(jobs.slot())[0], jobs.slot()


def advised(entries):
    found = advice.advise(*sampled(entries))
    return found, {row.overbook: row.work for row in found.forecasts}


def test_a_plateau_in_an_old_journal_is_no_slope():
    run = sample.as_run(entry(300, [(18, 252), (88, 0)], seconds=88))
    assert run.most_between(80, 80) == 252 * MIB


def test_the_sample_spans_the_whole_journal(monkeypatch):
    monkeypatch.setattr(sample, "MOST_RUNS", 100)
    runs, _ = sampled(entry(100, [(0, 1)], seconds=number + 1) for number in range(2000))
    seconds = [run.seconds for run in runs]
    assert len(runs) == 100 and seconds == sorted(seconds) and 800 < sum(seconds) / 100 < 1200


def test_a_profile_that_falls_evenly_is_replayed_so():
    falling = entry(1000, [(0, 1000), (90, 400)], seconds=90, factors=Policy().factors)
    assert sample.as_run(falling).most_between(80, 80) // MIB == 466


def jobs(count, hours, points, busy=0.95, mib=4000, cpus=1, owner="ann"):
    dice, runs = random.Random(count), []
    for seconds in (hours * HOUR * dice.uniform(0.9, 1.1) for _ in range(count)):
        ages, uses = zip((0, 0), *((at * seconds, share * mib * MIB) for at, share in points))
        runs.append(Run(mib * MIB, 0, seconds, busy * cpus * seconds, ages, uses, True, cpus, owner=owner))
    return runs


def forecast(runs, policy, slot=DAY_PILOT):
    workload = replay.workload_for(runs, slot)
    base, found = (replay.replay(workload, slot, each, effort=60_000) for each in (Policy(), policy))
    return found.forecast(base)


def test_busy_jobs_of_mixed_widths_gain_nothing_and_a_drained_pilot_is_charged_no_longer():
    runs = jobs(40, 2, FLAT, 0.98, 16000, cpus=8, owner="wide") + jobs(320, 2, FLAT, 0.98, 2000)
    found = advice.advise(runs, DAY_PILOT)
    assert found.forecasts[0].useful > 0.85 and found.recommended.work < 1.06


def test_no_policy_changes_the_mix_by_picking_easy_jobs():
    runs = jobs(20, 1, FLAT, cpus=8, owner="wide") + jobs(160, 1, FLAT, mib=100)
    queue = Negotiator(replay.workload_for(runs, DAY_PILOT).arrivals(8 * 24 * HOUR, 0), 8 * 24 * HOUR)
    picked = [run for run, _ in queue.cycle(lambda ask: ask.cpus == 1)]
    assert 150 < len(picked) < 260  # as many as stand among the wide ones that fill its view


def test_memory_alone_gains_nothing_where_the_cores_are_booked():
    found, gains = advised([entry(2000, [(0, 1000)], cpu_share=0.6, pool=(16_000, 8))] * 200)
    best = advice.recommend(found.forecasts + found.cpu_forecasts)
    assert gains[1.5] == 1 and (best.overbook, best.overbook_cpus) == (1.5, 1.5)
    assert found.auto.work == pytest.approx(1.4, abs=0.08)


def test_advice_goes_as_far_as_there_is_gain():
    assert max(advised([entry(100, [(0, 12)], pool=(1000, 999))] * 300)[1]) >= 8
    found = advice.advise(jobs(100, 1, FLAT, busy=0.25, mib=1000, cpus=8), DAY_PILOT)
    assert (found.best_fixed.overbook_cpus, round(found.best_fixed.work)) == (4, 4) and found.auto.work > 3.3


def test_the_gain_is_over_the_factors_of_today():
    runs, today = jobs(100, 2, FLAT, busy=0.5, mib=2000), Policy(overbook=1.25, overbook_cpus=1.25)
    assert advice.advise(runs, DAY_PILOT, today=today).forecasts[0].work == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("cores", [8, 256])
def test_one_long_job_among_short_ones_takes_no_longer_to_replay(cores):
    slot = Slot.of(cores * 2048 * MIB, cores, 24 * HOUR)
    workload = replay.workload_for(jobs(2000, 0.002, FLAT, mib=2000) + jobs(1, 10, FLAT, mib=2000), slot)
    (pilot,) = replay.replay(workload, slot, Policy(), effort=1).pilots
    assert pilot.effort < 2000 * cores and pilot.succeeded > 1000 * cores


@pytest.mark.parametrize(
    ("runs", "prior", "least_work", "most_lost"),
    [
        (jobs(99, 6, FLAT), None, 1.6, 0.01),
        (jobs(99, 4, RAMP), None, 0.98, 0.03),
        (jobs(400, 1, LATE_PEAK), None, 1.4, 0.03),
        (jobs(99, 4, RAMP), Prior(0.45, 0.85, 9 * HOUR), 0.95, 0.04),
        (jobs(99, 4, RAMP), prior_from(jobs(50, 0.2, [(0.02, 0.08), (1, 0.08)])), 0.95, 0.04),
        (jobs(99, 4, RAMP), prior_from(jobs(30, 1, CALM) + jobs(20, 1, JUMPS)), 0.98, 0.015),
        (jobs(99, 6, LATE_PEAK), prior_from(jobs(50, 1, LATE_PEAK)), 0.98, 0.08),
    ],
    ids=[
        "flat",
        "ramps",
        "late peaks",
        "a wrong prior",
        "another campaign's prior",
        "no jump",
        "a later jump",
    ],
)
def test_auto_gains_where_it_can_and_shapes_that_could_fool_it_cost_little(
    runs, prior, least_work, most_lost
):
    found = forecast(runs, attrs.evolve(BOTH_AUTO, prior=prior))
    assert found.work >= least_work and found.work_lost <= most_lost


def test_payloads_that_fit_a_core_only_on_average_wait_for_each_other():
    one_core = Slot(16384 * MIB, 15600 * MIB, 1, 0.9, 24 * HOUR)
    found = forecast(jobs(99, 1, FLAT, busy=0.4), Policy(overbook_cpus=2), one_core)
    assert found.slowdown == pytest.approx(1.16, abs=0.02)


def test_the_loss_stays_within_loss_max_when_two_in_five_jump():
    runs = random.Random(0).sample(jobs(180, 1, CALM) + jobs(120, 1, JUMPS), 300)
    lost = [forecast(runs, attrs.evolve(BOTH_AUTO, loss_max=most)).work_lost for most in (0, 0.005, 0.02)]
    assert lost[0] == 0 and lost[1] <= 0.01 and lost[2] <= 0.02


def test_a_scale_model_gains_as_much():
    small = attrs.evolve(DAY_PILOT, lifetime=150)
    work = forecast(jobs(99, 6, FLAT), BOTH_AUTO).work
    assert forecast(jobs(99, 6 / 576, FLAT), BOTH_AUTO, small).work == pytest.approx(work, rel=0.03)


def test_a_wide_job_idles_as_it_starts_and_ends_and_keeps_its_cpu_time():
    (run,) = jobs(1, 1, FLAT, busy=0.6, cpus=8)
    (start, first), (end, at_work), (_, last) = run.phases
    assert first == last == 1 < at_work <= 8
    assert 2 * start + at_work * (end - start) == pytest.approx(run.cpu_seconds)


def test_the_interval_of_two_pilots_is_students():
    pilots = [comparison.Yield(work, 1) for work in (1, 3)]
    assert comparison.margin(pilots) == pytest.approx(12.706, abs=0.01)


@pytest.mark.parametrize("factor", ["2", "auto"])
def test_the_manager_and_the_replay_decide_alike(monkeypatch, factor):
    """Each step, the same queue is offered to both, and their payloads then use the same memory."""
    # A replay has a fixed pool, does not know what a payload gained in the last second, and does not sample profiles.
    monkeypatch.setattr(kinds, "peak_until", lambda profile, _: max((use for _, use in profile), default=0))
    monkeypatch.setattr(budget, "SUPERVISOR_COST", 0)
    monkeypatch.setattr(budget, "_brake_gap", lambda *_: 64 * MIB)
    monkeypatch.setattr(Measurements, "growth", 0)
    dice, step = random.Random(3), 10

    def one():
        mib, share, owner = dice.choice([(256, 0.3, "ann"), (128, 0.5, "bob"), (256, 0.95, "eve")])
        seconds = step * dice.choice([8, 9, 10]) - 0.7
        return Run(mib * MIB, 0, seconds, 0, (0, 9.5), (0, int(mib * share) * MIB), True, 1, owner=owner)

    runs, settings = (
        [one() for _ in range(300)],
        {"pool.overbook": factor, "pool.overbook_cpus": "9", "pool.reserve": "1"},
    )
    model = Model(mib=2000, settings=settings, lifetime=4000, interval=0.5)
    queue, ours, decisions, running = Negotiator(runs, 1000), Negotiator(runs, 1000), ([], []), {}
    pilot = ReplayedPilot(Slot(2000 * MIB, 1, 4, 0.9, 4000), Policy.of(settings), queue)

    def is_admitted(ask):
        options = {"owner": ask.kind.partition("/")[0], "needs_guarantee": ask.needs_guarantee}
        return model.launch(ask.request // MIB, **options).is_admitted or not model.supervisors.pop()

    pilot.budget, began_at = model.state.budget, model.now
    for now in range(0, 60 * step, step):
        pilot.negotiate()
        for run, _ in ours.cycle(is_admitted):
            running[model.supervisors[-1]] = run, now
        decisions[0].append([(each.run, each.id in pilot.scheduler.extra) for each in pilot.running.values()])
        decisions[1].append([(run, job.payload.demand.is_extra) for job, (run, _) in running.items()])
        pilot.advance(step)
        model.pass_time(began_at + now + step - 0.7 - model.now)
        for job, (run, began) in running.items():
            if now + step - began >= run.seconds:
                job.end()
        for job, (run, _) in running.items():
            job.group.own = job.group.wanted = 0 if job.report else int(run.peak)
        model.submit(Wakeup("shortage"))
        model.pass_time(began_at + now + step - model.now)
        running = {job: each for job, each in running.items() if not job.report}
    assert decisions[0] == decisions[1]
    assert pilot.tally.evictions == model.status["totals"]["outcomes"].get("evicted", 0)
    assert any(is_extra for each in decisions[0] for _, is_extra in each) == (factor == "auto")
    assert factor == "auto" or pilot.tally.evictions
