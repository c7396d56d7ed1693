"""How much memory the pool gets, and who is let in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from pilotcg.base.units import GIB, MIB, format_size
from pilotcg.decide.thrashing import Strain
from pilotcg.policy.keys import Policy

PAGE = 64 * 1024  # a multiple of every page size, so that a limit reads back as it was written
STEP = 4 * MIB  # measured figures move in steps, so that limits are not rewritten at every look
BASE_RESERVE = 48 * MIB
PRIVATE_RESERVE = 48 * MIB
SUPERVISOR_COST = 6 * MIB
SMALLEST_POOL = 8 * MIB
_NOTABLE_LEFTOVERS = 0.05  # of the limit. Less is not worth turning away a job that asks for the whole pilot.


@attrs.frozen
class Neighbour:
    """Another pilot's pool in the same slot."""

    claim: int
    backstop: int


@attrs.frozen
class Surroundings:
    ceiling: int  # the tightest limit above the pool, or the host's RAM
    host_total: int
    host_available: int
    pool_used: int = 0
    pilots_use: int = 0  # in the slot, outside every pool
    others_use: int = 0  # under the ceiling, outside every pool
    neighbours: tuple[Neighbour, ...] = ()
    strain: Strain = attrs.field(factory=Strain)
    braked_use: int = 0  # the part of `others_use` that is under the pilot's brake


@attrs.frozen
class Budget:
    allocation: int
    reserve: int
    backstop: int
    limit: int
    host_is_short: bool = False
    waits_for_neighbour: bool = False
    pilot_has_outgrown: bool = False  # the reserve is above its floor, because of what the pilot uses
    leftovers: int = 0  # what ended payloads left in the pool, if that is enough to matter
    is_usable: bool = True
    # The allocation, or less beside a neighbour.
    share: int = attrs.Factory(lambda self: self.allocation, takes_self=True)

    @property
    def attainable(self) -> int:
        """The most that one payload can have."""
        return max(0, self.limit - self.leftovers)

    @property
    def usable_share(self) -> int:
        """What the factors multiply. Each byte that ended payloads left takes its part of the share."""
        return self.share - self.leftovers * self.share // self.allocation

    @property
    def high_during_grace(self) -> int:
        """Where the pool's brake sits while a victim has its grace."""
        return whole_pages((self.limit + self.backstop) / 2)


def whole_pages(size: float) -> int:
    return int(size) // PAGE * PAGE


def _steps_above(size: float) -> int:
    return math.ceil(size / STEP) * STEP


def _brake_gap(backstop: int, payloads: int) -> float:
    """The kernel slows a cgroup more the further it is past its brake. This gap gives the time to choose a victim."""
    return max(min(0.06 * backstop, 24 * MIB), 0.035 * backstop if payloads > 1 else 0)


