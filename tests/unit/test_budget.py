from hypothesis import given
from hypothesis import strategies as st
from support import MIB

from pilotcg.decide import budget, limits, shares
from pilotcg.decide.budget import Neighbour, Surroundings
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life
from pilotcg.policy.keys import Policy

HOST = 2**44
sizes = st.integers(64, 2**20).map(lambda mib: mib * MIB)
factors = st.floats(1, 4)


def drawn(allocation, ceiling=HOST, policy=Policy(), supervisors=0, available=HOST, **around):  # noqa: B008
    surroundings = Surroundings(ceiling, HOST, available, **around)
    return budget.draw_up(policy, allocation, budget.claim_for(policy, allocation), surroundings, supervisors)


@given(sizes, sizes, factors, factors, st.integers(0, 500), st.floats(0, 0.9))
def test_the_pool_always_runs_out_first(allocation, ceiling, overbook, burst, supervisors, pilots_share):
    pilots_use = int(min(allocation, ceiling) * pilots_share)
    policy = Policy(overbook=overbook, burst=burst)
    result = drawn(allocation, ceiling, policy, supervisors, pilots_use=pilots_use, others_use=pilots_use)
    assert result.backstop <= max(0, min(ceiling, allocation * burst) - result.reserve)
    assert result.backstop + pilots_use < ceiling and result.reserve > pilots_use
    if result.backstop > 8 * MIB:
        assert 0.90 * result.backstop <= result.limit < result.high_during_grace and (
            supervisors < 2 or result.limit <= 0.965 * result.backstop
        )


@given(sizes, st.integers(0, 5000))
def test_the_automatic_reserve_is_at_most_a_quarter(allocation, supervisors):
    assert 0 < drawn(allocation, supervisors=supervisors).reserve <= allocation // 4


@given(sizes, st.lists(sizes, min_size=1, max_size=6))
def test_pilots_in_one_slot_never_hold_more_than_it_has(ceiling, claims):
    backstops = [0] * len(claims)
    for _ in range(3):
        for index, claim in enumerate(claims):
            others = tuple(Neighbour(c, b) for i, (c, b) in enumerate(zip(claims, backstops)) if i != index)
            backstops[index] = drawn(claim, ceiling, neighbours=others).backstop
            assert sum(backstops) < ceiling
    assert ceiling < 256 * MIB or all(backstops)


def test_a_quiet_pilot_leaves_its_payloads_nearly_everything():
    assert (
        drawn(2000 * MIB, 2000 * MIB, supervisors=1, pilots_use=36 * MIB, others_use=36 * MIB).limit
        >= 1900 * MIB
    )
    assert drawn(16_000 * MIB, 16_000 * MIB, supervisors=8, pilots_use=99 * MIB).limit >= 15_200 * MIB


def test_a_small_claim_is_met_in_full():
    assert (budget.fair_share(1000, 100, [1000]), budget.fair_share(1000, 1000, [100])) == (100, 900)
    assert budget.fair_share(900, 900, [900, 900]) == 300


def test_burst_falls_back_to_the_allocation_when_the_host_is_short():
    plain, policy = drawn(4096 * MIB), Policy(burst=2)
    assert drawn(4096 * MIB, policy=policy).backstop > 7500 * MIB
    short = drawn(4096 * MIB, policy=policy, available=0, pool_used=6000 * MIB)
    assert short.host_is_short and plain.backstop - 100 * MIB < short.backstop <= plain.backstop


@given(sizes, factors)
def test_a_private_manager_leaves_its_payload_the_whole_limit(request, headroom):
    policy = Policy(headroom=headroom)
    result = budget.draw_up(
        policy, HOST, budget.private_claim(policy, request), Surroundings(HOST, HOST, HOST), 1, private=True
    )
    assert limits.derive(
        Demand(name="", request=request), policy, result, Life(0)
    ).usable == budget.whole_pages(request * headroom)


def test_weights_are_scaled_into_the_kernels_range():
    assert [shares.weight_for(cpus, 8) for cpus in (0.001, 1, 8, 500)] == [1, 100, 800, 10_000]
    assert [shares.weight_for(cpus, 128) for cpus in (1, 64, 128)] == [78, 5000, 10_000]


def test_two_pilots_that_each_claim_the_slot_book_half_of_it():
    slot = 1024 * MIB
    result = drawn(slot, slot, Policy(overbook=1.5), neighbours=(Neighbour(slot, 0),))
    assert result.share == 512 * MIB
