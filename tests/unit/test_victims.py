from hypothesis import given
from hypothesis import strategies as st

from pilotcg.decide import victims
from pilotcg.decide.victims import Candidate

rows = st.tuples(st.integers(-2, 2), st.integers(1, 100), st.integers(0, 150))
pools = st.lists(rows, max_size=12).map(
    lambda rs: [Candidate(str(i), *row, started=i) for i, row in enumerate(rs)]
)


def total(candidates):
    return sum(candidate.used for candidate in candidates)


def test_the_stated_order():
    pool = [
        Candidate("important", priority=1, request=10, used=99, started=5),
        Candidate("oldest", priority=0, request=50, used=40, started=0),
        Candidate("newest", priority=0, request=50, used=40, started=9),
        Candidate("over its request", priority=0, request=10, used=20, started=1),
        Candidate("expendable", priority=-1, request=50, used=1, started=2),
    ]
    order = [candidate.id for candidate in victims.in_eviction_order(pool)]
    assert order == ["expendable", "over its request", "newest", "oldest", "important"]
    assert [victim.id for victim in victims.choose(pool, 10)] == ["over its request"]


@given(pools, st.integers(1, 400))
def test_enough_is_freed_and_nobody_could_be_spared(pool, needed):
    chosen = victims.choose(pool, needed)
    assert total(chosen) >= min(needed, total(pool))
    assert all(total(chosen) - victim.used < needed and victim.used for victim in chosen)


@given(pools, st.integers(1, 400))
def test_nobody_dies_while_those_ahead_of_it_would_do(pool, needed):
    order = victims.in_eviction_order(pool)
    for victim in victims.choose(pool, needed):
        assert total(order[: order.index(victim)]) < needed


@given(pools, st.sampled_from([-500, 0, 800, 999]))
def test_scores_follow_the_order_and_stay_above_the_pilot(pool, floor):
    scores = victims.scores(pool, floor)
    order = victims.in_eviction_order(pool)
    assert all(max(floor, 0) < score <= 1000 for score in scores.values())
    for first, second in zip(order, order[1:]):
        must_differ = first.standing != second.standing and floor < 999
        assert scores[first.id] >= scores[second.id] + must_differ


def test_a_small_victim_is_passed_over_when_growth_would_take_its_memory_at_once():
    large, small = Candidate("large", 0, 200, 123, started=1), Candidate("small", 0, 200, 33, started=2)

    def chosen(growth, other=large):
        grower = Candidate("grower", 0, 500, 300, started=0, growth=growth)
        return [victim.id for victim in victims.choose_allowing_for_growth([grower, other, small], 5)]

    assert [chosen(0), chosen(80), chosen(250)] == [["small"], ["large"], ["small"]]
    assert chosen(80, Candidate("more valuable", 1, 200, 123, started=1)) == ["small"]
