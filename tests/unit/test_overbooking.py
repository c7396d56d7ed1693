"""Pausing and advice, on the test's clock and in replay."""

import json
import random

import pytest
from support import MIB, ROOT
from support.model import Model

from pilotcg.analysis import advice, replay, sample
from pilotcg.analysis.reader import Found
from pilotcg.decide import pausing
from pilotcg.decide.life import Life
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.merge import merge

ENTRY = json.loads((ROOT / "tests/data/release-0.1.0/journal.jsonl").read_text().splitlines()[0])


@pytest.fixture
def short():
    """A pool in which a valuable payload has just pushed two others out."""
    model = Model(settings={"pool.overbook": "3", "pool.on_shortage": "pause"})
    model.backend.swap = 1000 * MIB
    jobs = [model.launch(900, priority=2), model.launch(400, priority=1).use(300), model.launch(400).use(300)]
    jobs[0].use(800)
    model.pass_time(1)
    return model, *jobs


def test_paused_payloads_resume_most_valuable_first_and_nothing_starts_meanwhile(short):
    model, grower, better, lesser = short
    assert [p["state"] for p in model.status["payloads"]] == ["running", "paused", "paused"]
    assert model.launch(1).report["outcome"] == "refused"
    grower.use(400)
    model.pass_time(1)
    assert [job.enclosure.limits.is_frozen for job in (better, lesser)] == [
        False,
        True,
    ] and better.enclosure.limits.swap == 0
    model.replace_manager()
    grower.finish()
    model.pass_time(1)
    lesser.finish()
    model.pass_time()
    assert (lesser.report["outcome"], lesser.report["pauses"]) == ("exited", 1) and 2 <= lesser.report[
        "paused_seconds"
    ] <= 3


def test_a_pause_ends_in_an_eviction_after_pause_max(short):
    model, _, better, _ = short
    model.pass_time(1790)
    assert better.report is None
    model.pass_time(20)
    assert better.report["outcome"] == "evicted"


@pytest.mark.parametrize(
    ("site", "pilot", "factor", "most"),
    [
        ("2", "auto", AUTO, 2),
        ("auto", "9", 6, 6),
        ("auto", "1.5", 1.5, 6),
        ("2", "3", 2, 6),
        (None, "auto", AUTO, 6),
    ],
)
def test_a_site_caps_a_number_and_auto_alike(site, pilot, factor, most):
    policy = Policy.of(
        merge({"pool.overbook": site} if site else {}, {"pool.overbook": pilot, "pool.on_shortage": "pause"})
    )
    assert (policy.overbook, policy.overbook_max, policy.on_shortage) == (factor, most, "evict")
    assert (
        Policy.of(merge({"pool.overbook_cpus": "2"}, {"pool.overbook_cpus": "auto"})).most_overbook_cpus == 2
    )


def entry(request, profile, seconds=100, cpu_share=0.0, cpus=1, pool=(1000, 64)):
    report = {**ENTRY["report"], "wall_seconds": seconds, "cpu_seconds": cpu_share * seconds * cpus}
    report["memory"] = {**report["memory"], "request": request * MIB}
    shape = {**ENTRY["pool"], "allocation": pool[0] * MIB, "limit": int(pool[0] * 0.9) * MIB, "cpus": pool[1]}
    return {
        **ENTRY,
        "report": report,
        "cpus": cpus,
        "pool": shape,
        "profile": [(age, mib * MIB) for age, mib in profile],
    }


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
    assert run.use_at(80) == 252 * MIB


def test_a_new_profile_keeps_both_ends_of_a_plateau():
    model = Model()
    job = model.launch(300).use(252)
    model.pass_time(70)
    job.use(200)
    model.pass_time(1)
    assert [(round(age), used // MIB) for age, used in job.payload.measured.profile][:2] == [
        (0, 252),
        (70, 252),
    ]


def test_memory_alone_gains_nothing_where_the_cores_are_booked():
    found, gains = advised([entry(2000, [(0, 1000)], cpu_share=0.7, pool=(16_000, 8))] * 200)
    best = advice.recommend(found.forecasts + found.cpu_forecasts)
    assert gains[1.5] == 1 and (best.overbook, best.overbook_cpus) == (1.5, 1.5)
    assert found.auto.cores_at_work / found.forecasts[0].cores_at_work == pytest.approx(1.35, abs=0.08)


def test_advice_goes_as_far_as_there_is_gain_and_counts_loss_in_core_seconds():
    assert max(advised([entry(100, [(0, 12)], pool=(1000, 999))] * 300)[1]) >= 8
    runs = [replay.Run(60 * MIB, 0, 100, 0, (0, 100), (0, 60 * MIB), True, cpus) for cpus in (1, 9)]
    lost = replay.replay(runs, replay.Slot(100 * MIB, 90 * MIB, 99, 0.9), Policy(overbook=2)).work_lost
    assert lost == pytest.approx(9 * 75 / (9 * 75 + 1000), abs=0.02)


def test_the_sample_spans_the_whole_journal(monkeypatch):
    monkeypatch.setattr(sample, "MOST_RUNS", 100)
    runs, _ = sampled(entry(100, [(0, 1)], seconds=number + 1) for number in range(2000))
    seconds = [run.seconds for run in runs]
    assert len(runs) == 100 and seconds == sorted(seconds) and 800 < sum(seconds) / 100 < 1200


@pytest.mark.parametrize("scale", [1, 86_400])
def test_in_replay_auto_gains_at_little_loss(scale):
    dice = random.Random(1)

    def one():
        seconds, peak = dice.uniform(1, 3) * scale, dice.uniform(10, 70) * MIB
        return replay.Run(100 * MIB, 0, seconds, 0, (0, seconds / 2), (0, peak), True)

    runs, slot = [one() for _ in range(600)], replay.Slot(1000 * MIB, 900 * MIB, 999, 0.9)
    plain, auto = (replay.replay(runs, slot, Policy(overbook=factor)) for factor in (1, AUTO))
    assert auto.cores_at_work > 2 * plain.cores_at_work and auto.work_lost < 0.01


def test_a_pause_is_given_up_only_when_swap_is_late():
    life = Life(started=0).paused(2000 * MIB, now=10)
    assert pausing.why_give_up(Policy(), life, 900 * MIB, now=129) is None
    assert pausing.why_give_up(Policy(), life, 400 * MIB, now=131) is None
    assert "too slow" in pausing.why_give_up(Policy(), life, 900 * MIB, now=131)


@pytest.mark.parametrize(("mib", "warnings"), [(300, 0), (380, 1)])
def test_a_paused_payload_near_its_limit_is_warned_once_when_it_wakes(mib, warnings):
    model = Model(settings={"pool.overbook": "3", "pool.on_shortage": "pause"})
    model.backend.swap = 1000 * MIB
    grower, job = model.launch(900, priority=1), model.launch(400, warn_signal=10).use(300)
    grower.use(700)
    model.pass_time(1)
    job.enclosure.swapped = mib * MIB
    model.pass_time(1)
    assert (job.state, job.events) == ("paused", [])
    model.ask("wake", id=job.id, terminated=False)
    assert len(job.events) == warnings
    model.pass_time(2)
    assert (job.state, len(job.events)) == ("paused", warnings)
