"""How much more than its allocation a pilot can take on, learnt from its own payloads.

What counts is the use that is to come: each payload's present use, or for a young one what its elders
suggest. Requests are booked until that would fill the pool, less a cushion. All times are in units of
a typical payload's duration, so that jobs of seconds and of days are treated alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from pilotcg.policy.keys import AUTO, Policy

# These were tuned with `scripts/bench traces`.
_ENOUGH_FINISHED = 3
YOUNG = 0.1  # of a typical duration
_MEMORY = 3.0  # typical durations, over which the ratios of use to request are averaged
# A factor rises by this much in a typical duration, because the first to finish are the smallest.
_SLOW_START = 1.0
_TOLERATED_LOSS = 0.005
_FIRST_MARGIN, _WIDEST_MARGIN = 0.1, 0.25  # of the pool
# Any payload may jump towards its request, but few do so at once, so those risks add in quadrature.
_JUMPS = 0.33
_CUSHION_WITH_PAUSING = 0.7
_CROWDED_CPUS = 0.5  # the share of the time in which some task waits for a core


class Tenant(NamedTuple):
    """A running payload."""

    request: int
    used: int
    age: float
    cpus: float
    cpu_rate: float  # the cores that it has been using lately
    is_returning: bool = False  # it was evicted before


class Capacity(NamedTuple):
    allocation: int
    limit: int
    cpus: float
    can_pause: bool = False
    cpu_pressure: float = 0.0


class Offer(NamedTuple):
    """What may be booked now, as multiples of the allocation."""

    memory: float
    cpus: float | None  # None: cores are not booked
    reason: str
    spare: float = math.inf  # the bytes that a payload which is booked in full may ask for


def for_fixed_slots(policy: Policy) -> Offer:
    """A fixed factor makes each slot larger. Nothing else can be done with slots that cannot change."""
    if policy.overbook != AUTO and policy.overbook_cpus == 1:
        return Offer(policy.overbook, None, "fixed by the policy")
    reason = "the startd's slots are static, so pilotcg adds none and learns no factor"
    return Offer(policy.overbook or 1.0, None, f"{reason}. Use one partitionable slot")


@attrs.define
class Learner:
    finished: int = 0
    typical_seconds: float = 0.0
    experience: float = 0.0  # typical durations since enough had finished
    ratio: float = 1.0  # of use to request
    cpu_ratio: float = 1.0
    margin: float = _FIRST_MARGIN  # widened by lost work, and narrowed by finished work

    def observe(self, seconds: float, tenants: Sequence[Tenant]) -> None:
        """`seconds` have passed with these running."""
        elders = [tenant for tenant in tenants if tenant.age >= YOUNG * self.typical_seconds]
        if self.finished < _ENOUGH_FINISHED or not elders or seconds <= 0:
            return
        elapsed = seconds / self.typical_seconds
        self.experience += elapsed
        weight = min(1.0, elapsed / min(self.experience, _MEMORY))
        self.ratio += weight * (sum(t.used for t in elders) / sum(t.request for t in elders) - self.ratio)
        cpu_ratio = sum(t.cpu_rate for t in elders) / sum(t.cpus for t in elders)
        self.cpu_ratio += weight * (cpu_ratio - self.cpu_ratio)

    def note_finished(self, seconds: float, share_of_pool: float) -> None:
        """`share_of_pool` is its part of the cores that were booked."""
        self.finished += 1
        self.typical_seconds += (max(seconds, 0.001) - self.typical_seconds) / min(self.finished, 200)
        self._steer(-_TOLERATED_LOSS * seconds * share_of_pool)

    def note_evicted(self, seconds: float, share_of_pool: float) -> None:
        self._steer(seconds * share_of_pool)

    def _steer(self, pool_seconds_lost: float) -> None:
        if self.typical_seconds:
            wanted = self.margin + pool_seconds_lost / self.typical_seconds
            self.margin = min(_WIDEST_MARGIN, max(0.0, wanted))

    def offer(self, policy: Policy, tenants: Sequence[Tenant], capacity: Capacity) -> Offer:
        cpus = policy.overbook_cpus or self._cpu_factor(policy, tenants, capacity)
        if policy.overbook != AUTO:
            return Offer(policy.overbook, cpus, "fixed by the policy")
        ratio, young = min(1.0, max(0.01, self.ratio)), YOUNG * self.typical_seconds
        expected = sum(
            t.request if t.is_returning else max(t.used, ratio * t.request) if t.age < young else t.used
            for t in tenants
        )
        jumps = math.hypot(*(max(0, t.request - t.used) for t in tenants))
        cushion = self.margin * capacity.limit + _JUMPS * jumps
        spare = capacity.limit - expected - cushion * (_CUSHION_WITH_PAUSING if capacity.can_pause else 1)
        fits = (sum(tenant.request for tenant in tenants) + spare / ratio) / capacity.allocation
        factor = max(1.0, min(policy.overbook_max, self._ceiling, fits))
        return Offer(factor, cpus, self._reason(factor, fits, policy), spare)

    @property
    def _ceiling(self) -> float:
        return 1 + _SLOW_START * self.experience

    def _reason(self, factor: float, fits: float, policy: Policy) -> str:
        if self.finished < _ENOUGH_FINISHED:
            return f"learning: {self.finished} of the first {_ENOUGH_FINISHED} payloads have finished"
        if factor < fits:
            bound = "at the policy's most" if factor == policy.overbook_max else "still rising slowly"
        else:
            bound = "backed off after evictions" if self.margin > _FIRST_MARGIN else "no more would be safe"
        return f"payloads use {self.ratio:.0%} of their requests; {bound}"

    def _cpu_factor(self, policy: Policy, tenants: Sequence[Tenant], capacity: Capacity) -> float:
        young, booked = YOUNG * self.typical_seconds, sum(tenant.cpus for tenant in tenants)
        busy = sum(max(t.cpu_rate, self.cpu_ratio * t.cpus) if t.age < young else t.cpu_rate for t in tenants)
        # Payloads that wait for cores are not idle, even if others on the machine have taken those cores.
        idle = 0.0 if capacity.cpu_pressure > _CROWDED_CPUS else capacity.cpus - busy
        fits = (booked + idle / max(self.cpu_ratio, 0.01) + 0.5) / capacity.cpus
        return max(1.0, min(policy.overbook_cpus_max, self._ceiling, fits))
