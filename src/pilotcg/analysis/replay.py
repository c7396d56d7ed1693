"""Replays recorded payloads through the manager's own admission, learning, eviction and pausing."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence

import attrs

from pilotcg.analysis import comparison
from pilotcg.base.units import GIB
from pilotcg.decide import budget, overbooking, pausing, victims
from pilotcg.decide.experience import RECENT, Experience, Situation, Tenant
from pilotcg.policy.keys import Policy, Prior

SWAP_BYTES_PER_SECOND = GIB / 2
PILOTS = 30
_FEWEST_PILOTS = 4
_MOST_LAUNCHES = 2000  # of all the pilots of one replay, without overbooking
_STEPS_PER_RUN = 50
_STEPS_PER_LIFE = 200
_REQUEUE_DELAY = 0.05  # of a mean run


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

    def under(self, limit: float) -> Run:
        """A payload that is killed counts as lost in full. Otherwise killing it early would look like a gain."""
        if max(self.uses) <= limit:
            return self
        return attrs.evolve(
            self, uses=[min(use, limit) for use in self.uses], succeeded=False, is_killed=True
        )

    def use_at(self, age: float) -> int:
        after = bisect.bisect(self.times, age)
        if after == len(self.times):
            return int(self.uses[-1])
        time, use = (self.times[after - 1], self.uses[after - 1]) if after else (0.0, 0)
        return int(use + (self.uses[after] - use) * (age - time) / (self.times[after] - time))

    @functools.cached_property
    def _peaks(self) -> list[float]:
        return [0, *itertools.accumulate(self.uses, max)]

    def peak_until(self, age: float) -> float:
        return max(self._peaks[bisect.bisect(self.times, age)], self.use_at(age))


@attrs.frozen
class Slot:
    allocation: int
    limit: int
    cpus: float
    admit_below: float
    lifetime: float | None = None  # None: the pilot lives until its queue is empty

    @classmethod
    def of(cls, allocation: int, cpus: float, lifetime: float | None) -> Slot:
        """The slot of a pilot of that size, with a reserve for one job in each 2 GiB."""
        around, jobs = budget.Surroundings(allocation, 2**60, 2**60), round(allocation / GIB / 2)
        limit = budget.draw_up(Policy(), allocation, allocation, around, supervisors=jobs).limit
        return cls(allocation, limit, cpus, Policy().warn_at, lifetime)


@attrs.frozen
class Forecast:
    overbook: float | None  # None stands for auto
    overbook_cpus: float | None
    payloads_per_hour: float  # counts those that succeeded
    cores_at_work: float  # requested by payloads that went on to succeed
    evictions: int
    pauses: int
    work_lost: float  # the share of all core-seconds that went to payloads which were then evicted or killed
    slowdown: float = 1.0  # how many times as long the payloads took
    cut_off: float = 0.0  # the share of all core-seconds that went to payloads which outlasted their pilot
    lost_at_limit: float = 0.0  # the part of `work_lost` that is due to kills at a payload's own limit
    margin: float | None = None  # half the width of the 95% interval of `cores_at_work`, as a share of it
    work: float = 1.0  # `cores_at_work`, over that of the baseline in `beside`

    def beside(self, baseline: Forecast) -> Forecast:
        work = self.cores_at_work / baseline.cores_at_work if baseline.cores_at_work else 1.0
        return attrs.evolve(self, work=work, slowdown=self.slowdown / baseline.slowdown)


@attrs.define(eq=False)
class _Attempt:
    run: Run
    number: int
    is_returning: bool
    demand: float
    age: float = 0.0  # the seconds of work that it has done
    wall: float = 0.0
    used: int = 0
    paused_at: float = 0.0
    is_lost: bool = False

    @property
    def candidate(self) -> victims.Candidate:
        run, number = self.run, self.number
        return victims.Candidate(str(number), run.priority, run.request, self.used, number)

    def as_tenant(self, speed: float) -> Tenant:
        run, peak = self.run, self.run.peak_until(self.age)
        earlier = run.peak_until(self.age * (1 - RECENT))
        growth = (peak - earlier) / (self.wall * RECENT) if self.wall else 0
        return Tenant(
            run.request, self.used, peak, growth, self.wall, run.cpus, self.demand * speed, self.is_returning
        )


@attrs.define
class _Tally:
    """In core-seconds, unless it is a count."""

    seconds: float = 0.0  # of the pilots' lives
    succeeded: int = 0
    work: float = 0.0
    ended: float = 0.0  # `work`, and that of the payloads that failed by themselves
    ended_wall: float = 0.0
    lost: float = 0.0
    cut_off: float = 0.0
    evictions: int = 0
    pauses: int = 0
    at_limit: float = 0.0
    pilots: list[comparison.Yield] = attrs.field(factory=list)

    def forecast(self, policy: Policy) -> Forecast:
        margin = comparison.margin(self.pilots) if self.work else None
        return Forecast(
            overbook=policy.overbook or None,
            overbook_cpus=policy.overbook_cpus or None,
            payloads_per_hour=self.succeeded / self.seconds * 3600,
            cores_at_work=self.work / self.seconds,
            evictions=self.evictions,
            pauses=self.pauses,
            work_lost=(self.lost + self.at_limit) / (self.lost + self.ended or 1),
            lost_at_limit=self.at_limit / (self.lost + self.ended or 1),
            margin=margin and margin * self.seconds / self.work,
            slowdown=self.ended_wall / self.ended if self.ended else 1.0,
            cut_off=self.cut_off / (self.cut_off + self.lost + self.ended or 1),
        )


class _Pilot:
    """Its queue is never empty until the last payload has started."""

    def __init__(self, queue: Iterable[Run], slot: Slot, policy: Policy, swap: int, tally: _Tally) -> None:
        self._slot, self._policy, self._swap, self._tally = slot, policy, swap, tally
        self._budget = budget.Budget(slot.allocation, slot.allocation, 0, slot.limit, slot.limit)
        self._learnt = Experience()
        self._queue = iter(queue)
        self._next = next(self._queue, None)
        self._returning: collections.deque[tuple[float, Run]] = collections.deque()
        self._running: list[_Attempt] = []
        self._paused: list[_Attempt] = []
        self.evicted: list[Run] = []
        self._speed, self._now, self._launches, self._requeue_delay = 1.0, 0.0, 0, math.inf

    def live(self, step: float, retires_at: float) -> None:
        life, work_before = self._slot.lifetime or 0, self._tally.work
        while self._now < life * (1 - 1e-9) and (
            self._running or self._paused or (self._next and self._now < retires_at)
        ):
            self._resume()
            if self._now < retires_at:
                self._admit()
            self._advance(step, life - self._now)
            self._settle_shortage()
        self._tally.cut_off += sum(each.age * each.run.cpus for each in self._running + self._paused)
        self._tally.seconds += life
        self._tally.pilots.append(comparison.Yield(self._tally.work - work_before, life))

    def empty_the_queue(self, mean_seconds: float) -> Forecast:
        """An evicted payload soon returns to the front, to start over. Work counts while more are queued."""
        self._requeue_delay, tally = _REQUEUE_DELAY * mean_seconds, self._tally
        steady: tuple[float, float, list[tuple[_Attempt, float]]] | None = None
        while self._next or self._returning or self._running or self._paused:
            self._resume()
            self._admit()
            if steady is None and not self._next and self._now:
                steady = self._now, tally.work, [(each, each.age) for each in self._running + self._paused]
            self._advance(mean_seconds / _STEPS_PER_RUN)
            self._settle_shortage()
        seconds, work, unfinished = steady or (self._now, tally.work, [])
        work += sum(
            age * each.run.cpus for each, age in unfinished if each.run.succeeded and not each.is_lost
        )
        tally.seconds = self._now
        return attrs.evolve(tally.forecast(self._policy), cores_at_work=work / seconds)

    @property
    def _situation(self) -> Situation:
        slot, can_pause = self._slot, self._policy.on_shortage == "pause" and self._swap > 0
        left = (slot.lifetime or math.inf) - self._now
        return Situation(
            slot.allocation, slot.limit, slot.cpus, self._now, slot.lifetime, left, can_pause, 1 / self._speed
        )

    def _admit(self) -> None:
        slot, running = self._slot, self._running
        tenants = [each.as_tenant(self._speed) for each in running] if self._policy.is_learning else []
        booked, used = sum(each.run.request for each in running), sum(each.used for each in running)
        load = budget.Load(booked, used, sum(each.run.cpus for each in running))
        while not self._paused:
            is_idle = not (running or self._next)
            is_returning = bool(self._returning) and (self._returning[0][0] <= self._now or is_idle)
            if (run := self._returning[0][1] if is_returning else self._next) is None:
                return
            offer = overbooking.offer(self._policy, self._learnt, tenants, self._situation)
            drawn = budget.with_offer(self._budget, offer, slot.cpus)
            no_room = budget.why_not_now(
                drawn, slot.admit_below, load, run.request, run.cpus, is_returning=is_returning
            )
            if running and no_room:
                return
            if is_returning:
                self._returning.popleft()
            else:
                self._next = next(self._queue, None)
            self._launches += 1
            running.append(_Attempt(run, self._launches, is_returning, run.cpu_seconds / run.seconds))
            tenants += [running[-1].as_tenant(0)] if self._policy.is_learning else []
            load = budget.Load(load.booked + run.request, used, load.cpus + run.cpus)

    def _advance(self, step: float, most_seconds: float = math.inf) -> None:
        running, tally = self._running, self._tally
        demand = sum(each.demand for each in running)
        self._speed = speed = min(1.0, self._slot.cpus / demand) if demand else 1.0
        work = min([step, most_seconds * speed, *(each.run.seconds - each.age for each in running)])
        self._now += (seconds := work / speed)
        for each in running:
            each.age += work
            each.wall += seconds
            each.used = each.run.use_at(each.age)
        for each in [each for each in running if each.age >= each.run.seconds * (1 - 1e-9)]:
            run = each.run
            running.remove(each)
            tally.ended += run.seconds * run.cpus
            tally.ended_wall += each.wall * run.cpus
            tally.work += run.seconds * run.cpus * run.succeeded
            tally.at_limit += run.seconds * run.cpus * run.is_killed
            tally.succeeded += run.succeeded
            if run.succeeded and self._policy.is_learning:
                profile = [(age * each.wall / each.age, use) for age, use in zip(run.times, run.uses)]
                self._learnt.note_success(each.as_tenant(1), profile, self._situation)

    def _settle_shortage(self) -> None:
        limit = self._slot.limit
        if (excess := sum(each.used for each in self._running) - limit) < 0:
            return
        by_id = {str(each.number): each for each in self._running}
        candidates = [each.candidate for each in self._running]
        for victim in victims.choose(candidates, excess + victims.relief(limit)):
            attempt, free_swap = by_id[victim.id], self._swap - sum(each.used for each in self._paused)
            if pausing.why_not(self._policy, victim, free_swap, has_company=len(self._running) > 1):
                self._evict(attempt, self._running)
                continue
            self._now += victim.used / SWAP_BYTES_PER_SECOND  # the others wait at the pool's brake meanwhile
            attempt.paused_at = self._now
            self._tally.pauses += 1
            self._running.remove(attempt)
            self._paused.append(attempt)

    def _evict(self, attempt: _Attempt, among: list[_Attempt]) -> None:
        self._learnt.note_eviction(attempt.as_tenant(1))
        among.remove(attempt)
        attempt.is_lost = True
        self._tally.lost += attempt.age * attempt.run.cpus
        self._tally.evictions += 1
        if not (self._running or self._paused):
            return  # it filled the pool alone, and would again
        if self._slot.lifetime:
            self.evicted.append(attempt.run)
        else:
            self._returning.append((self._now + self._requeue_delay, attempt.run))

    def _resume(self) -> None:
        while self._paused:
            used, limit = sum(each.used for each in self._running), self._slot.limit
            by_id = {str(each.number): each for each in self._paused}
            candidates = [each.candidate for each in self._paused]
            if not (
                chosen := pausing.next_to_resume(candidates, used, limit, has_company=bool(self._running))
            ):
                break
            self._paused.remove(by_id[chosen.id])
            self._running.append(by_id[chosen.id])
            self._now += chosen.used / SWAP_BYTES_PER_SECOND / len(self._running)  # only it waits
        for attempt in [each for each in self._paused if self._now > each.paused_at + self._policy.pause_max]:
            self._evict(attempt, self._paused)


def _endless(runs: Sequence[Run], seed: int) -> Iterator[Run]:
    dice = random.Random(seed)
    while True:
        yield from dice.sample(runs, len(runs))


def replay(
    runs: Sequence[Run], slot: Slot, policy: Policy, swap: int = 0, queues: Iterable[Iterable[Run]] = ()
) -> Forecast:
    """Pilots with a lifetime each draw from all the runs in a random order, unless `queues` gives each its own.

    As a glidein does, a pilot starts no payload once most would no longer finish.
    """
    tally = _Tally()
    if slot.lifetime is None:
        return _Pilot(runs, slot, policy, swap, tally).empty_the_queue(
            statistics.fmean(run.seconds for run in runs)
        )
    _live(
        queues or [_endless(runs, seed) for seed in range(_pilots_for(runs, slot))],
        runs,
        slot,
        policy,
        swap,
        tally,
    )
    return tally.forecast(policy)


def _live(
    queues: Iterable[Iterable[Run]], runs: Sequence[Run], slot: Slot, policy: Policy, swap: int, tally: _Tally
) -> None:
    """A payload that one pilot evicts comes up in the next one's queue."""
    life, evicted = slot.lifetime or 0, list[Run]()
    step = min(4 * statistics.fmean(run.seconds for run in runs) / _STEPS_PER_RUN, life / _STEPS_PER_LIFE)
    retires_at = life - min(nearly_all_within(runs), life / 2)
    for queue in queues:
        pilot = _Pilot(_among(evicted, queue), slot, policy, swap, tally)
        pilot.live(step, retires_at)
        evicted = pilot.evicted


