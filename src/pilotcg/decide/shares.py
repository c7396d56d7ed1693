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


def nice_values(
    weights: Collection[float], current: Mapping[float, int], pilot_nice: int
) -> dict[float, int]:
    """A nice value for each relative weight, in their ratio. A user can only ever raise one."""
    if set(weights) <= {1}:
        return {1: pilot_nice}
    heaviest = max(weights)
    behind = {weight: round(math.log(heaviest / weight, _WEIGHT_RATIO_PER_NICE)) for weight in weights}
    front = max([pilot_nice, *(current[w] - behind[w] for w in weights if w in current)])
    return {weight: min(NICEST, front + behind[weight]) for weight in weights}
