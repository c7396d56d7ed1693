"""A recorded payload, as the replay runs it again."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import attrs

from pilotcg.decide import kinds
from pilotcg.decide.snapshot import Ask
from pilotcg.policy.prior import MOST_KINDS, Prior

_IDLE_SHARE = 0.1  # of a wide payload's life, at each end
_FEWEST_OF_A_KIND = 3


@attrs.frozen(eq=False, slots=False)
class Run:
    """A payload that ran to its own end, or to its limit."""

    request: int
    priority: int
    seconds: float
    cpu_seconds: float
    times: Sequence[float]
    uses: Sequence[float]
    succeeded: bool
    cpus: float = 1.0
    is_killed: bool = False  # at its limit
    owner: str | None = None
    kind_name: str | None = None
    stands_for: float = 1.0  # so many payloads, one after another

    @functools.cached_property
    def ask(self) -> Ask:
        return Ask(
            self.request,
            self.cpus,
            kinds.kind_of(self.owner, self.request, self.cpus, self.kind_name),
            self.priority,
        )

    @functools.cached_property
    def habits(self) -> kinds.Habits:
        return kinds.Habits.of_one(
            self.seconds, self.cpu_seconds, list(zip(self.times, self.uses)), self.peak
        )

    @functools.cached_property
    def _peaks(self) -> list[float]:
        return [0, *itertools.accumulate(self.uses, max)]

    @property
    def peak(self) -> float:
        return self._peaks[-1]

    @functools.cached_property
    def phases(self) -> Sequence[tuple[float, float]]:
        """The age at which each ends, and the cores that it wants. A wide payload starts and ends on one core."""
        mean = self.cpu_seconds / self.seconds
        if not 1 < mean < self.cpus:
            return [(math.inf, mean)]
        idle = min(_IDLE_SHARE, (self.cpus - mean) / (self.cpus - 1) / 2)
        at_work = (mean - 2 * idle) / (1 - 2 * idle)
        return [(idle * self.seconds, 1), ((1 - idle) * self.seconds, at_work), (math.inf, 1)]

    def under(self, limit: float) -> Run:
        """A payload that is killed counts as lost in full. Otherwise killing it early would look like a gain."""
        if self.peak <= limit:
            return self
        return attrs.evolve(
            self, uses=[min(use, limit) for use in self.uses], succeeded=False, is_killed=True
        )

    def stretched(self, factor: float) -> Run:
        seconds, cpu_seconds = self.seconds * factor, self.cpu_seconds * factor
        times = [time * factor for time in self.times]
        return attrs.evolve(self, seconds=seconds, cpu_seconds=cpu_seconds, times=times, stands_for=factor)

    def most_between(self, earlier: float, age: float) -> float:
        """Its use at `age`, or any higher point since `earlier`."""
        times, uses = self.times, self.uses
        if (after := bisect.bisect(times, age)) == len(times):
            use = uses[-1]
        else:
            time, use = (times[after - 1], uses[after - 1]) if after else (0.0, 0)
            use += (uses[after] - use) * (age - time) / (times[after] - time)
        return (
            max(use, *uses[bisect.bisect(times, earlier) : after])
            if after and times[after - 1] > earlier
            else use
        )

    def peak_until(self, age: float) -> float:
        return max(self._peaks[bisect.bisect(self.times, age)], self.most_between(age, age))


def by_kind(runs: Iterable[Run]) -> dict[str, list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[run.ask.kind].append(run)
    return groups


def core_seconds(runs: Iterable[Run]) -> float:
    return sum(run.seconds * run.cpus for run in runs)


def prior_from(runs: Sequence[Run]) -> Prior:
    """What pilots would have learnt from these."""
    runs = [run for run in runs if run.succeeded] or runs
    memory = sum(run.seconds * run.peak for run in runs) / sum(run.seconds * run.request for run in runs)
    cpus = sum(run.cpu_seconds for run in runs) / core_seconds(runs)
    duration = math.ceil(sorted(run.seconds for run in runs)[len(runs) * 19 // 20])
    groups = [group for group in by_kind(runs).values() if len(group) >= _FEWEST_OF_A_KIND]
    largest = sorted(groups, key=core_seconds, reverse=True)[:MOST_KINDS]
    habits = {each[0].ask.kind: kinds.Habits.of_all(run.habits for run in each).as_text() for each in largest}
    return Prior(min(1.0, max(0.01, round(memory, 2))), round(cpus, 2), duration, habits)
