"""Replays recorded payloads through the admission and eviction policy, at another overbooking factor."""

from __future__ import annotations

import bisect
import collections
import statistics
from collections.abc import Sequence

import attrs

from pilotcg.decide import budget, victims

FACTORS = (1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
FEWEST_RUNS = 30
MOST_WORK_LOST = 0.05
_WORTHWHILE_GAIN = 1.03
_STEPS_PER_RUN = 100


@attrs.frozen
class Run:
    """A payload that ran to its own end."""

    request: int
    priority: int
    seconds: float
    cpu_seconds: float
    times: tuple[float, ...]
    uses: tuple[int, ...]
    succeeded: bool

    def use_at(self, age: float) -> int:
        after = bisect.bisect(self.times, age)
        if after == len(self.times):
            return self.uses[-1]
        time, use = (self.times[after - 1], self.uses[after - 1]) if after else (0.0, 0)
        return int(use + (self.uses[after] - use) * (age - time) / (self.times[after] - time))


@attrs.frozen
class Slot:
    allocation: int
    limit: int
    cpus: float
    admit_below: float


@attrs.frozen
class Forecast:
    overbook: float
    payloads_per_hour: float
    evictions: int
    work_lost: float  # the share of all running time that went to payloads which were then evicted


@attrs.define
class _Running:
    run: Run
    started: float
    age: float = 0.0


def replay(runs: Sequence[Run], slot: Slot, overbook: float) -> Forecast:
    """With every payload queued from the start, and an evicted one going to the back to start over."""
    limits = budget.Budget(slot.allocation, int(slot.allocation * overbook), 0, slot.limit, slot.limit)
    step = statistics.fmean(run.seconds for run in runs) / _STEPS_PER_RUN
    queue = collections.deque(runs)
    running: dict[str, _Running] = {}
    now, used, launches, lost, evictions = 0.0, 0, 0, 0.0, 0
    while queue or running:
        booked = sum(each.run.request for each in running.values())
        while queue and not (
            running and budget.why_not_now(limits, slot.admit_below, booked, used, queue[0].request)
        ):
            launches += 1
            booked += queue[0].request
            running[str(launches)] = _Running(queue.popleft(), started=launches)

        cpu_demand = sum(each.run.cpu_seconds / each.run.seconds for each in running.values())
        now += step
        for each in running.values():
            each.age += step * min(1.0, slot.cpus / cpu_demand if cpu_demand else 1.0)
        running = {key: each for key, each in running.items() if each.age + step / 2 < each.run.seconds}

        uses = {key: each.run.use_at(each.age) for key, each in running.items()}
        used = sum(uses.values())
        if used >= slot.limit:
            candidates = [
                victims.Candidate(k, r.run.priority, r.run.request, uses[k], r.started)
                for k, r in running.items()
            ]
            for victim in victims.choose(candidates, used - slot.limit + victims.relief(slot.limit)):
                gone = running.pop(victim.id)
                used -= victim.used
                if running:  # else it filled the pool alone, and would again
                    queue.append(gone.run)
                    lost, evictions = lost + gone.age, evictions + 1
    finished = sum(run.succeeded for run in runs)
    return Forecast(
        overbook, finished / now * 3600, evictions, lost / (lost + sum(run.seconds for run in runs))
    )


def recommend(forecasts: Sequence[Forecast]) -> Forecast:
    """The lowest factor that gets nearly all of the gain, among those that lose little work."""
    acceptable = [forecast for forecast in forecasts if forecast.work_lost <= MOST_WORK_LOST] or [
        forecasts[0]
    ]
    best = max(forecast.payloads_per_hour for forecast in acceptable)
    return next(forecast for forecast in acceptable if forecast.payloads_per_hour * _WORTHWHILE_GAIN >= best)
