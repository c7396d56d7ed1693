"""The manager's decisions, on a clock that the test moves."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import MIB
from support.model import Model

from pilotcg.decide import limits
from pilotcg.decide.life import State
from pilotcg.errors import Invalid, NoRoom
from pilotcg.manager.core import changes, events

USR1 = 10


def test_a_grace_lasts_as_long_as_the_policy_says(model):
    job = model.launch(100, warn_signal=USR1).use(91)
    assert (job.group.limits.brake, [event["event"] for event in job.events]) == (95 * MIB, ["warning"])
    model.pass_time(9.8)
    assert job.group.limits.brake == 95 * MIB
    model.pass_time(0.4)
    assert (job.group.limits.brake, job.payload.life.state) == (None, State.RELEASED)


def test_a_victim_is_spared_if_the_shortage_passes_during_its_grace(model):
    grower, victim = model.launch(900, priority=1), model.launch(900, warn_signal=USR1).use(300)
    grower.use(model.limit - 299)
    assert victim.payload.life.state is State.DOOMED
    grower.use(100)
    model.pass_time(20)
    assert victim.finish().group.is_dead is False and victim.payload.life.intent is None


def test_a_request_that_fails_halfway_is_not_saved_and_ends_its_manager(model, monkeypatch):
    job = model.launch(100)
    monkeypatch.setattr(model.state, "audit", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.ask("prioritise", name=job.name, priority=7)
    assert model.ask("status") is None
    with pytest.raises(ZeroDivisionError):
        model.pass_time(0.1)
    model.replace_manager()
    assert job.payload.demand.priority == 0


def test_a_lower_limit_is_set_only_once_the_payload_has_been_squeezed_apart_from_the_loop(model, monkeypatch):
    job, waiting = model.launch(100).use(20), []
    monkeypatch.setattr(model, "squeeze", waiting.append)
    assert model.ask("resize", name=job.name, memory=50 * MIB) is None and model.ask("status")
    assert job.group.limits.own == 100 * MIB
    model.driver.report(events.Done(waiting[0], True))
    assert job.group.limits.own == 50 * MIB and waiting[0].asked.caller.replies


def test_events_wait_in_order_for_a_supervisor_that_is_away(model):
    job = model.launch(100, warn_signal=USR1)
    job.is_open = False
    job.use(91)
    changes.notify(model.state, job.payload, {"event": "stall", "stalled": True, "detail": ""})
    job.is_open = True
    job.ask("attach", id=job.id)
    assert [event["event"] for event in job.events] == ["warning", "stall"]


def test_the_limits_follow_the_pool_down_and_up_again(model):
    model.backend.pilots_use = 600 * MIB
    model.pass_time(1.5)
    job = model.launch(700, warn_signal=USR1)
    assert job.group.limits.brake < job.group.limits.shown < 400 * MIB
    model.backend.pilots_use = 0
    model.pass_time(1.5)
    assert (job.group.limits.brake, job.group.limits.shown) == (630 * MIB, 700 * MIB)


def test_a_successor_knows_a_payloads_changes_and_its_profile(model):
    job = model.launch(100)
    for mib in (10, 50, 20):
        job.use(mib)
        model.pass_time(1)
    model.ask("resize", name=job.id, memory=300 * MIB)
    model.ask("prioritise", name=job.id, priority=7)
    model.replace_manager()
    assert (job.payload.demand.priority, job.group.limits.own, model.state.booked.memory) == (
        7,
        300 * MIB,
        300 * MIB,
    )
    assert {10, 50} <= {used // MIB for _, used in job.payload.measured.profile}


def test_the_largest_record_fits_the_ledger(model):
    job = model.launch(100, job_id="j" * 200, slot_name="s" * 200)
    job.payload.demand = job.payload.demand.__class__(
        name="\U0001f600" * 128, request=MIB, job_id="j" * 200, slot_name="s" * 200
    )
    for _ in range(50):
        changes.update(model.state, job.payload, event="\U0001f600" * 300)
    model.pass_time(1)
    model.replace_manager()
    assert job.payload.demand.name == "\U0001f600" * 128


def test_a_payload_under_its_request_is_evicted_when_the_pool_shrinks_and_kept_away(model):
    job = model.launch(790, job_id="1.0").use(760)
    model.backend.pilots_use = 230 * MIB
    model.pass_time(700)
    assert (job.report["outcome"], job.report["suggested_request"], model.status["barred_jobs"]) == (
        "evicted",
        None,
        ["1.0"],
    )
    model.backend.pilots_use = 0
    model.pass_time(2)
    assert model.status["barred_jobs"] == []


def test_one_eviction_does_where_two_would_follow_each_other(model):
    grower = model.launch(1000).use(model.limit - 300)
    large, small = model.launch(200).use(123), model.launch(200).use(33)
    model.pass_time(3)
    for _ in range(25):
        grower.use(grower.group.used / MIB + 8)
        model.pass_time(0.1)
    assert [job.group.is_dead for job in (grower, large, small)] == [False, True, False]


class Lives(RuleBasedStateMachine):
    """Whatever happens, in whatever order, the books balance and the limits in force are the derived ones."""

    def __init__(self):
        super().__init__()
        self.model = Model(
            settings={
                "pool.overbook": "3",
                "warning.grace": "2s",
                "pool.on_shortage": "pause",
                "pool.pause_max": "4s",
            },
        )

    @rule(mib=st.sampled_from([0, 1000]))
    def the_site_allows_swap(self, mib):
        self.model.backend.swap = mib * MIB

    def running(self):
        return [
            each
            for each in self.model.supervisors
            if each.is_open and each.payload and not each.payload.life.is_ending
        ]

    def pick(self, index):
        return self.running()[index % len(self.running())]

    @rule(
        mib=st.sampled_from([50, 400, 700, 1000]),
        priority=st.integers(0, 2),
        wait=st.sampled_from([0, 5]),
        warn_signal=st.sampled_from([None, USR1]),
        has_hook=st.booleans(),
        share=st.sampled_from([0, 0.6]),
    )
    def launch(self, mib, share, **options):
        if (job := self.model.launch(mib, **options)).payload:
            job.use(mib * share)

    @precondition(running)
    @rule(index=st.integers(0, 9), share=st.sampled_from([0.1, 0.5, 0.8, 0.92, 0.99, 1.2]))
    def use(self, index, share):
        job = self.pick(index)
        job.use(job.payload.demand.request / MIB * share)

    @precondition(running)
    @rule(index=st.integers(0, 9), mib=st.sampled_from([20, 300, 900, 5000]))
    def resize(self, index, mib):
        job = self.pick(index)
        before, was_dead = job.payload.demand.request, job.group.is_dead
        if was_dead:
            return
        try:
            self.model.ask("resize", name=job.id, memory=mib * MIB)
            assert job.group.used <= job.group.limits.own == mib * MIB
        except (NoRoom, Invalid):
            assert job.payload.demand.request == before
        assert not job.group.is_dead

    @precondition(running)
    @rule(index=st.integers(0, 9))
    def finish(self, index):
        self.pick(index).finish()
        self.model.pass_time(0.01)

    @precondition(running)
    @rule(index=st.integers(0, 9))
    def lose_a_supervisor(self, index):
        job = self.pick(index)
        job.die()

    @rule(mib=st.sampled_from([0, 30, 400]))
    def the_pilot_uses(self, mib):
        self.model.backend.pilots_use = mib * MIB

    @rule(seconds=st.sampled_from([0.05, 1.1, 3]))
    def pass_time(self, seconds):
        self.model.pass_time(seconds)

    @rule()
    def replace_the_manager(self):
        self.model.replace_manager()

    @invariant()
    def the_books_balance(self):
        state = self.model.state
        assert (
            state.booked.memory
            == sum(p.demand.request for p in state.payloads.values())
            <= state.budget.share * state.policy.overbook
        )

    @invariant()
    def the_limits_in_force_are_the_derived_ones(self):
        state = self.model.state
        for each in state.payloads.values():
            assert each.group.limits == limits.derive(each.demand, state.policy, state.budget, each.life)

    def teardown(self):
        model = self.model
        model.pass_time(16)
        assert model.backend.pool_used() < model.state.budget.limit
        for payload in model.state.payloads.values():
            assert not payload.limits.is_frozen and payload.used < (payload.limits.brake or 2**62)
        model.ask("stop")
        model.pass_time(30)
        journal = {report["id"]: report for report in model.journal()}
        assert model.has_stopped and len(journal) == len(model.journal()) == len(model.supervisors)
        assert all(journal[each.id] == each.report for each in model.supervisors if each.is_open)
        for each in model.supervisors:
            assert journal[each.id]["outcome"] != "memory_limit" or each.group.own_ooms
        model.close()


TestLives = Lives.TestCase
TestLives.settings = settings(max_examples=60, stateful_step_count=30)
