"""How much payloads that share cores wait for each other."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilotcg.decide.crowding import Load

WANTS = st.lists(st.floats(0, 1), min_size=1, max_size=40)


@pytest.mark.parametrize(
    ("wants", "cores", "slowdown"), [([0.4, 0.4], 1, 1.16), ([1] * 6, 4, 1.5), ([4, 4], 8, 1), ([0, 0], 1, 1)]
)
def test_known_cases(wants, cores, slowdown):
    assert 1 / Load.of(wants).speed(cores) == pytest.approx(slowdown)


@given(WANTS)
def test_with_a_core_each_nobody_waits(wants):
    assert Load.of(wants).speed(len(wants)) == 1


@given(WANTS, st.integers(1, 16))
def test_they_never_get_more_than_there_is(wants, cores):
    speed = Load.of(wants).speed(cores)
    assert 0 < speed <= 1 + 1e-9 and speed * sum(wants) <= cores + 1e-9


def test_the_cores_that_there_really_are_follow_from_the_speed():
    assert Load.of([1] * 6).cores_for(0.5, 8) == pytest.approx(3, abs=0.1)
