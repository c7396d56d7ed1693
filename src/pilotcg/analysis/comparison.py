"""Compares the work of overbooked pilots with that of the others, and says how sure the answer is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

FEWEST_PILOTS = 10  # of each kind
FEWEST_AT_A_SITE = 3
_SAME_PERIOD_SECONDS = 6 * 3600
_DAY = 24 * 3600
# For a 95% interval, by degrees of freedom. Those in between take the wider one.
_STUDENTS_T = {
    1: 12.706,
    2: 4.303,
    3: 3.182,
    4: 2.776,
    5: 2.571,
    7: 2.365,
    10: 2.228,
    15: 2.131,
    30: 2.042,
    120: 1.98,
}


class Yield(NamedTuple):
    work: float
    core_seconds: float
    began: float = 0.0
    ended: float = 0.0


_Sides = tuple[list[Yield], list[Yield]]  # the overbooked pilots, and the baseline


class Comparison(NamedTuple):
    """The gain in work per allocated core-hour, with its 95% interval. None with too little data."""

    overbooked_pilots: int
    baseline_pilots: int
    gain: float | None = None
    low: float | None = None
    high: float | None = None


def _rate(pilots: Sequence[Yield]) -> tuple[float, float]:
    """Work over core time, and that ratio's variance, with each pilot as one sample."""
    whole = sum(pilot.core_seconds for pilot in pilots)
    rate = sum(pilot.work for pilot in pilots) / whole
    spread = sum((pilot.work - rate * pilot.core_seconds) ** 2 for pilot in pilots)
    return rate, spread / whole**2 * len(pilots) / (len(pilots) - 1)


def _half_width(variances: Sequence[tuple[float, int]]) -> float:
    """Half the width of a sum's 95% interval, by Student's t with Welch's degrees of freedom."""
    if not (whole := sum(variance for variance, _ in variances)):
        return 0.0
    freedom = 1 / sum((variance / whole) ** 2 / (count - 1) for variance, count in variances)
    return next(t for least, t in reversed(_STUDENTS_T.items()) if freedom >= least - 1e-9) * math.sqrt(whole)


def margin(pilots: Sequence[Yield]) -> float | None:
    """Half the width of the 95% interval of their work over their core time."""
    return _half_width([(_rate(pilots)[1], len(pilots))]) if len(pilots) > 1 else None


def _beside(pilots: Sequence[Yield], others: Sequence[Yield]) -> list[Yield]:
    """The pilots that ran in the same period as the others."""
    first = min((other.began for other in others), default=math.inf) - _SAME_PERIOD_SECONDS
    last = max((other.ended for other in others), default=-math.inf) + _SAME_PERIOD_SECONDS
    return [pilot for pilot in pilots if pilot.ended >= first and pilot.began <= last]


def _periods(ours: Sequence[Yield], baseline: Sequence[Yield]) -> list[_Sides]:
    """The shortest runs of whole days that have two pilots of each kind, as a variance needs.

    What is left over joins the last.
    """
    days: dict[float, _Sides] = {}
    sides = _beside(ours, baseline), _beside(baseline, ours)
    if min(map(len, sides)) < FEWEST_AT_A_SITE:
        return []
    for side, pilots in enumerate(sides):
        for pilot in pilots:
            days.setdefault(pilot.began // _DAY, ([], []))[side].append(pilot)
    periods: list[_Sides] = []
    open_period: _Sides = [], []
    for day in sorted(days):
        open_period = open_period[0] + days[day][0], open_period[1] + days[day][1]
        if min(map(len, open_period)) >= 2:
            periods.append(open_period)
            open_period = [], []
    if periods:
        periods[-1] = periods[-1][0] + open_period[0], periods[-1][1] + open_period[1]
    return periods


def compare(sites: Iterable[tuple[Sequence[Yield], Sequence[Yield]]]) -> Comparison:
    """Compare each site with its own baseline of the same days, so that a faster site or week is not taken for a gain."""
    shared = [period for ours, baseline in sites for period in _periods(ours, baseline)]
    counts = [sum(len(site[side]) for site in shared) for side in (0, 1)]
    work = [0.0, 0.0]
    variances: list[tuple[int, float, int]] = []  # each with its side and its number of pilots
    for site in shared:
        weight = sum(pilot.core_seconds for pilots in site for pilot in pilots)
        for side, (rate, variance) in enumerate(map(_rate, site)):
            work[side] += weight * rate
            variances.append((side, weight**2 * variance, len(site[side])))
    if min(counts) < FEWEST_PILOTS or min(work) < 1:
        return Comparison(counts[0], counts[1])
    spread = math.exp(min(_half_width([(v / work[side] ** 2, pilots) for side, v, pilots in variances]), 10))
    ratio = work[0] / work[1]
    gain, low, high = (round(each - 1, 4) for each in (ratio, ratio / spread, ratio * spread))
    return Comparison(counts[0], counts[1], gain, low, high)
