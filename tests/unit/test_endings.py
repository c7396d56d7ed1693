"""Reports, the journal, the totals and the status; and the manager's own end."""

import pytest
from support import MIB
from support.model import Caller

from pilotcg.backends.base import Wakeup
from pilotcg.errors import Invalid
from pilotcg.manager.core import events
from pilotcg.supervisor import notice
from pilotcg.wire.report import new_report


def test_a_report_and_its_entry_say_all_that_was_measured(model):
    job = model.launch(100, name="a", cpus=2, priority=3, job_id="1.0", owner="ada", job_request=90 * MIB)
    job.use(40).group.cpu_seconds = 1.5
    job.group.extras = {"peak_with_reclaimable": 70 * MIB, "reclaimable": 20 * MIB}
    model.pass_time(2)
    signalled = [{"pid": 7, "name": "x" * 16}]
    report = job.end(3, cpu_seconds=2.5, leftover_processes=2, signalled=[{"pid": 7, "name": "x" * 99}])
    message = "The payload exited with 3. 2 of its processes still ran after that, and were ended; it should wait for them."
    assert report == new_report("a", "delegated", 0, "exited", message) | {
        "id": job.id,
        "exit_code": 3,
        "cpu_seconds": 2.5,
        "wall_seconds": 2.001,
        "oom_kills": 0,
        "job_id": "1.0",
        "memory": {
            "request": 100 * MIB,
            "job_request": 90 * MIB,
            "limit": 100 * MIB,
            "peak": 50 * MIB,
            "left_behind": None,
        },
        "largest_processes": [{"pid": job.main.pid, "name": "job", "used": 40 * MIB}],
        "signalled": signalled,
        "leftover_processes": 2,
    }
    (entry,) = model.disk.entries
    assert [text for _, text in entry["timeline"]] == [
        "started: request 100 MiB, limit 100 MiB, priority 3",
        "exited with 3",
    ]
    assert entry["profile"] == [(0.5, 40 * MIB), (2.0, 40 * MIB)] and entry["ended_at"] == pytest.approx(
        1.7e9 + 1002
    )
    assert [entry[key] for key in ("schema", "priority", "cpus", "nested", "owner")] == [
        1,
        3,
        2,
        False,
        "ada",
    ]
    assert (entry["pool"]["overbook"], entry["pool"]["limit"], model.log) == (2, 904 * MIB, [])


def test_the_status_and_the_totals_add_up(new_model):
    model = new_model(pool_overbook_cpus=2)
    model.pass_time(2.01)
    job = model.launch(500, name="a", cpus=3, slot_name="slot1", warn_signal=10).use(100)
    nested = model.launch(50, inside=job)
    model.pass_time(4)
    status = model.status
    assert {key: value for key, value in status["pool"].items() if not key.endswith("_reason")} == {
        "slowdown": 1.0,
        "lifetime": None,
        "cgroup": None,
        "allocation": 1000 * MIB,
        "limit": 895.5 * MIB,
        "backstop": 928 * MIB,
        "reserve": 72 * MIB,
        "bookable": 2000 * MIB,
        "booked": 500 * MIB,
        "unbooked": 1500 * MIB,
        "used": 100 * MIB,
        "room": 1500 * MIB,
        "admitting": True,
        "waiting": 0,
        "leftovers": 0,
        "usable": True,
        "overbook": 2,
        "most_bookable": 2000 * MIB,
        "openings": [],
        "cpus": 4,
        "overbook_cpus": 2,
        "booked_cpus": 3,
    }
    shown = status["payloads"][0]
    assert shown["memory"] == {
        "request": 500 * MIB,
        "limit": 500 * MIB,
        "used": 100 * MIB,
        "cache": 0,
        "peak": 100 * MIB,
    }
    assert (shown["wall_seconds"], shown["state"], shown["ends_claim"], shown["trend"][-1]) == (
        4.002,
        "running",
        False,
        100 * MIB,
    )
    assert (status["schema"], status["next_victim"], status["payloads"][1]["parent"]) == (1, job.id, job.id)
    nested.end(cpu_seconds=1)
    job.end(cpu_seconds=5)
    victim = model.launch(500).use(400)
    victim.group.cpu_seconds = 2
    model.launch(900, priority=1).use(500)
    model.pass_time(0.1)
    model.replace_manager()
    totals = model.status["totals"]
    assert totals.pop("outcomes") == {"exited": 1, "evicted": 1}
    assert totals == pytest.approx(
        {
            **dict.fromkeys(("cpu_seconds_lost_at_limit", "timed_seconds", "cpu_wait_seconds"), 0),
            "started_at": 1.7e9 + 1000,
            "seconds": 6,
            "idle_seconds": 2,
            "booked_core_seconds": 12,
            "booked_mib_seconds": 2000,
            "used_mib_seconds": 400,
            "cpu_seconds": 7,
            "cpu_seconds_lost": 2,
            "cpu_seconds_finished": 5,
            "managers": 2,
            "warnings": 0,
            "most_used": 900 * MIB,
            "most_booked": 1400 * MIB,
        },
        rel=0.001,
    )


