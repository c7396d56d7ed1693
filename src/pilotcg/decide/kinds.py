"""What the payloads of one kind do. A kind is an owner, a request, a number of cores, and perhaps a name."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pilotcg.base.units import MIB

PHASES = 10  # of a payload's life
REMEMBERED = 32  # payloads of a kind
RECENT = 1 / 4  # the part of a payload's age over which its growth is measured
_DURATIONS = 8
_AGES = 48
_BATCH_STEP_MIB = 128

Profile = Sequence[tuple[float, float]]  # ages, and the use at each


def kind_of(owner: str | None, request: float, cpus: float, name: str | None = None) -> str:
    """A batch job's request is rounded up as HTCondor does, so that its slot and its history agree."""
    mib, step = math.ceil(request / MIB), _BATCH_STEP_MIB if owner else 1
    return f"{(owner or '').replace('/', ':')}/{math.ceil(mib / step) * step}/{cpus:g}/{name or ''}"


def without_name(kind: str) -> str:
    return "/".join([*kind.split("/")[:3], ""])


def size_of(kind: str) -> tuple[int, float]:
    _, mib, cpus, _ = kind.split("/", 3)
    return int(mib) * MIB, float(cpus)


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


def _spread_evenly(values: Sequence[float], count: int) -> list[float]:
    """At most that many, with the least and the greatest."""
    ordered = sorted(values)
    if len(ordered) <= count:
        return ordered
    return [ordered[round(n * (len(ordered) - 1) / (count - 1))] for n in range(count)]


class Habits(NamedTuple):
    """Means over the payloads that succeeded, in which each weighs as much as the time that it took."""

    finished: int
    busy: float  # cores
    durations: Sequence[float]  # without any wait for a core
    levels: Sequence[float]  # the peak so far, at the end of each phase
    spreads: Sequence[float]  # the standard deviation of its growth in each phase

    @classmethod
    def of_one(cls, seconds: float, cpu_seconds: float, profile: Profile, peak: float) -> Habits:
        levels = [peak_until(profile, seconds * phase / PHASES) for phase in range(1, PHASES)]
        return cls(1, cpu_seconds / seconds, [seconds], [*levels, max(peak, levels[-1])], [0.0] * PHASES)

    @classmethod
    def of_all(cls, payloads: Iterable[Habits]) -> Habits:
        first, *rest = payloads
        total, durations = first.durations[0], list(first.durations)
        for one in rest:
            total += one.durations[0]
            first = first._blended(one, one.durations[0] / total)
            durations += one.durations
        usual = sorted(durations)[: math.ceil(0.98 * len(durations))]
        return first._replace(durations=_spread_evenly(usual, _DURATIONS))

    def after(self, one: Habits) -> Habits:
        """With one more payload, which weighs more than the earlier ones did."""
        before = self.typical_seconds * min(self.finished, REMEMBERED)
        blended = self._blended(one, one.durations[0] / (one.durations[0] + before))
        return blended._replace(durations=[*self.durations[1 - REMEMBERED :], *one.durations])

    def allows(self, one: Habits, factor: float) -> bool:
        """Whether in each phase it stayed within that many times the usual level, and three deviations."""
        variances = itertools.accumulate(spread**2 for spread in self.spreads)
        slack = self.levels[-1] / PHASES
        rows = zip(one.levels, self.levels, variances)
        return all(its <= factor * level + 3 * math.sqrt(variance) + slack for its, level, variance in rows)

    def _blended(self, one: Habits, share: float) -> Habits:
        levels, spreads, gap_before = [], [], 0.0
        for level, spread, its_level in zip(self.levels, self.spreads, one.levels):
            gap = its_level - level
            levels.append(level + share * gap)
            spreads.append(math.sqrt((1 - share) * (spread**2 + share * (gap - gap_before) ** 2)))
            gap_before = gap
        busy = self.busy + share * (one.busy - self.busy)
        return Habits(self.finished + 1, busy, self.durations, levels, spreads)

    @property
    def typical_seconds(self) -> float:
        return sum(self.durations) / len(self.durations)

    @property
    def nearly_all_seconds(self) -> float:
        """A few long payloads among many short ones may be most of the work, so they count too."""
        by_work = sum(seconds**2 for seconds in self.durations) / sum(self.durations)
        return max(by_work, sorted(self.durations)[(len(self.durations) - 1) * 9 // 10])

    def as_text(self) -> str:
        """As the prior has it: the count and the cores; seconds; then levels and spreads in MiB."""
        groups = (self.durations, 1), (self.levels, MIB), (self.spreads, MIB)
        texts = (" ".join(str(math.ceil(each / unit)) for each in group) for group, unit in groups)
        return "; ".join([f"{self.finished} {self.busy:.2f}", *texts])

    @classmethod
    def from_text(cls, text: str) -> Habits:
        (count, busy), durations, *sizes = ([*map(float, group.split())] for group in text.split(";"))
        levels, spreads = ([size * MIB for size in group] for group in sizes)
        return cls(int(count), busy, durations, levels, spreads)


class Stage(NamedTuple):
    """The payloads of a kind, at one age."""

    alive: float  # the share that still run
    level: float
    lasting_variance: float  # in how far they have grown, which stays with each
    passing_variance: float  # because short and long ones are in different phases


class Course:
    """Habits by age, and not by phase, since a running payload's phase is not known."""

    def __init__(self, habits: Habits) -> None:
        self.habits, self.longest = habits, max(habits.durations)
        self.typical_seconds = habits.typical_seconds
        durations, count = _spread_evenly(habits.durations, _DURATIONS), min(habits.finished, REMEMBERED)
        levels = [habits.levels[0], *habits.levels]
        variances = list(itertools.accumulate(spread**2 for spread in habits.spreads))
        self._stages = []
        for step in range(_AGES):
            age, level, square, lasting = self.longest * ((step + 0.5) / _AGES) ** 2, 0.0, 0.0, 0.0
            # Long payloads weigh more, since they come in runs, and it is they that fill a pilot.
            weight = sum(left := durations[bisect.bisect(durations, age) :])
            for seconds in left:
                phase = int(progress := age / seconds * PHASES)
                size = levels[phase] + (progress - phase) * (levels[phase + 1] - levels[phase])
                share = seconds / weight
                level += share * size
                square += share * size**2
                lasting += share * variances[phase]
            # One more is counted as alive, since a payload may outlast all that are known.
            alive = (count * weight / sum(durations) + 1) / (count + 1)
            self._stages.append(Stage(alive, level, lasting, max(0, square - level**2)))
        self._stages.append(Stage(1 / (count + 1), levels[-1], variances[-1], 0.0))

    def at(self, age: float) -> Stage:
        return self._stages[_AGES if age >= self.longest else int(_AGES * math.sqrt(age / self.longest))]
