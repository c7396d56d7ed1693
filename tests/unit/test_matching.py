"""What keeps a glidein full: bars, pushes to the collector, and the submit-file recipes."""

import classad2
import pytest
from support import ROOT
from support.model import Model

from pilotcg.batch.htcondor.pushes import BURST, Pushes
from pilotcg.batch.htcondor.startd_ads import Publisher
from pilotcg.errors import Invalid
from pilotcg.policy.keys import Policy


@pytest.fixture
def model():
    model = Model(settings={"pool.overbook": "2"})
    yield model
    model.close()


def test_a_bar_lasts_until_the_job_fits_and_no_longer(model):
    first, small = model.launch(700).use(500), model.launch(50).use(10)
    victim = model.launch(700, job_id="2.0").use(600)
    model.pass_time(30)
    small.group.kill()
    model.pass_time(3600)
    assert (victim.report["outcome"], model.status["barred_jobs"]) == ("evicted", ["2.0"])
    first.use(100)
    model.pass_time(2)
    first.use(500)
    assert model.status["barred_jobs"] == []


def test_starts_and_ends_push_nothing_and_an_opening_pushes_within_seconds(model):
    pushes, publisher = Pushes(), Publisher()
    assert pushes.is_due(model.status, model.now)
    for number in range(5):
        job = model.launch(2000, slot_name=f"slot1_{number}")
        for _ in range(2):
            model.pass_time(20)
            assert not pushes.is_due(model.status, model.now)
            assert "update:true" not in publisher.changes(model.status, with_figures=True)
            job.group.kill()
    job = model.launch(1000)
    for share in (0.93, 0.5):
        job.use(model.limit * share)
        assert [pushes.is_due(model.status, model.now + seconds) for seconds in (0, 2, 4)] == [
            False,
            True,
            False,
        ]


@pytest.mark.parametrize("change", ["closed", "waiting", "booked by the pilot itself"])
def test_a_change_that_has_passed_is_pushed_since_the_collector_may_have_heard_it(model, change):
    pushes, before = Pushes(), model.status
    if change == "waiting":
        during = {**before, "pool": {**before["pool"], "waiting": 1}}
    elif change == "closed":
        during = {**before, "pool": {**before["pool"], "admitting": False}}
    else:
        model.launch(1000)
        during = model.status
    moments = [(before, 0), (during, 20), (before, 20.5), (before, 22), (before, 60)]
    assert [pushes.is_due(*each) for each in moments] == [True, False, False, True, False]


def test_a_flapping_pilot_has_a_bounded_rate(model):
    pushes, status = Pushes(), model.status
    count = sum(pushes.is_due({**status, "barred_jobs": [str(second)]}, second) for second in range(3600))
    assert 360 <= count <= 360 + BURST


def test_a_claimed_job_is_admitted_into_a_full_pilot_whose_claims_then_end(model):
    first = model.launch(1000, is_claimed=True)
    model.launch(1000, is_claimed=True, checkpoint_status=85)
    assert [payload["ends_claim"] for payload in model.status["payloads"]] == [False, False]
    assert model.launch(500).report["outcome"] == "refused"
    assert model.launch(500, is_claimed=True).payload
    assert [payload["ends_claim"] for payload in model.status["payloads"]] == [True, False, True]
    first.finish().group.kill()
    model.pass_time()
    assert [payload["ends_claim"] for payload in model.status["payloads"]] == [False, False]


def test_a_claim_does_not_pass_the_bound_of_a_sites_policy():
    model = Model(settings={"pool.overbook": "1.5"}, mode="admin")
    jobs = [model.launch(500, is_claimed=True) for _ in range(4)]
    assert [bool(job.payload) for job in jobs] == [True, True, True, False]
    assert "the site lets this pilot book 1500 MiB" in jobs[-1].report["message"]
    model.close()


def test_overbooked_cores_take_more_jobs_but_no_wider_one():
    model = Model(settings={"pool.overbook_cpus": "3"}, cpus=8)
    assert "24 CPUs are more than all that this pilot has, 8" in model.launch(64, cpus=24).report["message"]
    assert all(model.launch(64, cpus=8).payload for _ in range(3))
    model.close()


@pytest.mark.parametrize(
    ("ending", "was_killed"),
    [
        ("ExitBySignal = true; ExitSignal = 9", True),
        ("ExitBySignal = false; ExitCode = 0; ExitSignal = 9", False),
    ],
)
def test_the_recipes_ignore_what_an_earlier_run_chirped(ending, was_killed):
    job = classad2.ClassAd(f'[ChirpPilotcgOutcome = "memory_limit"; NumJobStarts = 2; {ending}]')
    for name in ("hold-with-reason", "retry-with-more-memory"):
        for line in (ROOT / "config" / f"{name}.sub").read_text().splitlines():
            if line.startswith(("on_exit_hold =", "on_exit_remove =")):
                job[line.split()[0]] = classad2.ExprTree(line.partition("=")[2])
    assert (job.eval("on_exit_hold"), job.eval("on_exit_remove")) == (was_killed, not was_killed)


@pytest.mark.parametrize("text", ['ifThenElse(Owner == "a", 1', 'Owner == "a', "1 +", "$(X)", "", "1" * 3000])
def test_a_priority_that_is_plainly_broken_is_refused_without_htcondor(text):
    with pytest.raises(Invalid, match=r"htcondor\.priority"):
        Policy.of({"htcondor.priority": text})
