"""Shortages, warnings, hooks, pauses and stalls."""

import pytest
from support import MIB
from support.model import Caller

from pilotcg.decide.thrashing import Strain
from pilotcg.manager.core import events

USR1 = 10


@pytest.fixture
def pausing(new_model):
    """A pilot with swap, a victim that has just been paused, and the payload that it made room for."""
    model = new_model(pool_on_shortage="pause", pool_pause_max="100s")
    model.backend.swap = 1000 * MIB
    victim = model.launch(500, name="victim").use(400)
    return model, victim, model.launch(900, priority=1).use(500)


def test_an_eviction_is_saved_before_the_kill_and_explained(model):
    victim, grower = (
        model.launch(500, name="victim", job_id="7.0").use(400),
        model.launch(900, priority=1).use(495),
    )
    assert not victim.group.is_dead
    del model.effects[:]
    grower.use(496)
    saved, killed = model.done(events.Save)[0], model.done(events.Kill)[0]
    assert saved.record["intent"] == "pool" and model.effects.index(saved) < model.effects.index(killed)
    assert model.log == [
        "victim: shortage: the pool used 896 MiB of 896 MiB; "
        "chosen because its priority, 0, was the lowest among those large enough to help"
    ]
    model.pass_time(0.1)
    assert victim.report["largest_processes"] == [{"pid": victim.main.pid, "name": "job", "used": 400 * MIB}]
    assert model.done(events.Audit)[0] == (
        "eviction",
        {"payload": "victim", "job_id": "7.0", "outcome": "evicted", "cause": "pool", "peak": 400 * MIB},
    )


def test_a_victim_has_its_grace_under_its_own_brake_while_the_pools_is_raised(model):
    victim = model.launch(500, warn_signal=USR1).use(400)
    model.launch(900, priority=1).use(500)
    warning = {"event": "warning", "reason": "eviction", "used": 400 * MIB, "limit": 500 * MIB}
    assert victim.events == [warning | {"hook_seconds": 5, "pids": [victim.main.pid], "listeners": []}]
    assert (model.backend.brake, victim.group.limits.brake // MIB) == (
        model.state.budget.high_during_grace,
        408,
    )
    model.pass_time(9.9)
    assert victim.state == "doomed"
    model.pass_time(0.2)
    assert (victim.report["outcome"], round(victim.report["grace_seconds"])) == ("evicted", 10)
    assert (model.backend.brake, model.status["totals"]["warnings"]) == (model.state.budget.limit, 1)


def test_at_the_last_call_a_grace_is_cut_to_a_second(model):
    victim = model.launch(500, warn_signal=USR1).use(400)
    model.launch(900, priority=1).use(520)
    model.pass_time(0.9)
    assert victim.state == "doomed"
    model.pass_time(0.2)
    assert victim.report["outcome"] == "evicted"


def test_a_grace_that_is_under_way_serves_for_an_eviction_too(model):
    victim = model.launch(400, warn_signal=USR1).use(370)
    model.launch(900, priority=1).use(530)
    assert (victim.state, [event["reason"] for event in victim.events]) == ("doomed", ["limit"])


def test_nobody_is_warned_or_evicted_on_a_doubtful_figure(model):
    model.backend.is_in_doubt = True
    near = model.launch(400, warn_signal=USR1).use(370)
    model.launch(900, priority=1).use(530)
    model.pass_time(2)
    assert (near.state, near.events) == ("running", [])
    model.backend.is_in_doubt = False
    model.pass_time(0.03)
    assert near.state == "doomed"


def test_a_payload_that_passes_its_request_and_fills_the_pool_alone_is_blamed(new_model):
    model = new_model(payload_strict=False)
    small, hog = model.launch(100).use(2), model.launch(100, priority=5).use(900)
    model.pass_time(0.1)
    assert (hog.report["cause"], hog.report["memory"]["limit"], small.state) == ("own_limit", None, "running")


def test_a_pool_that_thrashes_for_three_seconds_is_short(model):
    victim = model.launch(500).use(400)
    model.launch(500, priority=1).use(400)
    for second in range(1, 9):
        assert victim.report is None or second > 3
        model.backend.strain = Strain(second / 2, second * 100, second, second * MIB)
        model.pass_time(1)
    assert victim.report["outcome"] == "evicted" and "the pool was thrashing" in str(model.log)


