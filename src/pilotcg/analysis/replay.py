"""Replays recorded payloads through the manager's own admission, learning, eviction and pausing."""

from __future__ import annotations

import bisect
import collections
import statistics
from collections.abc import Sequence

import attrs

from pilotcg.base.units import GIB
from pilotcg.decide import budget, overbooking, pausing, victims
from pilotcg.decide.overbooking import Tenant
from pilotcg.policy.keys import Policy

SWAP_BYTES_PER_SECOND = GIB / 2
_STEPS_PER_RUN = 50
_REQUEUE_DELAY = 0.05  # of a mean run


@attrs.frozen(eq=False)
class Run:
    """A payload that ran to its own end."""

    request: int
    priority: int
    seconds: float
    cpu_seconds: float
    times: Sequence[float]
    uses: Sequence[float]
    succeeded: bool
    cpus: float = 1.0

    def use_at(self, age: float) -> int:
        after = bisect.bisect(self.times, age)
        if after == len(self.times):
            return int(self.uses[-1])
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
    overbook: float | None  # None stands for auto
    overbook_cpus: float | None
    payloads_per_hour: float  # until the last one ends
    cores_at_work: float  # requested by payloads that went on to finish, for as long as more were queued
    evictions: int
    pauses: int
    work_lost: float  # the share of all core-seconds that went to payloads which were then evicted


@attrs.define(eq=False)
class _Attempt:
    run: Run
    number: int
    is_returning: bool
    demand: float
    age: float = 0.0  # of its work
    wall: float = 0.0
    used: int = 0
    paused_at: float = 0.0
    is_lost: bool = False

    @property
    def candidate(self) -> victims.Candidate:
        run, number = self.run, self.number
        return victims.Candidate(str(number), run.priority, run.request, self.used, number)


class _Replay:
    """Every payload is queued from the start, and an evicted one soon returns to the front to start over."""

    def __init__(self, runs: Sequence[Run], slot: Slot, policy: Policy, swap: int) -> None:
        self._runs, self._slot, self._policy, self._swap = runs, slot, policy, swap
        self._mean = statistics.fmean(run.seconds for run in runs)
        self._budget = budget.Budget(slot.allocation, slot.allocation, 0, slot.limit, slot.limit)
        can_pause = policy.on_shortage == "pause" and swap > 0
        self._capacity = overbooking.Capacity(slot.allocation, slot.limit, slot.cpus, can_pause)
        self._learner = overbooking.Learner()
        self._queue = collections.deque(runs)
        self._returning: collections.deque[tuple[float, Run]] = collections.deque()
        self._running: list[_Attempt] = []
        self._paused: list[_Attempt] = []
        self._speed = 1.0
        self._now = self._kept = self._lost = 0.0
        self._launches = self._evictions = self._pauses = 0

    def forecast(self) -> Forecast:
        steady: tuple[float, float, list[tuple[_Attempt, float]]] | None = None
        while self._queue or self._returning or self._running or self._paused:
            self._resume()
            self._admit()
            if steady is None and not self._queue and self._now:
                steady = self._now, self._kept, [(each, each.age) for each in self._running + self._paused]
            self._advance()
            self._settle_shortage()
        seconds, work, unfinished = steady or (self._now, self._kept, [])
        work += sum(age * each.run.cpus for each, age in unfinished if not each.is_lost)
        return Forecast(
            overbook=self._policy.overbook or None,
            overbook_cpus=self._policy.overbook_cpus or None,
            payloads_per_hour=sum(run.succeeded for run in self._runs) / self._now * 3600,
            cores_at_work=work / seconds,
            evictions=self._evictions,
            pauses=self._pauses,
            work_lost=self._lost / ((self._lost + self._kept) or 1),
        )

    def _tenants(self) -> list[Tenant]:
        return [
            Tenant(e.run.request, e.used, e.wall, e.run.cpus, e.demand * self._speed, e.is_returning)
            for e in self._running
        ]

    def _admit(self) -> None:
        slot, running = self._slot, self._running
        while not self._paused:
            is_idle = not (running or self._queue)
            is_returning = bool(self._returning) and (self._returning[0][0] <= self._now or is_idle)
            if not (is_returning or self._queue):
                return
            run = self._returning[0][1] if is_returning else self._queue[0]
            tenants = self._tenants()
            offer = self._learner.offer(self._policy, tenants, self._capacity)
            load = budget.Load(
                sum(t.request for t in tenants), sum(t.used for t in tenants), sum(t.cpus for t in tenants)
            )
            drawn = budget.with_offer(self._budget, offer, slot.cpus)
            if running and budget.why_not_now(
                drawn, slot.admit_below, load, run.request, run.cpus, is_returning=is_returning
            ):
                return
            if is_returning:
                self._returning.popleft()
            else:
                self._queue.popleft()
            self._launches += 1
            running.append(_Attempt(run, self._launches, is_returning, run.cpu_seconds / run.seconds))

    def _advance(self) -> None:
        running = self._running
        demand = sum(each.demand for each in running)
        self._speed = speed = min(1.0, self._slot.cpus / demand) if demand else 1.0
        work = min([self._mean / _STEPS_PER_RUN, *(each.run.seconds - each.age for each in running)])
        self._now += (seconds := work / speed)
        for each in running:
            each.age += work
            each.wall += seconds
            each.used = each.run.use_at(each.age)
        if self._policy.is_learning:
            self._learner.observe(seconds, self._tenants())
        for each in [each for each in running if each.age >= each.run.seconds * (1 - 1e-9)]:
            self._learner.note_finished(each.wall, self._share_of(each))
            self._kept += each.run.seconds * each.run.cpus
            running.remove(each)

    def _share_of(self, attempt: _Attempt) -> float:
        return attempt.run.cpus / sum(each.run.cpus for each in self._running + self._paused)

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
            attempt.paused_at, self._pauses = self._now, self._pauses + 1
            self._running.remove(attempt)
            self._paused.append(attempt)

    def _evict(self, attempt: _Attempt, among: list[_Attempt]) -> None:
        self._learner.note_evicted(attempt.wall, self._share_of(attempt))
        among.remove(attempt)
        attempt.is_lost = True
        if self._running or self._paused:  # else it filled the pool alone, and would again
            self._returning.append((self._now + _REQUEUE_DELAY * self._mean, attempt.run))
            self._lost += attempt.age * attempt.run.cpus
            self._evictions += 1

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
            self._now += chosen.used / SWAP_BYTES_PER_SECOND * self._share_of(by_id[chosen.id])
        for attempt in [each for each in self._paused if self._now > each.paused_at + self._policy.pause_max]:
            self._evict(attempt, self._paused)


def replay(runs: Sequence[Run], slot: Slot, policy: Policy, swap: int = 0) -> Forecast:
    return _Replay(runs, slot, policy, swap).forecast()
