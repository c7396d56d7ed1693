"""Pausing, on the test's clock."""

import pytest
from support import MIB
from support.model import Model

from pilotcg.decide import pausing
from pilotcg.decide.life import Life
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.merge import merge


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
    assert [job.group.limits.is_frozen for job in (better, lesser)] == [
        False,
        True,
    ] and better.group.limits.swap == 0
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
    job.group.swapped = mib * MIB
    model.pass_time(1)
    assert (job.state, job.events) == ("paused", [])
    model.ask("wake", id=job.id, terminated=False)
    assert len(job.events) == warnings
    model.pass_time(2)
    assert (job.state, len(job.events)) == ("paused", warnings)
