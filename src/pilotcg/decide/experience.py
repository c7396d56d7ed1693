"""What a pilot has learnt from its payloads. Times are shares of a life, so seconds and days are treated alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

SETTLING = 1 / 48  # of the pilot's life: a younger payload may not have begun its real work
RECENT = 1 / 4  # the part of a payload's age over which its growth is measured
_ENOUGH_FINISHED = 3
_REMEMBERED = 128
_TOLERATED_LOSS = 0.01
_LEAST_JUMP = 0.15

Profile = Sequence[tuple[float, float]]  # ages, and the use at each


def peak_until(profile: Profile, age: float) -> float:
    peak, then, use = 0.0, 0.0, 0.0
    for later, later_use in profile:
        if later > age:
            return max(peak, use + (later_use - use) * (age - then) / (later - then))
        then, use = later, later_use
        peak = max(peak, use)
    return peak


def growth_at(profile: Profile, age: float) -> float:
    """Bytes a second. It is the peak's growth, so that use which only rises and falls has none."""
    return (peak_until(profile, age) - peak_until(profile, age * (1 - RECENT))) / (age * RECENT or 1)


class Tenant(NamedTuple):
    """A running payload."""

    request: int
    used: int
    peak: float
    growth: float
    age: float
    cpus: float
    cpu_rate: float  # the cores that it has been using lately
    is_returning: bool = False  # it was evicted before

    @property
    def is_climbing(self) -> bool:
        """The ratio here is 1 for a payload that has grown evenly since its start, and 0 for one that has settled."""
        return self.growth * self.age > 0.4 * self.peak


class Situation(NamedTuple):
    """The pilot, as it is now."""

    allocation: int
    limit: int
    cpus: float
    age: float = 0.0
    lifetime: float | None = None
    time_left: float = math.inf
    can_pause: bool = False
    slowdown: float | None = 1.0  # how many times as long payloads now take, because they wait for cores


@attrs.define
class Experience:
    """Only payloads that succeed teach anything here, and each by the time and memory that it took."""

    durations: list[float] = attrs.field(factory=list)  # of the latest payloads
    weight: float = 0.0  # of the means below, in bytes requested times seconds
    ratio: float = 1.0  # of the peak to the request
    cpu_ratio: float = 1.0
    squared_jumps: float = 0.0  # growth that its first half did not foretell, as a share of the request
    squared_gaps: float = 0.0  # the room that it had for such a jump
    settling: float = 0.0  # the latest age at which one came near its peak
    turnovers: float = 0.0  # how many times the allocation has been filled with payloads that succeeded
    core_turnovers: float = 0.0
    last_start: float = 0.0  # of any that has succeeded, as an age of the pilot
    last_finish: float = 0.0
    core_seconds_done: float = 0.0
    core_seconds_lost: float = 0.0

    @property
    def has_history(self) -> bool:
        return len(self.durations) >= _ENOUGH_FINISHED

    @property
    def typical_seconds(self) -> float:
        return sum(self.durations) / len(self.durations) if self.durations else 0.0

    @property
    def jump(self) -> float:
        """The part of its unused request that a payload may take without warning."""
        seen = math.sqrt(self.squared_jumps / self.squared_gaps) if self.squared_gaps else 0.0
        return max(_LEAST_JUMP, 0.7 * seen)

    def note_success(self, tenant: Tenant, profile: Profile, pilot: Situation) -> None:
        seconds, request = max(tenant.age, 0.001), tenant.request
        if self.durations and pilot.age - self.last_finish > 4 * max(self.durations):
            self.durations, self.weight = [], 0.0  # that campaign ended long ago
            self.turnovers = self.core_turnovers = 0.0
        self.durations = [*self.durations[1 - _REMEMBERED :], float(f"{seconds:.4g}")]
        self.last_start, self.last_finish = max(self.last_start, pilot.age - seconds), pilot.age
        self.core_seconds_done += seconds * tenant.cpus
        # However many payloads end within moments, they say little about a pilot's whole life.
        turnover_seconds = max(self.typical_seconds, SETTLING * (pilot.lifetime or 0))
        self.turnovers += request / pilot.allocation * seconds / turnover_seconds
        self.core_turnovers += tenant.cpus / pilot.cpus * seconds / turnover_seconds

        fading = 1 - 1 / _REMEMBERED
        self.weight = self.weight * fading + request * seconds
        share = request * seconds / self.weight
        halfway = peak_until(profile, seconds / 2)
        foretold = halfway + growth_at(profile, seconds / 2) * seconds / 2
        self.ratio += share * (tenant.peak / request - self.ratio)
        self.cpu_ratio += share * (tenant.cpu_rate / tenant.cpus - self.cpu_ratio)
        self.squared_jumps += share * ((max(0, tenant.peak - foretold) / request) ** 2 - self.squared_jumps)
        self.squared_gaps += share * ((1 - halfway / request) ** 2 - self.squared_gaps)
        settled_at = next((age for age, use in profile if use >= 0.9 * tenant.peak), seconds)
        self.settling = max(self.settling * fading, settled_at)

    def note_eviction(self, tenant: Tenant) -> None:
        self.core_seconds_lost += tenant.age * tenant.cpus

    def is_stranger(self, tenant: Tenant, pilot: Situation) -> bool:
        """Whether it still grows long after the known payloads had settled, and no later one has finished."""
        is_late = 2 * self.settling < tenant.age < pilot.age - self.last_start
        return self.has_history and is_late and tenant.is_climbing

    def caution(self, pilot: Situation, cores_booked: float) -> float:
        """From 0 to 1, which it reaches when evictions have cost 1% of all the work that this pilot can expect."""
        ahead = max(0, pilot.time_left) if pilot.lifetime else 10 * max(self.durations, default=pilot.age)
        expected = self.core_seconds_done + min(pilot.cpus, cores_booked) * ahead
        return min(1.0, self.core_seconds_lost / (_TOLERATED_LOSS * expected or 1)) ** 2
