"""A kind's habits, and the prior that carries them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB

from pilotcg.decide import kinds
from pilotcg.decide.experience import Experience
from pilotcg.decide.kinds import Course, Habits
from pilotcg.errors import Invalid
from pilotcg.policy import file as policy_file
from pilotcg.policy.keys import Policy
from pilotcg.policy.prior import Prior

JUMP = [(10, 20), (50, 60), (80, 60), (90, 144), (100, 160)]
TEXT = "40 0.50; 90 100 110; 1 1 1 1 1 1 1 1 9 9; 0 0 0 0 0 0 0 0 2 0"


def flat(seconds, mib, busy=1.0):
    return Habits.of_one(seconds, busy * seconds, [(0, mib * MIB)], mib * MIB)


def read(text):
    return Policy.of(policy_file.parse(f"pool:\n  prior: {text}\n".encode(), "file")).prior


def test_a_profile_is_read_between_its_points_and_growth_is_that_of_the_peak():
    assert [kinds.peak_until(JUMP, age) for age in (0, 5, 30, 95)] == [0, 10, 40, 152]
    sawtooth = [(age, 100 if age % 2 else 10) for age in range(1, 21)]
    assert (kinds.growth_at(sawtooth, 20), kinds.growth_at([(20, 100)], 8)) == (0, 5)


def test_a_batch_jobs_kind_is_the_same_by_its_request_and_by_its_slot():
    assert kinds.kind_of("ann", 2000 * MIB, 1) == kinds.kind_of("ann", 2048 * MIB, 1.0) == "ann/2048/1/"
    assert kinds.size_of(kinds.kind_of(None, 100 * MIB, 0.5, "a/b")) == (100 * MIB, 0.5)


def test_a_payload_weighs_as_much_as_the_time_that_it_took():
    habits = Habits.of_all([flat(100, 10, 0.2), flat(300, 50, 1.0)])
    assert (habits.levels[-1] / MIB, habits.busy, habits.finished) == (40, pytest.approx(0.8), 2)


@given(st.lists(st.tuples(st.floats(0.01, 1e5), st.integers(1, 4000)), min_size=1, max_size=40))
def test_fewer_run_as_they_age_and_none_is_expected_above_the_largest(payloads):
    habits = Habits.of_all(flat(*each) for each in payloads)
    course = Course(Habits.from_text(habits.as_text()))
    stages = [course.at(course.longest * step / 20) for step in range(25)]
    assert all(1.001 > a.alive >= b.alive > 0 for a, b in zip(stages, stages[1:]))
    assert max(stage.level for stage in stages) <= (max(mib for _, mib in payloads) + 1.01) * MIB


def test_a_prior_is_read_with_kinds_and_without():
    assert read("{memory: 0.45, cpus: 0.9, duration: 8h}") == Prior(0.45, 0.9, 8 * 3600)
    prior = read(f"{{memory: 0.5, cpus: 1, kinds: ['ann/128/1/ = {TEXT}']}}")
    learnt = Experience(prior)
    assert learnt.known("ann/128/1/task").course.habits.levels[-1] == 9 * MIB and not learnt.known(
        "bob/128/1/"
    )
    assert Experience(Prior(0.25, 0.5, 60)).known("bob/128/2/").course.habits[1:4:2] == (1, [32 * MIB] * 10)


@pytest.mark.parametrize(
    "text",
    [
        "0.5",
        "{memory: 0.5}",
        "{memory: 45, cpus: 1}",
        "{memory: 0.5, cpus: 1, size: 2}",
        "{memory: 0.5, cpus: 1, kinds: [ann]}",
        f"{{memory: 0.5, cpus: 1, kinds: ['ann/128/0/ = {TEXT}']}}",
        f"{{memory: 0.5, cpus: 1, kinds: ['ann/128/1/ = {TEXT} 4']}}",
    ],
)
def test_a_bad_prior_is_refused_with_its_line(text):
    with pytest.raises(Invalid, match=r"line 2: pool\.prior"):
        read(text)


def test_a_kind_that_turns_out_far_larger_starts_afresh():
    learnt = Experience(None)
    for one in [flat(10, 10)] * 20 + [flat(10, 100)]:
        learnt.note_success("a", one, 0)
    assert learnt.known("a").course.habits == flat(10, 100)


def test_a_run_of_short_payloads_does_not_hide_that_their_kind_has_long_ones():
    habits = Habits.of_all([flat(60, 1)] * 30 + [flat(36000, 1)] * 3)
    learnt = Experience(Prior(1, 1, None, {"a": habits.as_text()}))
    for _ in range(50):
        learnt.note_success("a", flat(60, 1), 0)
    assert learnt.known("a").seconds > 30000


def test_a_first_payload_that_is_far_shorter_than_any_in_the_prior_does_not_bear_it_out():
    for seconds, is_borne_out in ((80, True), (20, False)):
        learnt = Experience(Prior(1, 1, None, {"a": TEXT}))
        learnt.note_success("a", flat(seconds, 1), 0)
        assert learnt.has_borne_out_prior == is_borne_out


def test_a_prior_without_kinds_says_nothing_against_short_payloads():
    learnt = Experience(Prior(0.5, 1, 36000))
    for _ in range(50):
        learnt.note_success("ann/128/1/", flat(60, 1), 0)
    assert (learnt.known("ann/128/1/").seconds, learnt.has_borne_out_prior) == (60, True)
