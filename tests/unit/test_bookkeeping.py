"""What the manager measures, remembers and tells, beside its decisions."""

import pytest
from support import MIB
from support.model import Caller, Model

from pilotcg.decide import sampling
from pilotcg.errors import Denied, NoRoom
from pilotcg.manager.core import events
from pilotcg.manager.core.left_behind import LeftBehind


def paces_of(model):
    seen, intervals = [], model.backend.intervals
    model.backend.intervals = lambda pace: seen.append(pace) or intervals(pace)
    return seen


def test_a_backend_is_told_how_old_how_idle_and_how_near_its_limit_a_payload_is():
    model = Model(mode="polling")
    paces, job = paces_of(model), model.launch(400)
    model.pass_time(10)
    job.use(100)
    model.pass_time(20)
    last = paces[-1]
    assert (last.age, last.idle_for) == (pytest.approx(30, abs=1), pytest.approx(20, abs=1))
    assert last.headroom == (job.payload.limits.brake or 400 * MIB) - 100 * MIB
    assert (last.payloads, last.may_be_stuck, last.ran_since_inspection) == (1, False, False)


def test_growth_is_what_a_payload_took_in_the_last_moments():
    model = Model()
    job = model.launch(900).use(100)
    model.pass_time(10)
    assert job.payload.candidate.growth == 0
    job.use(300)
    model.pass_time(0.6)
    assert job.payload.candidate.growth == 200 * MIB
    job.use(790)
    model.pass_time(0.5)
    assert job.payload.candidate.growth == job.payload.limits.usable - 790 * MIB
    model.pass_time(5)
    assert job.payload.candidate.growth == 0


def test_a_full_profile_drops_the_point_that_says_least():
    profile = [(100.0 + age, 1000 + 10 * age + 500 * (age % 2)) for age in range(sampling.PROFILE_POINTS)]
    for dull in (1, 17, 30):
        changed = [
            *profile[:dull],
            (profile[dull][0], (profile[dull - 1][1] + profile[dull + 1][1]) // 2),
            *profile[dull + 1 :],
        ]
        kept = changed[:dull] + changed[dull + 1 :]
        sampling.extend_profile(changed, 132.004, 0)
        assert changed == [*kept, (132.0, 0)]


def test_leftovers_are_forgotten_only_after_three_low_counts():
    left = LeftBehind(is_unknown=False)
    left.count(50 * MIB)
    assert (left.size, left.problem) == (0, None)
    left.note_ended("small", MIB), left.note_ended("writer", 40 * MIB)
    for used, counted in (
        (0, 0),
        (0, 0),
        (50, 41),
        (0, 0),
        (0, 0),
        (30, 30),
        (0, 0),
        (0, 0),
        (0, 0),
        (50, 0),
    ):
        left.count(used * MIB)
        assert left.size == counted * MIB
        assert ("by writer (40 MiB)." in (left.problem or "")) == bool(counted)
    left.note_ended("another", 8 * MIB)
    left.count(50 * MIB)
    assert "writer" not in left.problem


def test_claims_end_while_more_cores_are_booked_than_there_are():
    model = Model(settings={"pool.overbook_cpus": "1"}, cpus=2)
    ends_claims = []
    for number in range(3):
        model.launch(10, is_claimed=True, slot_name=f"slot{number}")
        ends_claims.append(model.status["payloads"][0]["ends_claim"])
    assert ends_claims == [False, False, True]


def test_a_watcher_that_hangs_up_is_the_only_one_to_be_forgotten():
    model = Model(settings={"pool.overbook": "auto"})
    stays, leaves = Caller(model), Caller(model)
    stays.ask("watch", is_startd_cron=True), leaves.ask("watch")
    model.submit(events.HungUp(leaves))
    assert model.state.watchers == [stays] and "static" not in model.status["pool"]["overbook_reason"]


def test_a_fresh_status_measures_first():
    model = Model(interval=100)
    job = model.launch(400)
    model.pass_time(1)
    job.use(50)
    used = [
        model.ask("status", **how)["status"]["payloads"][0]["memory"]["used"] for how in ({}, {"fresh": True})
    ]
    assert used == [0, 50 * MIB]


def test_changes_are_audited_and_bounded():
    model = Model(settings={"payload.headroom": "2"})
    model.launch(400, name="job").use(150)
    with pytest.raises(NoRoom, match="is using 150 MiB"):
        model.ask("resize", name="job", memory=150 * MIB)
    with pytest.raises(Denied, match=r"which allows cpu\.weight"):
        model.ask("set", name="job", file="io.weight", value="5")
    model.ask("set", name="job", file="cpu.weight", value="321")
    model.ask("prioritise", name="job", priority=7)
    assert (model.status["payloads"][0]["cpu_weight"], model.status["payloads"][0]["priority"]) == (321, 7)
    assert "priority" in repr(model.done(events.Audit)[-1])


def test_a_report_and_its_entry_have_what_happened():
    model = Model(settings={"pool.overbook": "1.5"})
    job, plain = model.launch(100, warn_signal=10).use(95), model.launch(100)
    model.pass_time(2)
    job.use(20)
    model.pass_time(2)
    job.use(95)
    model.pass_time(2)
    report = job.end(terminated=True)
    assert (report["warnings"], report["terminated"], report["leftover_processes"]) == (2, True, 0)
    assert any("using 95 MiB of its 100 MiB" in text for _, text in model.disk.entries[0]["timeline"])
    assert (plain.end()["cpu_seconds"], plain.report["terminated"]) == (0, False)
    assert (model.disk.entries[0]["pool"]["overbook"], model.status["totals"]["cpu_seconds"]) == (1.5, 0)
    assert model.status["totals"]["most_used"] == 95 * MIB


def test_a_payload_that_starts_after_a_suspension_is_not_charged_for_it():
    model = Model()
    model.pass_time(1)
    model.suspend(500)
    model.pass_time(1)
    job = model.launch(100)
    model.pass_time(3)
    assert job.end()["wall_seconds"] == pytest.approx(3, abs=0.1)


def test_refusals_and_kills_are_announced_and_plain_endings_are_not():
    model = Model()
    model.launch(100, name="fine").end()
    model.launch(5000, name="huge")
    model.launch(100, name="runaway").use(500)
    model.pass_time(20)
    assert {event["name"] for event in model.status["events"]} == {"huge", "runaway"}
