"""Who is let in, who waits, who is refused, and what can be changed afterwards."""

import pytest
from support import MIB
from support.model import Caller

from pilotcg.errors import Denied, Invalid, NoRoom, NotFound, PilotcgError
from pilotcg.manager.core import events


def refusal(job):
    return job.replies[-1]["refusal"], job.report["message"]


def test_an_admission_gives_the_limit_and_the_policy_after_the_payload_is_saved_and_confined(model):
    job = model.launch(100, cpus=2)
    expected = {"id": job.id, "mode": "delegated", "limit": 100 * MIB, "caution": None, "cgroup": None}
    expected |= {"seal": False, "linger": 5, "job_hooks": "contained", "on_failure": "refuse"}
    assert job.replies == [expected | {"on_memory_limit": "hold", "linger_max": 120}]
    kinds = [type(e) for e in model.effects if type(e) is not events.Save or e.key == job.id]
    assert kinds.index(events.Save) < kinds.index(events.Confine) < kinds.index(events.Answer)
    assert model.done(events.Rank)[-2].newcomer is job.payload and job.group.limits.weight == 200
    assert model.backend.holds_the_pilot and model.backend.brake == model.state.budget.limit


def test_a_request_above_the_allocation_is_cautioned_unless_the_job_itself_asked_for_less(new_model):
    assert "can give it at most 904 MiB" in new_model().launch(1001).replies[0]["caution"]
    assert new_model().launch(1000).replies[0]["caution"] is None
    assert new_model().launch(1500, job_request=500 * MIB).replies[0]["caution"] is None


def test_what_can_never_fit_is_invalid_and_what_cannot_now_may_wait(new_model):
    model = new_model()
    assert refusal(model.launch(2001))[0] == "invalid" and model.launch(2000).is_admitted
    kind, message = refusal(model.launch(1))
    assert kind == "no_room" and "2000 MiB of 2000 MiB is booked. Try again later, or queue" in message
    assert "payload.memory_max, 300 MiB" in refusal(new_model(payload_memory_max=300).launch(301))[1]


def test_use_near_the_limit_closes_the_pilot(model):
    job = model.launch(900).use(813)
    assert model.status["pool"]["admitting"]
    job.use(814)
    assert "the pool is using 814 MiB of 904 MiB" in refusal(model.launch(1))[1]


def test_waiters_keep_their_turn_even_across_managers(model):
    first = model.launch(1900)
    late, early = model.launch(50, wait=99), model.launch(1000, wait=99, waited=5)
    assert late.is_admitted and "others are waiting ahead" in refusal(model.launch(1))[1]
    behind, ahead = model.launch(900, wait=99), model.launch(950, wait=99, waited=1)
    model.replace_manager()
    assert (model.status["pool"]["waiting"], model.status["pool"]["room"]) == (3, 0)
    first.end()
    assert [job.is_admitted for job in (early, ahead, behind)] == [True, True, False]


def test_a_wait_ends_at_its_deadline_or_with_its_supervisor(model):
    model.launch(2000)
    patient, killed, away = (model.launch(100 + number, wait=5) for number in range(3))
    killed.die()
    away.is_open = False
    model.pass_time(4.7)
    assert patient.report is None and ["cancelled" in r["message"] for r in model.journal()] == [True]
    model.pass_time(0.6)
    assert refusal(patient)[1].endswith("is booked. Try again later.") and len(model.state.queue) == 1


def test_a_stopping_pilot_refuses_waiters_and_claims(model):
    model.launch(2000)
    waiter = model.launch(100, wait=99)
    model.ask("stop")
    claimed = model.launch(100, is_claimed=True)
    assert all(refusal(job)[1].endswith("is stopping. Try again later.") for job in (waiter, claimed))


def test_the_managers_descriptors_bound_the_payloads(model):
    jobs = [model.launch(1) for _ in range(101)]
    assert jobs[99].is_admitted and "descriptors for only 100" in refusal(jobs[100])[1]


