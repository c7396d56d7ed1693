"""How much more than its allocation a pilot can take on now.

Memory is booked until the use that is to come would fill the pool. A running payload shows its level and its growth,
and those that have succeeded show how long payloads last. Whatever is not known yet counts in full. Cores are booked
until payloads would wait for them too long.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from pilotcg.base.units import format_duration
from pilotcg.decide.experience import SETTLING, Experience, Situation, Tenant
from pilotcg.policy.keys import AUTO, Policy

_USUAL_LIFETIME = 24 * 3600.0  # stands in for one that is not known
_FORESIGHT = 1 / 4  # of the pilot's life: for how long a payload's growth is taken to go on
_YOUNG = 0.1  # of a typical duration
# In typical durations: a time ahead, and an earlier one by which a payload must end to be left out of it.
_HORIZONS = ((0.1, 0.05), (0.25, 0.175), (0.45, 0.35), (0.7, 0.575), (1.0, 0.85))
_PRIORS_LEAD = 0.25  # how far a prior raises a factor before this pilot's own payloads have borne it out
_CORES_AT_A_TIME = 0.25
# These three were chosen with `scripts/bench traces`.
_DOUBT_OF_ENDINGS = 0.3
_MARGIN_AFTER_LOSS = 0.15  # of the pool
_CUSHION_WITH_PAUSING = 0.7
_FIXED = "fixed by the policy"


class Offer(NamedTuple):
    """What may be booked now, as multiples of the allocation."""

    memory: float
    cpus: float | None  # None: cores are not booked
    reason: str
    cpus_reason: str = _FIXED
    spare: float = math.inf  # the bytes that a payload which is booked in full may ask for


def fixed(policy: Policy) -> Offer:
    return Offer(policy.overbook, policy.overbook_cpus, _FIXED)


def for_fixed_slots(policy: Policy) -> Offer:
    """A fixed factor makes each slot larger. Nothing else can be done with slots that cannot change."""
    if policy.overbook != AUTO and policy.overbook_cpus == 1:
        return Offer(policy.overbook, None, _FIXED)
    reason = "the startd's slots are static, so pilotcg adds none and learns no factor"
    return Offer(policy.overbook or 1.0, None, f"{reason}. Use one partitionable slot")


def offer(policy: Policy, learnt: Experience, tenants: Sequence[Tenant], pilot: Situation) -> Offer:
    made = fixed(policy)
    if not policy.is_learning:
        return made
    outlook = _Outlook(policy, learnt, tenants, pilot)
    if policy.overbook == AUTO:
        factor, reason, spare = outlook.memory()
        made = made._replace(memory=factor, reason=reason, spare=spare)
    if policy.overbook_cpus == AUTO:
        factor, reason = outlook.cores()
        made = made._replace(cpus=factor, cpus_reason=reason)
    return made


class _Outlook:
    """Each payload is either `like_others`, which have lasted as long, or `on_its_own`, with the peak to expect."""

    def __init__(
        self, policy: Policy, learnt: Experience, tenants: Sequence[Tenant], pilot: Situation
    ) -> None:
        self._policy, self._learnt, self._tenants, self._pilot = policy, learnt, tenants, pilot
        self._durations = sorted(learnt.durations) if learnt.has_history else []
        self._typical = learnt.typical_seconds if self._durations else 0.0
        self._life = pilot.lifetime or _USUAL_LIFETIME
        self._settling = SETTLING * self._life
        self._young = min(self._settling, _YOUNG * self._typical or math.inf)
        self._has_strangers = False
        self._like_others: list[Tenant] = []
        self._on_its_own: list[tuple[Tenant, float]] = []
        oldest_known = max([self._young, *self._durations[-1:]])
        for tenant in tenants:
            self._has_strangers |= (is_stranger := learnt.is_stranger(tenant, pilot))
            if is_stranger or tenant.is_returning:
                self._on_its_own.append((tenant, tenant.request))
            elif tenant.age < oldest_known:
                self._like_others.append(tenant)
            else:
                self._on_its_own.append((tenant, self._peak_by_trend(tenant)))
        self._ratio, self._cpu_ratio = self._ratios_for_newcomers()
        self._lead = 1 + _PRIORS_LEAD * bool(policy.prior)

    def _peak_by_trend(self, tenant: Tenant) -> float:
        if tenant.is_climbing and not self._durations:
            return tenant.request
        foresight = _FORESIGHT * self._life if self._pilot.lifetime or not self._durations else 0
        return min(tenant.request, tenant.peak + tenant.growth * max(foresight, tenant.age))

    def _ratios_for_newcomers(self) -> tuple[float, float]:
        """The ratios of use to request, for memory and for cores.

        A prior weighs as much as a few minutes of a day-long pilot.
        """
        learnt, prior = self._learnt, self._policy.prior
        known = [(learnt.weight * learnt.has_history, learnt.ratio, learnt.cpu_ratio)]
        known += [(self._pilot.allocation * self._settling / 4, prior.memory, prior.cpus)] if prior else []
        for tenant, peak in self._on_its_own:
            if tenant.age >= self._young and not (prior and tenant.is_climbing):
                cpu_ratio = tenant.cpu_rate * (self._pilot.slowdown or 1) / tenant.cpus
                known.append((tenant.age * tenant.request, peak / tenant.request, cpu_ratio))
        if self._has_strangers or not (whole := sum(weight for weight, _, _ in known)):
            return 1.0, 1.0
        memory = sum(weight * ratio for weight, ratio, _ in known) / whole
        cpus = sum(weight * ratio for weight, _, ratio in known) / whole
        return min(1.0, max(0.01, memory)), max(0.01, cpus)

    def _outlasting(self, age: float) -> int:
        """How many known payloads lasted this long, plus one, since a payload may outlast them all."""
        return len(self._durations) - bisect.bisect(self._durations, age) + 1

    def _most_to_come(self) -> float:
        """The most that the running payloads are likely to use together, at any time."""
        # Any payload may jump towards its request, but few do so at once, so those risks add in quadrature.
        jumps = self._learnt.jump * math.hypot(*(max(0, t.request - t.used) for t in self._tenants))
        cushion = _CUSHION_WITH_PAUSING if self._pilot.can_pause else 1
        peers = [(tenant, self._outlasting(tenant.age)) for tenant in self._like_others]
        most = 0.0
        for ahead, gone_by in _HORIZONS if self._durations else _HORIZONS[:1]:
            total, variance = 0.0, jumps**2
            for tenant, now_alive in peers:
                if tenant.age < self._young:
                    use = max(tenant.used, self._ratio * tenant.request)
                else:
                    use = min(tenant.request, tenant.used + tenant.growth * ahead * self._typical)
                stays = self._outlasting(tenant.age + gone_by * self._typical) / now_alive
                total += stays * use
                variance += _DOUBT_OF_ENDINGS * stays * (1 - stays) * use**2
            most = max(most, total + cushion * math.sqrt(variance))
        return most + sum(max(peak, tenant.used) for tenant, peak in self._on_its_own)

    def memory(self) -> tuple[float, str, float]:
        """The factor, the reason for it, and the bytes to spare."""
        pilot, tenants = self._pilot, self._tenants
        caution = self._learnt.caution(pilot, sum(tenant.cpus for tenant in tenants))
        spare = pilot.limit * (1 - _MARGIN_AFTER_LOSS * caution) - self._most_to_come()
        fits = (sum(tenant.request for tenant in tenants) + spare / self._ratio) / pilot.allocation
        unused = sum(t.request - peak for t, peak in self._on_its_own if t.age >= self._settling)
        proven = self._lead + self._learnt.turnovers * bool(self._durations) + 2 * unused / pilot.allocation
        factor = max(1.0, min(self._policy.overbook_max, proven, fits))
        use = f"payloads peak at {self._ratio:.0%} of their requests"
        if caution > 0.1 and factor >= fits:
            return factor, f"{use}; backed off after evictions", spare
        if self._has_strangers:
            return factor, "payloads of a new kind are still growing, so they count in full", spare
        if self._ratio == 1 and not self._durations and factor == 1:
            return factor, self._why_nothing_is_known("stopped growing"), spare
        if factor < fits:
            is_at_most = factor == self._policy.overbook_max
            return factor, f"{use}; {'at pool.overbook_max' if is_at_most else 'rising as more do so'}", spare
        return factor, f"{use}; no more would be safe", spare

    def _why_nothing_is_known(self, proof: str) -> str:
        return f"learning: no payload has run for {format_duration(self._settling)} and {proof}, and too few have succeeded"

    def cores(self) -> tuple[float, str]:
        """The factor, and the reason for it."""
        policy, pilot, tenants = self._policy, self._pilot, self._tenants
        if (slowdown := pilot.slowdown) is None:
            return 1.0, "it cannot be measured here how long payloads wait for a core"
        usual = self._durations[-1:] or [(policy.prior and policy.prior.duration) or 0]
        longest = max([*usual, *(tenant.age for tenant in tenants), 1e-9])
        bound = max(1.0, min(policy.slowdown_max, pilot.time_left / longest))
        wanted = slowdown * sum(
            max(t.cpu_rate, self._cpu_ratio * t.cpus / slowdown) if t.age < self._young / 4 else t.cpu_rate
            for t in tenants
        )
        # If payloads wait much, what they get is all there is, also if others on the machine have taken the rest.
        is_crowded = slowdown > (1 + policy.slowdown_max) / 2
        got = sum(tenant.cpu_rate for tenant in tenants)
        there_is = min(pilot.cpus, got if is_crowded else max(got, pilot.cpus / slowdown))
        fits = (sum(t.cpus for t in tenants) + (there_is * bound - wanted) / self._cpu_ratio) / pilot.cpus
        settled = sum(t.cpus for t in tenants if t.age >= self._settling)
        proven = self._lead + self._learnt.core_turnovers * bool(self._durations) + settled / pilot.cpus
        # It shows only after a while whether newcomers have to wait, so they come a few at a time.
        measured = sum(t.cpus for t in tenants if t.age >= self._young / 4)
        paced = max(1, measured / pilot.cpus) + max(_CORES_AT_A_TIME, 1 / pilot.cpus)
        factor = max(1.0, min(policy.overbook_cpus_max, proven, paced, fits))
        use = f"payloads keep {self._cpu_ratio:.0%} of their cores busy"
        if proven == 1:
            return factor, self._why_nothing_is_known("shown its use")
        if factor < fits:
            is_at_most = factor == policy.overbook_cpus_max
            return factor, f"{use}; {'at pool.overbook_cpus_max' if is_at_most else 'rising as more do so'}"
        if bound < policy.slowdown_max:
            return factor, f"{use}; slower ones might not finish before the pilot ends"
        return factor, f"{use}, and take {slowdown:.2f} times as long; pool.slowdown_max allows no more"