def test_waiters_make_way_before_a_payload_is_evicted_for_the_pilots_growth(model):
    job = model.launch(2000).use(800)
    waiters = [model.launch(100 + number, wait=99) for number in range(7)]
    model.backend.pilots_use = 170 * MIB
    model.pass_time(2)
    assert [bool(each.report) for each in waiters] == [False] * 4 + [True] * 3 and job.state == "running"
    model.pass_time(3)
    assert job.report["outcome"] == "evicted"


def test_borrowed_memory_is_given_back_within_a_tenth_of_a_second(new_model):
    model = new_model(pool_burst=2, plan={"allocation": 500 * MIB})
    job = model.launch(800).use(700)
    model.pass_time(0.3)
    model.backend.host_available = 0
    model.pass_time(0.15)
    assert job.report["cause"] == "host_short"


def test_what_an_ended_payload_left_comes_off_the_room_until_it_is_deleted(model):
    job = model.launch(900, name="careless").use(300)
    job.group.extras["tmpfs"] = 300 * MIB
    assert job.end()["memory"]["left_behind"] == 300 * MIB
    for _ in range(2):
        pool, (problem,) = model.status["pool"], model.status["problems"]
        assert (pool["leftovers"], pool["unbooked"], pool["room"]) == (300 * MIB, 1400 * MIB, 604 * MIB)
        assert "ended payloads left 300 MiB" in model.launch(605).report["message"]
        model.pass_time(5)
    assert "by careless (300 MiB)" in problem and problem in model.log
    model.replace_manager()
    model.pass_time(1.1)
    assert model.status["pool"]["leftovers"] == 300 * MIB
    model.backend.left_behind = 0
    assert model.launch(2000).is_admitted and "left behind has gone" in model.log[-1]


def test_a_pilot_without_usable_room_says_so_and_recovers(model):
    model.backend.pilots_use = 850 * MIB
    model.pass_time(1.1)
    assert not model.status["pool"]["usable"] and model.status["problems"] == model.log[-1:]
    assert "the pilot has only" in model.launch(1).report["message"]
    model.backend.pilots_use = 0
    assert model.launch(1).is_admitted and model.log[-1] == "there is room for payloads again"


@pytest.mark.parametrize(("warn_signal", "seconds"), [(None, 10), (USR1, 5)])
def test_a_payload_is_frozen_for_its_hook_and_no_longer_than_its_grace(model, warn_signal, seconds):
    job = model.launch(100, has_hook=True, warn_signal=warn_signal).use(91)
    model.pass_time(seconds - 0.1)
    assert job.group.is_frozen
    model.pass_time(0.25)
    assert not job.group.is_frozen


def test_a_hook_runs_under_a_limit_and_thaws_its_payload_as_it_ends(new_model):
    model = new_model("polling")
    job, caller, hook = model.launch(100, has_hook=True), Caller(model), model.new_process()
    caller.ask("side_task", child=hook, id=job.id)
    job.use(91)
    model.pass_time(0.6)
    caller.ask("side_task", child=hook, id=job.id)
    group = model.backend.groups[f"{hook.pid}-1-side"]
    assert (group.limits.own, group.is_frozen) == (32 * MIB, False)
    model.pass_time(0.1)
    group.own = 33 * MIB
    model.pass_time(0.03)
    assert group.is_dead and job.group.is_frozen
    caller.ask("side_task", id=job.id)
    assert [reply.get("kind") for reply in caller.replies] == ["denied", None, None]
    assert not job.group.is_frozen and list(model.backend.present) == [job.id]


def test_polling_gives_a_warned_runaway_a_second_and_then_kills_it(new_model):
    model = new_model("polling")
    job = model.launch(100, warn_signal=USR1).use(110)
    model.pass_time(1.4)
    assert job.state == "warned"
    model.pass_time(0.3)
    assert (job.report["cause"], job.report["memory"]["peak"]) == ("own_limit", 110 * MIB)
    assert job.report["suggested_request"] == 192 * MIB and job.report["largest_processes"]


def test_without_oom_group_polling_kills_one_process_and_counts_it(new_model):
    model = new_model("polling", payload_oom_group=False)
    job = model.launch(100).use(110)
    model.pass_time(0.6)
    assert [effect.pid for effect in model.done(events.KillOne)] == [job.main.pid]
    assert (job.report["oom_kills"], job.report["cause"]) == (1, "own_limit") and not model.done(events.Kill)