def test_a_clock_that_is_set_back_shortens_nothing(model):
    job = model.launch(100)
    model.epoch -= 86400
    model.pass_time(10)
    assert round(job.end()["wall_seconds"]) == 10
    model.ask("stop")
    model.pass_time(0.1)
    assert round(model.last_words.status["totals"]["seconds"]) == 10


def test_a_finish_needs_a_status_and_may_be_repeated(model):
    job = model.launch(100)
    with pytest.raises(Invalid):
        model.ask("finish", id=job.id, cpu_seconds=0)
    report = job.end()
    model.replace_manager()
    assert model.ask("finish", id=job.id, exit_code=0, cpu_seconds=0) == {"report": report}
    assert model.ask("finish", id="unknown", exit_code=0, cpu_seconds=0) == {"report": None}


def test_a_command_that_never_ran_is_a_refusal(model):
    report = model.launch(100).end(127, never_ran="not found")
    assert (report["outcome"], model.journal(), model.state.booked.memory) == ("refused", [report], 0)


def test_a_salvage_gets_a_draft_and_the_payloads_room(model):
    job = model.launch(100, salvages=True)
    job.reply = lambda reply: Caller.reply(job, reply)
    job.end(1)
    model.pass_time(1)
    assert (job.replies[-1]["report"]["exit_code"], len(job.replies), model.journal()) == (1, 2, [])
    job.ask("side_task", child=(task := model.new_process()), id=job.id)
    group = model.backend.groups[f"{task.pid}-1-side"]
    assert group.limits.own == 100 * MIB
    job.ask(**{**job.pending, "salvaged": ["log"]})
    model.pass_time(0.01)
    assert model.journal()[0]["salvaged"] == ["log"] and group.is_dead


def test_a_process_that_cannot_die_is_given_five_seconds_and_then_named(new_model):
    model = new_model(stall_after="1s", stall_action="kill")
    job = model.launch(100).use(50)
    job.group.is_stuck = True
    model.pass_time(6)
    assert (job.state, job.events[-1]["event"]) == ("killed", "stall")
    model.pass_time(3)
    assert job.events[-1] == {"event": "give_up"}
    job.finish(None)
    model.pass_time(4.8)
    assert job.report is None
    model.pass_time(0.3)
    assert (job.report["outcome"], job.report["survivors"], model.state.booked.memory) == (
        "stalled",
        [job.main.pid],
        0,
    )
    job.group.come_unstuck()
    model.pass_time(1.1)
    assert not model.backend.present and not model.state.remains