def _among(evicted: list[Run], queue: Iterable[Run]) -> Iterator[Run]:
    """Queue each evicted payload among others of its length, so that it does not break up a campaign."""
    for run in queue:
        yield evicted.pop() if evicted and 0.5 < evicted[-1].seconds / run.seconds < 2 else run


def with_prior_from_others(runs: Sequence[Run], slot: Slot, policy: Policy, swap: int = 0) -> Forecast:
    """Each half of the pilots runs every other payload, with a prior from the rest."""
    halves, tally = (runs[::2], runs[1::2]), _Tally()
    for number, (judged, others) in enumerate((halves, halves[::-1])):
        seeds = range(number, _pilots_for(runs, slot), 2)
        warm = attrs.evolve(policy, prior=prior_from(others))
        _live([_endless(judged, seed) for seed in seeds], runs, slot, warm, swap, tally)
    return tally.forecast(policy)


def nearly_all_within(runs: Sequence[Run]) -> float:
    return sorted(run.seconds for run in runs)[len(runs) * 19 // 20]


def _seconds_per_launch(runs: Sequence[Run], slot: Slot) -> float:
    return statistics.fmean(
        run.seconds * max(run.request / slot.allocation, run.cpus / slot.cpus) for run in runs
    )


def _pilots_for(runs: Sequence[Run], slot: Slot) -> int:
    """How many pilots to replay. That is fewer where each one runs many payloads."""
    affordable = int(_MOST_LAUNCHES * _seconds_per_launch(runs, slot) / (slot.lifetime or 1))
    return max(_FEWEST_PILOTS, min(PILOTS, affordable))


def shortened(slot: Slot, runs: Sequence[Run]) -> Slot:
    """A pilot that sees thousands of payloads does as well in a part of its life, which is quicker to replay."""
    affordable = _MOST_LAUNCHES / _FEWEST_PILOTS * _seconds_per_launch(runs, slot)
    enough = max(affordable, 20 * nearly_all_within(runs), 4 * max(run.seconds for run in runs))
    return attrs.evolve(slot, lifetime=slot.lifetime and min(slot.lifetime, enough))


def prior_from(runs: Sequence[Run]) -> Prior:
    """What a pilot would have learnt from these, to two digits."""
    runs = [run for run in runs if run.succeeded] or runs
    memory = sum(run.seconds * max(run.uses) for run in runs) / sum(run.seconds * run.request for run in runs)
    cpus = sum(run.cpu_seconds for run in runs) / sum(run.seconds * run.cpus for run in runs)
    return Prior(min(1.0, max(0.01, round(memory, 2))), round(cpus, 2), math.ceil(nearly_all_within(runs)))
