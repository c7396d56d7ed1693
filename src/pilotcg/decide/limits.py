"""A payload's limits. They are never stored: they follow from its demand, the policy, the budget and its life."""

from __future__ import annotations

import attrs

from pilotcg.base.units import MIB
from pilotcg.decide import warnings
from pilotcg.decide.budget import PAGE, Budget, whole_pages
from pilotcg.decide.demand import Demand
from pilotcg.decide.life import Life, State
from pilotcg.policy.keys import Policy, file_value

_VICTIMS_ALLOWANCE = 16 * MIB
_SIDE_TASK_MEMORY = (32 * MIB, 256 * MIB)
_WAKING_MEMORY = 24 * MIB
_EXTRAS_WEIGHT_DIVISOR = 100
_SECONDS_TO_HEAR = 0.1


@attrs.frozen(kw_only=True)
class Limits:
    own: int | None  # using more than this is the payload's fault
    usable: int  # what it can really have: no more than the pool, or the payload that it runs inside
    weight: int | None  # None: it is left as it is
    relative_weight: float = 1.0
    is_lifted: bool = False  # it gets the highest weight, to save its work and to die with
    swap: int | None
    oom_group: bool
    pids: int | None
    files: tuple[tuple[str, str], ...] = ()  # the admin's, for every payload
    brake: int | None = None
    is_paused: bool = False  # it, or the payload that it runs inside, is paused, so its swap is open
    is_swapped_out: bool = False
    # Where the kernel kills. If that is above `own`, a brake holds it at `own`, and the backend kills it there.
    backstop: int | None = None
    is_frozen: bool = False
    # Where no brake holds a payload that was just warned, it may pass its limit a little until the
    # first of these times, and by any amount until the second.
    reprieve: tuple[float, float] = (0.0, 0.0)

    @property
    def shown(self) -> int | None:
        """The limit in its report and its status."""
        return self.own and self.usable


def unlimited(usable: int) -> Limits:
    return Limits(own=None, usable=usable, weight=None, swap=None, oom_group=False, pids=None)


def own_limit(policy: Policy, demand: Demand) -> int | None:
    if demand.users_limit is not None:
        return demand.users_limit or None
    headroom = demand.headroom or policy.headroom
    requested = demand.request * headroom if policy.strict and not demand.is_soft else None
    bounds = [bound for bound in (requested, policy.memory_max) if bound]
    return max(PAGE, whole_pages(min(bounds))) if bounds else None


def derive(
    demand: Demand,
    policy: Policy,
    budget: Budget,
    life: Life,
    parent: Limits | None = None,
    *,
    kill_first: bool = False,
) -> Limits:
    """`kill_first` is for sites that mark the whole pilot when the kernel kills anything in it."""
    own = own_limit(policy, demand)
    room = parent.usable if parent else max(PAGE, budget.attainable)
    usable = min(own or room, room)
    reprieve = (0.0, 0.0)
    if life.warned_at is not None:
        spans = min(policy.grace, warnings.SHORTEST_GRACE), min(policy.grace, _SECONDS_TO_HEAR)
        reprieve = life.warned_at + spans[0], life.warned_at + spans[1]
    limits = Limits(
        own=own,
        usable=usable,
        backstop=_backstop(own) if own and kill_first else own,
        weight=max(1, demand.weight // _EXTRAS_WEIGHT_DIVISOR) if demand.is_extra else demand.weight,
        relative_weight=demand.relative_weight,
        is_lifted=life.is_ending or life.state in (State.WARNED, State.DOOMED),
        swap=whole_pages(policy.swap_max),
        oom_group=policy.oom_group,
        pids=policy.pids_max,
        files=tuple((file, file_value(file, text, demand.cpus)) for file, text in policy.files),
        brake=_brake(policy, budget, life, usable) if demand.wants_warning else None,
        is_frozen=life.hook_until is not None,
        reprieve=reprieve,
    )
    if parent and parent.is_paused:
        return attrs.evolve(limits, swap=parent.swap, is_paused=True)
    if life.paused_at is None:
        return limits
    # While it is awake it pages through a small part of the pool, so that it displaces nobody.
    is_asleep = life.state is State.PAUSED and not life.is_awake
    swap = whole_pages(policy.swap_max + max(usable, life.size_when_paused)) + _WAKING_MEMORY
    brake = None if is_asleep or life.is_ending else _WAKING_MEMORY + whole_pages(life.size_when_paused / 64)
    is_frozen = is_asleep or limits.is_frozen
    return attrs.evolve(
        limits, swap=swap, brake=brake, is_frozen=is_frozen, is_paused=True, is_swapped_out=is_asleep
    )


def _backstop(own: int) -> int:
    """Far enough above the brake for that to bite."""
    return own + whole_pages(max(6 * MIB, own * 0.06))


def _brake(policy: Policy, budget: Budget, life: Life, usable: int) -> int | None:
    if life.state is not State.DOOMED:
        return warnings.brake_for(life.state, usable, life.warn_at or policy.warn_at)
    # A victim has its grace under its own brake, because the pool's would slow every other payload too.
    allowance = min(_VICTIMS_ALLOWANCE, (budget.high_during_grace - budget.limit) // 2)
    return whole_pages(life.use_when_doomed + allowance) or None


def for_side_task(payloads: Limits, budget: Budget, life: Life) -> Limits:
    """A hook or a salvage runs in the pool, under a limit, so that it cannot spend the pilot's reserve."""
    least, most = _SIDE_TASK_MEMORY
    room = budget.backstop - budget.limit
    if life.state is State.ENDED:  # the payload's memory is free and still booked, and a copy may go to tmpfs
        room = max(room, payloads.usable)
    limit = whole_pages(max(least, min(most, room)))
    backstop = limit if payloads.backstop == payloads.own else _backstop(limit)
    unheld = attrs.evolve(payloads, is_swapped_out=False, brake=None, is_frozen=False, reprieve=(0.0, 0.0))
    return attrs.evolve(unheld, own=limit, usable=limit, backstop=backstop)