def test_in_polling_a_nested_runaway_is_blamed_only_if_its_parent_is_within_its_limit(new_model):
    for mib, causes in ((60, ("own_limit", None)), (250, ("parent_ended", "own_limit"))):
        model = new_model("polling")
        parent = model.launch(200)
        model.pass_time(0.2)
        child = model.launch(50, inside=parent)
        model.pass_time(0.35)
        child.use(mib)
        model.pass_time(0.2)
        report = parent.report or parent.end()
        assert (child.report["cause"], report["cause"]) == causes and report["oom_kills"] == (
            1 if mib == 60 else None
        )


def test_a_site_that_marks_kernel_kills_gets_a_backstop_above_the_limit(new_model):
    model = new_model(plan={"kill_first": True})
    job = model.launch(200)
    assert job.group.limits.backstop == 212 * MIB
    job.use(201)
    model.pass_time(0.1)
    assert (job.group.killed_by, job.report["memory"]["peak"]) == ("manager", 200 * MIB)


def test_a_pause_costs_no_work_and_is_reported(pausing):
    model, victim, grower = pausing
    model.pass_time(20)
    assert (victim.group.is_frozen, victim.group.swapped) == (True, 400 * MIB)
    assert model.status["payloads"][0]["state"] == "paused" and model.status["next_victim"] == grower.id
    grower.use(459)
    model.pass_time(1)
    assert victim.state == "paused"
    grower.use(450)
    model.pass_time(0.3)
    assert (victim.group.is_frozen, victim.group.limits.swap) == (False, 0)
    assert model.log[-1].startswith("victim: resumed after 21.") and not model.status["pool"]["admitting"]
    report = victim.end()
    assert (report["pauses"], round(report["paused_seconds"])) == (1, 21)


