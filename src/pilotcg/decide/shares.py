"""CPU shares: as cgroup weights, and as nice values where there are no cgroups."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

WEIGHT_RANGE = (1, 10_000)
NICEST = 19
_WEIGHT_RATIO_PER_NICE = 1.25


def weight_for(cpus: float, pilot_cpus: float) -> int:
    """100 for each CPU, scaled down where the whole pilot would pass the kernel's range."""
    lowest, highest = WEIGHT_RANGE
    return max(lowest, min(highest, round(cpus * min(100, highest / pilot_cpus))))


def nice_values(weights: Collection[int], current: Mapping[int, int], pilot_nice: int) -> dict[int, int]:
    """A nice value for each weight, in their ratio and behind the pilot. A user can only ever raise one."""
    heaviest = max(weights, default=1)
    behind = {weight: round(math.log(heaviest / weight, _WEIGHT_RATIO_PER_NICE)) for weight in weights}
    front = max([pilot_nice + 1, *(current[w] - behind[w] for w in weights if w in current)])
    return {weight: min(NICEST, front + behind[weight]) for weight in weights}