def test_nested_runs_book_nothing_and_go_four_deep(model):
    jobs = [model.launch(2000)]
    for _ in range(5):
        jobs.append(model.launch(5000, inside=jobs[-1]))
    assert jobs[4].replies[0]["limit"] == model.state.budget.limit and jobs[4].replies[0]["caution"] is None
    assert "nest at most 4 deep" in refusal(jobs[5])[1] and model.state.booked.memory == 2000 * MIB
    jobs[0].finish()
    assert "inside has ended" in refusal(model.launch(1, inside=jobs[0]))[1]


def test_a_payload_that_cannot_be_confined_is_refused_and_leaves_no_booking(model):
    model.backend.gone.add(next_main := model.new_process())
    model.new_process = iter([model.new_process(), next_main]).__next__
    assert "could not be confined" in refusal(model.launch(100))[1]
    assert (model.state.booked.memory, [report["outcome"] for report in model.journal()]) == (0, ["refused"])


def test_refusals_are_all_counted_but_push_nothing_out_of_the_journal(model):
    model.launch(2000)
    for _ in range(150):
        model.launch(100, name="again")
    assert len(model.journal()) == 1
    model.supervisors.clear()
    model.replace_manager()
    for mib in range(100, 250):
        model.launch(mib, name="again")
    assert (len(model.journal()), model.status["totals"]["outcomes"]) == (100, {"refused": 300})


def test_one_eviction_makes_one_of_several_waiters_of_its_name_count_as_returning(new_model):
    model = new_model(pool_overbook_cpus="auto")
    model.launch(500, name="same").use(400)
    grower = model.launch(900, priority=1).use(600)
    model.pass_time(1)
    grower.end()
    model.replace_manager()
    jobs = [model.launch(500, name="same") for _ in range(3)]
    assert [job.payload.demand.needs_guarantee for job in jobs] == [True, False, False]


def test_a_job_that_checkpoints_restarts_in_its_slot_once_and_then_leaves(model):
    model.launch(900, priority=1).use(600)
    job = {"job_id": "1.0", "claim": "c", "is_claimed": True, "checkpoint_status": 85, "warn_signal": 10}
    for _ in range(2):
        report = model.launch(500, **job).use(300).end(85)
        assert (report["outcome"], report["checkpointed"]) == ("evicted", True)
        model.pass_time(0.1)
    third = model.launch(500, **job)
    assert (refusal(third)[0], third.report["outcome"], third.report["checkpointed"]) == (
        "no_room",
        "evicted",
        False,
    )
    assert model.launch(500, **{**job, "claim": "another"}).is_admitted


def test_a_resize_must_fit_the_bookings_and_the_payloads_use(model):
    job = model.launch(500, name="a").use(300)
    model.launch(1000)
    for mib, error in ((1001, NoRoom), (300, NoRoom), (2001, NoRoom)):
        with pytest.raises(error):
            model.ask("resize", name="a", memory=mib * MIB)
    for mib in (1000, 301):
        assert model.ask("resize", name="a", memory=mib * MIB) == {}
        assert (job.group.limits.own, model.state.booked.memory) == (mib * MIB, (1000 + mib) * MIB)
    assert model.log[-1] == "a: resized from 1000 MiB to 301 MiB"
    assert model.done(events.Audit)[-1].fields == {"payload": "a", "key": "memory", "value": 301 * MIB}


def test_a_resize_past_the_policy_is_invalid_and_one_near_the_use_warns(new_model):
    model = new_model(payload_memory_max=600)
    job = model.launch(500, name="a", warn_signal=10).use(300)
    with pytest.raises(Invalid):
        model.ask("resize", name="a", memory=601 * MIB)
    model.ask("resize", name="a", memory=320 * MIB)
    assert job.state == "warned"


def test_a_name_must_mean_one_running_payload(model):
    twins = [model.launch(1, name="twin") for _ in range(2)]
    with pytest.raises(PilotcgError, match=f"2 payloads are named 'twin'.*{twins[1].id}"):
        model.ask("prioritise", name="twin", priority=1)
    twins[0].finish()
    assert model.ask("prioritise", name="twin", priority=4) == {} and twins[1].payload.demand.priority == 4
    with pytest.raises(NotFound):
        model.ask("prioritise", name="nobody", priority=1)