@pytest.mark.parametrize("restarts_after", range(4))
def test_a_login_keeps_its_jobs_booking_until_it_ends_too(model, restarts_after):
    job = model.launch(100)
    login = model.launch(100, join=job.peer.process.pid)
    for number, step in enumerate(
        (job.end, lambda: model.pass_time(2), login.finish, lambda: model.pass_time(1))
    ):
        assert model.state.booked.memory == 100 * MIB
        assert [each["id"] for each in model.status["payloads"]] == [job.id, login.id][bool(number) :]
        step()
        if number == restarts_after:
            model.replace_manager()
    assert (model.journal(), model.state.booked.memory) == ([job.report, login.report], 0)


def test_a_login_that_outlives_its_job_answers_for_their_limit(model):
    job = model.launch(100)
    login = model.launch(500, join=job.peer.process.pid)
    job.end()
    login.use(101)
    model.pass_time(0.1)
    assert login.report["cause"] == "own_limit"


def test_a_lost_supervisor_is_not_taken_for_the_limit_of_a_run_inside_its_payload(model):
    job = model.launch(500)
    model.launch(50, inside=job).use(51)
    model.pass_time(0.1)
    job.die()
    model.pass_time(0.03)
    assert [report["cause"] for report in model.journal()] == ["own_limit", "supervisor_lost"]


def test_a_supervisor_that_ends_after_the_startd_ended_with_the_pilot(model):
    job, cron = model.launch(100), Caller(model)
    cron.ask("watch", is_startd_cron=True)
    model.backend.gone.add(cron.peer.process)
    job.die()
    model.pass_time(0.03)
    assert model.journal()[0]["cause"] == "pilot_stopped"


def test_an_old_oom_in_the_pool_is_not_the_cause_of_a_later_kill(model):
    early, late = model.launch(100), model.launch(100)
    model.backend.ooms += 1
    early.group.lose_to_the_oom_killer()
    early.is_finishing = True
    model.pass_time(2.1)
    early.finish(None)
    late.group.lose_to_the_oom_killer()
    model.pass_time(0.1)
    assert (early.report["cause"], late.report["cause"]) == ("pool", "host")


def test_a_payload_that_the_pool_could_not_hold_is_told_to_go_elsewhere(model):
    job = model.launch(1000, job_id="1.0", claim="c").use(905)
    model.pass_time(1000, step=5)
    status = model.status
    assert "where there is more memory" in job.report["message"]
    assert [status[f"barred_{what}"] for what in ("jobs", "claims", "requests")] == [
        ["1.0"],
        ["c"],
        [1000 * MIB],
    ]


def test_a_kill_during_the_linger_is_told_of(model):
    job = model.launch(500).use(400)
    job.is_finishing = True
    model.launch(900, priority=1).use(500)
    assert "after losing 1 of its processes" in job.end(0)["message"]


def test_a_hung_disk_holds_a_report_for_three_seconds_and_loses_none(model):
    model.disk.state = "hung"
    first = model.launch(100)
    assert first.end() is None
    model.pass_time(2.5)
    assert first.report is None
    model.pass_time(2)
    assert first.report and "does not answer" in model.status["problems"][0]
    reports = [first.report] + [model.launch(100).end() for _ in range(70)]
    assert len(model.done(events.Store)) == 2
    model.replace_manager()
    model.disk.state = "fine"
    model.pass_time(1.1)
    assert (model.journal(), model.status["problems"]) == (reports, [])
    model.launch(100).end()
    model.replace_manager()
    assert len(model.state.entries) == 72, "a supervisor that still lives may ask for its report again"
    model.backend.gone.update(model.exited)
    model.pass_time(1.1)
    model.replace_manager()
    assert len(model.state.entries) == 64


def test_what_waits_for_a_full_disk_is_bounded_and_comes_home_at_the_stop(model, monkeypatch):
    monkeypatch.setattr("pilotcg.manager.core.journalling.MOST_UNWRITTEN", 70)
    model.disk.state = "full"
    reports = [model.launch(100).end() for _ in range(72)]
    model.ask("stop")
    model.pass_time(0.1)
    assert [entry["report"] for entry in model.last_words.unwritten] == reports[2:]