def test_a_signal_wakes_a_paused_payload_under_a_tight_brake(pausing):
    _, victim, _ = pausing
    victim.ask("wake", id=victim.id, terminated=False)
    assert (victim.group.is_frozen, victim.group.limits.brake // MIB) == (False, 30)


@pytest.mark.parametrize(
    ("number", "is_frozen"), [(USR1, [False, True]), (15, [False, False]), (14, [True, True])]
)
def test_a_pending_signal_wakes_it_only_for_as_long_as_that_needs(pausing, number, is_frozen):
    model, victim, _ = pausing
    victim.group.signals = {number}
    seen = []
    for seconds in (9, 60):
        model.pass_time(seconds)
        seen.append(victim.group.is_frozen)
    assert (seen, victim.state) == (is_frozen, "paused")


def test_a_pause_that_the_kernel_refuses_ends_at_once(new_model):
    model = new_model(pool_on_shortage="pause")
    model.backend.swap, model.backend.swap_per_try = 1000 * MIB, 0
    victim = model.launch(500).use(400)
    victim.group.extras = {"is_refused_swap": True}
    model.launch(900, priority=1).use(510)
    model.pass_time(0.5)
    assert victim.report["outcome"] == "evicted" and "will swap no more" in str(model.log)


def test_a_pause_takes_tmpfs_and_opens_the_swap_of_nested_runs(new_model):
    model = new_model(pool_on_shortage="pause")
    model.backend.swap = 1000 * MIB
    victim = model.launch(400).use(200)
    victim.group.extras = {"lasting": 300 * MIB}
    nested = model.launch(150, inside=victim).use(100)
    other, grower = model.launch(400, priority=1).use(300), model.launch(900, priority=2).use(320)
    model.pass_time(1)
    assert (victim.state, other.state) == ("paused", "running") and nested.group.limits.swap > 400 * MIB
    grower.end()
    model.pass_time(1)
    assert nested.group.limits.swap == 0


@pytest.mark.parametrize(("mib", "outcome"), [(5, "exited"), (90, "stalled")])
def test_a_payload_that_rereads_its_files_is_told_and_is_killed_only_if_its_own_memory_fills_it(
    new_model, mib, outcome
):
    model = new_model(stall_after="4s", stall_action="kill")
    job = model.launch(100).use(mib)
    for half in range(1, 20):
        job.group.strained = Strain(None, 0, half, half * 150 * MIB, 90 * MIB, 80 * MIB)
        job.group.cpu_seconds += 0.1
        model.pass_time(0.5)
    report = job.report or job.end()
    assert (report["outcome"], report["stall_kind"]) == (outcome, "memory_thrash")
    assert (
        report["suggested_request"] == (384 if mib == 5 else 448) * MIB and "rereading" in report["message"]
    )
    assert bool(job.events) == (outcome == "stalled")


@pytest.mark.parametrize(("mapped", "suggested"), [(70, None), (300, 448 * MIB)])
def test_observing_predicts_the_rereading_of_mapped_files(new_model, mapped, suggested):
    model = new_model(observe=True)
    job = model.launch(100).use(50)
    job.group.extras = {"mapped": mapped * MIB}
    model.pass_time(1)
    report = job.end()
    assert (report["suggested_request"], "would not have fitted" in report["message"]) == (
        suggested,
        bool(suggested),
    )


def test_a_suspension_is_no_part_of_a_pause(pausing):
    model, victim, grower = pausing
    model.suspend(3600)
    model.pass_time(90)
    assert victim.state == "paused"
    grower.end()
    model.pass_time(0.3)
    assert victim.state == "running" and victim.end()["wall_seconds"] == pytest.approx(3690, abs=2)


def test_a_new_manager_gives_an_old_pause_time_to_reach_swap_again(pausing):
    model, victim, grower = pausing
    model.pass_time(60)
    model.backend.lift_brakes()
    victim.group.own, victim.group.swapped, model.backend.swap_per_try = 390 * MIB, 10 * MIB, 10 * MIB
    model.replace_manager()
    model.pass_time(30)
    assert (victim.state, victim.group.own, grower.state) == ("paused", 0, "running")


def test_a_pause_that_swap_does_not_take_ends_in_an_eviction(new_model):
    model = new_model(pool_on_shortage="pause")
    model.backend.swap, model.backend.swap_per_try = 1000 * MIB, 0
    victim = model.launch(500, warn_signal=USR1).use(400)
    model.launch(900, priority=1).use(500)
    model.pass_time(39.5)
    assert (victim.state, model.backend.brake) == ("paused", model.state.budget.high_during_grace)
    model.pass_time(1)
    assert victim.state == "doomed"
    model.replace_manager()
    model.pass_time(0.1)
    assert victim.report["outcome"] == "evicted"


@pytest.mark.parametrize(
    ("swap", "company", "words"),
    [(399, 1, "only 399 MiB of swap"), (0, 1, "no swap"), (999, 0, "no other payload")],
)
def test_a_victim_that_cannot_be_paused_is_evicted_at_once(new_model, swap, company, words):
    model = new_model(pool_on_shortage="pause")
    model.backend.swap = swap * MIB
    victim = model.launch(1000).use(400 if company else 905)
    if company:
        model.launch(900, priority=1).use(500)
    assert victim.group.is_dead and words in model.log[0]


def test_a_stall_is_told_when_it_begins_and_ends(new_model):
    model = new_model(stall_after="5s")
    job = model.launch(100).use(10)
    job.group.is_stuck = True
    model.pass_time(5)
    assert job.events == []
    model.pass_time(2)
    detail = f"thread {job.main.pid} is stuck in the kernel, in io_schedule"
    (shown,) = model.status["payloads"]
    assert (shown["state"], shown["stall"]) == ("stalled", {"kind": "d_state", "detail": detail})
    job.group.come_unstuck()
    model.pass_time(2)
    assert [(event["stalled"], event["detail"]) for event in job.events] == [(True, detail), (False, detail)]
    assert model.status["payloads"][0]["stall"] is None and job.end()["stall_kind"] == "d_state"


def test_a_payload_that_pilotcg_holds_is_not_stalled(new_model):
    model = new_model(stall_after="2s")
    job = model.launch(100, warn_signal=USR1).use(91)
    job.group.is_stuck = True
    model.pass_time(9)
    assert model.status["payloads"][0]["state"] == "warned"


def test_tampering_is_reported_once(model):
    job = model.launch(100)
    for _ in range(2):
        job.group.tampered = ["memory.max"]
        model.pass_time(1.5)
    assert job.end()["tampered"] == ["memory.max"] and len(model.log) == 1


def test_a_payload_that_passes_its_request_is_ranked_again(new_model):
    model = new_model(payload_headroom=2)
    job = model.launch(100).use(100)
    model.pass_time(2)
    ranked = len(model.done(events.Rank))
    job.use(101)
    model.pass_time(2)
    assert len(model.done(events.Rank)) == ranked + 1


def test_observing_notes_what_it_would_have_done_and_does_none_of_it(new_model):
    model = new_model(observe=True, stall_after="1s", stall_action="kill")
    over, stuck = model.launch(100, warn_signal=USR1).use(101), model.launch(10)
    older, newer, spike = model.launch(900).use(500), model.launch(900).use(400), model.launch(50)
    late, stuck.group.is_stuck = model.launch(900), True
    spike.group.extras["peak_with_reclaimable"] = 51 * MIB
    assert model.launch(5000).replies[0]["caution"] is None
    model.ask("resize", name=older.id, memory=9000 * MIB)
    model.pass_time(4)
    pool = model.status["pool"]
    assert (pool["overbook"], pool["room"], pool["most_bookable"], pool["admitting"]) == (
        1,
        1000 * MIB,
        1000 * MIB,
        True,
    )
    stuck.group.come_unstuck()
    reports = [job.end() for job in (over, stuck, older, newer, spike, late)]
    assert [report["would_have"] for report in reports] == [
        "memory_limit",
        "stalled",
        None,
        "evicted",
        "memory_limit",
        "refused",
    ]
    assert {report["outcome"] for report in reports} == {"exited"} and over.events == stuck.events == []
    assert not [
        kind for kind in (events.Kill, events.SetPool, events.Rank, events.RestrainPilot) if model.done(kind)
    ]


@pytest.mark.parametrize("does_it_leave", [True, False])
def test_a_slow_crowd_of_launches_evicts_nobody_unless_it_stays(model, does_it_leave):
    jobs, crowd = [model.launch(500).use(400) for _ in range(2)], set(range(20))
    model.backend.launchers = lambda: crowd
    model.backend.pilots_use = 200 * MIB
    for _ in range(2):
        model.pass_time(14)
        assert [job.report for job in jobs] == [None, None]
    while does_it_leave and len(crowd) > 9:
        crowd.pop()
        model.pass_time(5)
    model.pass_time(10)
    assert [job.report and job.report["outcome"] for job in jobs] == [
        None,
        None if does_it_leave else "evicted",
    ]


@pytest.mark.parametrize("burst", [1, 2])
def test_the_pool_never_passes_what_the_host_can_give(new_model, burst):
    model = new_model(pool_burst=burst)
    older, newer = model.launch(400).use(300), model.launch(400).use(300)
    model.backend.host_available = 300 * MIB
    model.pass_time(1.1)
    assert 700 * MIB < model.state.budget.backstop < 900 * MIB and newer.state == "running"
    for _ in range(30):  # others have taken all but 620 MiB
        model.backend.host_available = 620 * MIB - model.backend.pool_used()
        model.pass_time(0.01)
    assert newer.report["cause"] == "host_short" and not older.group.killed_by


def test_a_victim_is_lifted_for_its_grace_and_its_death_and_no_longer(model):
    victim = model.launch(500, warn_signal=10).use(400)
    assert not victim.group.limits.is_lifted
    grower = model.launch(900, priority=1).use(model.limit - 399)
    model.pass_time(0.1)
    assert victim.group.limits.is_lifted and not grower.group.limits.is_lifted
    grower.use(100)
    model.pass_time(0.1)
    assert (victim.state, victim.group.limits.is_lifted) == ("released", False)
    model.ask("stop")
    model.pass_time(0.1)
    assert grower.group.limits.is_lifted


@pytest.mark.parametrize("is_whole_pilot", [True, False])
def test_a_grace_and_a_wait_stand_still_while_the_pilots_processes_are_stopped(model, is_whole_pilot):
    victim = model.launch(500, warn_signal=10).use(400)
    grower, waiter = model.launch(900, priority=1).use(model.limit - 399), model.launch(900, wait=5)
    model.pass_time(0.1)
    for job in (victim, waiter, grower)[: 2 + is_whole_pilot]:
        model.backend.stopped |= {job.main, job.peer.process}
    model.pass_time(60)
    assert (victim.report is None, waiter.report) == (is_whole_pilot, None)
    model.backend.stopped.clear()
    model.pass_time(11)
    assert victim.report["outcome"] == "evicted" and (waiter.report or waiter.is_admitted)