def test_only_the_policys_files_can_be_set_and_only_by_the_pilot_or_the_payload(model):
    job, other = model.launch(100, name="a"), model.launch(100)
    for file, value, error in [
        ("io.max", "1", Denied),
        ("../x.y", "1", Invalid),
        ("cpu", "1", Invalid),
        ("cpu.weight", "0", Invalid),
    ]:
        with pytest.raises(error):
            model.ask("set", name="a", file=file, value=value)
    with pytest.raises(Denied):
        model.ask("set", inside=other, name="a", file="cpu.weight", value="5")
    assert model.ask("set", inside=job, name="a", file="cpu.weight", value="0400") == {}
    assert (job.group.limits.weight, model.log[-1]) == (400, "a: cpu.weight set to 400")
    assert model.done(events.Audit)[-1].fields["value"] == "400"


def test_a_value_that_the_kernel_refuses_is_an_error(model):
    model.launch(100, name="a")
    model.state.policy = type(model.state.policy)(user_writable=("io",))
    with pytest.raises(PilotcgError, match="refused"):
        model.ask("set", name="a", file="io.max", value="refused")


@pytest.mark.parametrize(("written", "limit"), [(str(300 * MIB), 300 * MIB), ("max", None), ("0", 1)])
def test_what_the_user_writes_to_a_writable_file_is_followed(model, written, limit):
    job = model.launch(100)
    job.group.files = {"memory.max": written, "cpu.weight": "7"}
    (shown,) = model.ask("status", fresh=True)["status"]["payloads"]
    assert (shown["memory"]["limit"], shown["cpu_weight"]) == (limit, 7)


def test_a_payload_learns_its_own_figures(model):
    job = model.launch(500, warn_signal=10).use(300)
    assert model.ask("own", inside=job) == {
        "used": 300 * MIB,
        "limit": 500 * MIB,
        "evicting": False,
        "warn_signal": 10,
    }
    model.launch(900, priority=1).use(600)
    assert model.ask("own", inside=job)["evicting"]
    with pytest.raises(PilotcgError, match="not inside a payload"):
        model.ask("own")


def test_a_watcher_hears_of_one_change_and_a_hold_lasts_as_long_as_its_connection(model):
    watcher, holder = Caller(model), Caller(model)
    with pytest.raises(PilotcgError, match="no startd"):
        model.ask("hold", job_id="1.0", slot=None, reason="why", subcode=102, is_due=False)
    watcher.ask("watch", is_startd_cron=True)
    watcher.ask("watch")
    model.pass_time(3)
    assert watcher.events == []
    holder.ask("hold", job_id="1.0", slot='bad"name', reason="why", subcode=102, is_due=True)
    assert (model.status["holds"], len(watcher.events)) == (
        [{"job_id": "1.0", "slot": None, "reason": "why", "subcode": 102, "is_due": True}],
        1,
    )
    for change in (
        lambda: model.submit(events.HungUp(holder)),
        lambda: model.launch(1),
        model.supervisors.pop,
    ):
        watcher.ask("watch")
        change()
    model.submit(events.HungUp(watcher))
    model.launch(1)
    assert (model.status["holds"], watcher.events) == ([], [{"event": "changed"}] * 3)


def test_static_slots_get_no_learnt_factor(new_model):
    for keys, factor, words in [
        ({}, 2, "fixed by"),
        ({"pool_overbook": "auto"}, 1, "static"),
        ({"pool_overbook_cpus": 2}, 2, "static"),
    ]:
        model = new_model(**keys)
        model.ask("watch", is_startd_cron=True, has_fixed_slots=True)
        pool = model.status["pool"]
        assert (pool["overbook"], pool["overbook_cpus"]) == (factor, None) and words in pool[
            "overbook_reason"
        ]


def test_a_sites_bound_on_cores_holds_for_claims_and_for_a_pilot_that_books_none(new_model):
    model = new_model("admin", plan={"slot_cpus": 4}, pool_overbook_cpus_max=1.5)
    jobs = [model.launch(10, cpus=cpus, is_claimed=True) for cpus in (64, 2, 1)]
    model.pass_time(0.1)
    assert [job.is_admitted for job in jobs] == [True, True, False] and model.state.booked.cpus == 6