def test_sigterm_to_the_manager_kills_nobody_and_outlasts_a_manager(model):
    job = model.launch(100)
    model.submit(Wakeup("drain"))
    model.replace_manager()
    model.pass_time(600)
    assert job.state == "running" and model.launch(100).report["outcome"] == "refused"
    assert job.end()["outcome"] == "exited"
    model.pass_time(0.3)
    assert model.has_stopped and model.done(events.Audit)[-1] == ("stop", {"payloads": 2})


def test_the_end_of_the_pilot_spares_only_what_the_site_has_sent_sigterm_and_a_stop_spares_nothing(model):
    saving, other = model.launch(100), model.launch(100)
    saving.ask("wake", id=saving.id, terminated=True)
    model.backend.has_lost_the_pilot = True
    model.pass_time(300)
    assert (saving.state, other.report["cause"]) == ("running", "pilot_stopped")
    model.ask("stop")
    model.pass_time(0.1)
    assert saving.report["cause"] == "pilot_stopped" and model.has_stopped


def test_a_killed_payloads_janitors_are_spared_for_two_seconds(model):
    job = model.launch(100)
    job.group.is_stuck = True
    model.ask("stop")
    model.pass_time(4)
    spared = [kill.spares_janitors for kill in model.done(events.Kill)]
    assert spared[0] and not spared[-1]


def test_a_successor_finishes_a_stop_and_waits_twenty_seconds_for_a_silent_supervisor(model):
    job = model.launch(100)
    job.is_finishing = True
    model.submit(Wakeup("drain"))
    model.replace_manager()
    model.ask("stop")
    model.pass_time(19.9)
    assert job.group.is_dead and not model.has_stopped
    model.pass_time(0.2)
    assert model.journal()[0]["cause"] == "pilot_stopped" and len(model.last_words.callers) == 1


def test_the_manager_ends_with_its_pilot(new_model):
    watched, absent = new_model(plan={"pilot": (5, 1)}), new_model()
    for model in (watched, absent):
        model.pass_time(2)
        assert not model.has_stopped
    watched.backend.gone.add(type(watched.new_process())(5, 1))
    absent.backend.has_lost_the_pilot = True
    for model in (watched, absent):
        model.pass_time(1.1)
        assert model.has_stopped and model.log == ["the pilot has ended"]


def test_a_successor_ends_every_grace_and_kills_strangers(model):
    warned, stranger = model.launch(100, has_hook=True).use(91), model.launch(100)
    model.driver.carry_out(events.Save(stranger.id, None))
    model.backend.lift_brakes()
    model.replace_manager()
    assert (warned.state, warned.group.is_frozen, stranger.group.is_dead) == ("released", False, True)
    assert model.log[-1] == "a new manager adopted 1 payloads"


def test_a_limitation_is_announced_once(model):
    for _ in range(2):
        model.submit(Wakeup("score refused"))
    assert model.status["limitations"] == model.log == [event["text"] for event in model.status["events"]]
    assert len(model.log) == 1


def test_a_timeline_keeps_its_beginning_and_its_end(model):
    job = model.launch(100)
    for priority in range(50):
        model.ask("prioritise", name=job.id, priority=priority)
    texts = [text for _, text in job.payload.timeline]
    assert (len(texts), texts[11:13], texts[-1]) == (
        24,
        ["priority set to 10", "priority set to 38"],
        "priority set to 49",
    )


@pytest.mark.parametrize(("own", "shown"), [(90, "90 MiB in a slot of 128 MiB"), (128, "128 MiB")])
def test_the_owner_reads_the_jobs_own_request_beside_a_slot_that_was_rounded_up(own, shown):
    report = new_report("a", "delegated", 128 * MIB, "memory_limit", "It was killed.")
    report |= {"cause": "own_limit", "wall_seconds": 1}
    report["memory"] |= {"job_request": own * MIB, "peak": 128 * MIB}
    assert f"requested {shown};" in notice.lines(report, None, None)[1]