def margin_for(share: int, pilots_use: int) -> int:
    """Kept free beside what the pilot uses: half for it to grow into, and half for it to overshoot its brake."""
    return max(min(32 * MIB, share // 16), pilots_use // 16)


def pilots_loan(unused_by_pool: int, pilots_use: int, pilots_cache: int) -> int:
    """How much of the pool's idle memory the pilot may borrow, so that its page cache can keep doubling."""
    return max(0, min(unused_by_pool * 3 // 4, pilots_use + 2 * pilots_cache))


def pilots_brake(around: Surroundings, promised: int, loan: int) -> int:
    """The pilot's memory.high. All figures must come from one survey, or the pilot's growth would look like free memory."""
    margin = margin_for(around.ceiling, around.pilots_use)
    firm = around.ceiling - max(0, around.others_use - around.braked_use) - promised - margin // 2
    return max(margin // 2, (firm + loan) >> 20 << 20)


def claim_for(policy: Policy, allocation: int) -> int:
    return int(allocation * policy.burst)


def private_claim(policy: Policy, request: int) -> int:
    """How much of the slot a private manager needs, so that its one payload can have its whole limit."""
    return _steps_above(request * policy.headroom / 0.9 + SMALLEST_POOL + PRIVATE_RESERVE)


def fair_share(total: int, claim: int, other_claims: Sequence[int]) -> int:
    """Max-min fairness: small claims are met in full, and the large ones split the rest evenly."""
    others = sorted(other_claims)
    while others and others[0] < min(claim, total // (len(others) + 1)):
        total -= others.pop(0)
    return min(claim, total // (len(others) + 1))


def planned_reserve(policy: Policy, share: int, supervisors: int) -> int:
    """The reserve's floor. It is all that there is where the pilot's use cannot be measured."""
    for_supervisors = SUPERVISOR_COST * 4 * math.ceil(max(supervisors, 1) / 4)
    if policy.reserve is not None:
        return policy.reserve + SUPERVISOR_COST * supervisors
    return min(BASE_RESERVE + min(max(0, share - 2 * GIB) // 100, GIB) + for_supervisors, share // 4)


def draw_up(
    policy: Policy,
    allocation: int,
    claim: int,
    around: Surroundings,
    supervisors: int,
    *,
    private: bool = False,
    leftovers: int = 0,
) -> Budget:
    """`supervisors` counts the running payloads. Those that wait cost only what they are measured to use."""
    other_claims = [neighbour.claim for neighbour in around.neighbours]
    share = fair_share(around.ceiling, claim, other_claims)
    # A pilot books from its own share of the slot, or two pilots would each book all of it.
    own_part = min(allocation, share) if other_claims else allocation
    floor = min(PRIVATE_RESERVE, share // 4) if private else planned_reserve(policy, share, supervisors)
    reserve = floor
    margin = margin_for(share, around.pilots_use)
    if not private:  # a pilot that outgrows its reserve takes the difference from its pool
        all_shares = min(around.ceiling, claim + sum(other_claims))
        reserve = max(reserve, _steps_above(around.pilots_use * share / max(all_shares, 1) + margin))

    # The allocation is the pilot's for as long as the host has it. What it borrows goes back much sooner.
    on_the_host = around.pool_used + reserve + around.host_available
    for_the_allocation = on_the_host - min(max(64 * MIB, around.host_total // 100), GIB)
    for_borrowing = on_the_host - max(256 * MIB, around.host_total // 10)
    host_gives = max(min(max(allocation, claim * private), for_the_allocation), for_borrowing) // STEP * STEP
    host_is_short = host_gives < share - STEP
    share = max(0, host_gives) if host_is_short else share

    under_ceiling = around.ceiling - _steps_above(around.others_use + margin)
    deserved = min(share - reserve, under_ceiling)
    # A neighbour that started first still holds more than its share, until its manager shrinks it.
    free = under_ceiling - sum(neighbour.backstop for neighbour in around.neighbours)
    backstop = whole_pages(max(0, min(deserved, free)))
    limit = whole_pages(backstop - _brake_gap(backstop, supervisors))
    return Budget(
        allocation=allocation,
        share=own_part,
        reserve=reserve,
        backstop=backstop,
        limit=limit,
        pilot_has_outgrown=reserve > floor,
        leftovers=_steps_above(leftovers) if leftovers > _NOTABLE_LEFTOVERS * limit else 0,
        is_usable=private or limit - leftovers >= min(own_part, share) // 8,
        host_is_short=host_is_short,
        waits_for_neighbour=free < deserved - 2 * STEP,
    )


def largest_request(policy: Policy, budget: Budget) -> int:
    """The largest request that is ever admitted. It ignores a learnt factor, which may fall again."""
    most = int(budget.share * policy.sure_overbook)
    return min(most, policy.memory_max or most)


def why_never(policy: Policy, budget: Budget, request: int) -> str | None:
    """Why waiting would not help this request."""
    if request <= (largest := largest_request(policy, budget)):
        return None
    bound = (
        "the policy's payload.memory_max" if largest == policy.memory_max else "all that this pilot can book"
    )
    return f"{format_size(request)} is more than {bound}, {format_size(largest)}. Ask for less"


def why_past_the_most(policy: Policy, budget: Budget, booked: int, request: int) -> str | None:
    most = int(budget.share * policy.most_overbook)
    if booked + request <= most + MIB:  # a startd counts in whole MiB
        return None
    return f"there is no room for {format_size(request)}: the site lets this pilot book {format_size(most)}"
