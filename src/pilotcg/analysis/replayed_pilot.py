"""One pilot of a replay. It only moves time: every decision is the scheduler's, as in a real pilot."""

from __future__ import annotations

import attrs

from pilotcg.analysis.negotiator import Negotiator
from pilotcg.analysis.runs import Run
from pilotcg.base.units import GIB
from pilotcg.decide import budget, kinds, pausing, shortage, victims
from pilotcg.decide.crowding import Load
from pilotcg.decide.life import Life
from pilotcg.decide.scheduler import Scheduler
from pilotcg.decide.snapshot import Ask, Snapshot, Use
from pilotcg.policy.keys import Policy

SWAP_BYTES_PER_SECOND = GIB / 2
_EXTRAS_FLOOR = 0.01  # of their speed
_STEPS_BETWEEN_CYCLES = 6  # while nothing ends


@attrs.frozen
class Slot:
    allocation: int
    limit: int
    cpus: float
    admit_below: float
    lifetime: float
    has_cpu_classes: bool = True  # as in the kernel modes

    @classmethod
    def of(cls, allocation: int, cpus: float, lifetime: float) -> Slot:
        """The slot of a pilot of that size, with a reserve for one job in each 2 GiB."""
        around, jobs = budget.Surroundings(allocation, 2**60, 2**60), round(allocation / GIB / 2)
        limit = budget.draw_up(Policy(), allocation, allocation, around, supervisors=jobs).limit
        return cls(allocation, limit, cpus, Policy().warn_at, lifetime)


@attrs.define
class Tally:
    """In core-seconds as requested, unless it is a count."""

    seconds: float = 0.0  # for which the pilot held its slot
    succeeded: float = 0
    work: float = 0.0
    cpu_seconds: float = 0.0  # of `work`
    ended: float = 0.0  # `work`, and that of the payloads that failed by themselves
    ended_wall: float = 0.0
    lost: float = 0.0
    cut_off: float = 0.0
    evictions: int = 0
    pauses: int = 0
    at_limit: float = 0.0
    effort: int = 0  # roughly what it took to replay


@attrs.define(eq=False)
class Attempt:
    id: str
    run: Run
    ask: Ask
    started: float
    age: float = 0.0  # the seconds of work that it has done
    used: float = 0
    busy: float = 0.0
    speed: float = 1.0
    paused_at: float = 0.0

    @property
    def candidate(self) -> victims.Candidate:
        return victims.Candidate(self.id, self.run.priority, self.run.request, int(self.used), int(self.id))

    def use(self, now: float) -> Use:
        age, run = self.age, self.run
        peak = run.peak_until(age)
        growth = (peak - run.peak_until(age * (1 - kinds.RECENT))) / (age * kinds.RECENT) if age else 0
        return Use(age, peak, growth, self.busy, self.speed, now - self.started - age)


class ReplayedPilot:
    def __init__(self, slot: Slot, policy: Policy, queue: Negotiator, swap: int = 0) -> None:
        self._slot, self._policy, self._queue, self._swap = slot, policy, queue, swap
        self.scheduler, self.tally, self.now = Scheduler(policy), Tally(), 0.0
        self.budget = budget.Budget(slot.allocation, 0, slot.limit, slot.limit)
        self.running: dict[str, Attempt] = {}
        self._paused: dict[str, Attempt] = {}
        self._sent_back: list[tuple[Run, Ask]] = []
        self._launches, self._used = 0, 0.0
        self._retires_at: float | None = None
        self.obstacles: set[str | None] = set()  # all that kept any payload out

    def live(self, retires_at: float, step: float, *, is_glidein: bool = True) -> Tally:
        """It gives its slot back once it has retired and drained. What it sends back goes to the next pilot."""
        quiet_steps = _STEPS_BETWEEN_CYCLES
        self._retires_at = retires_at if is_glidein else None  # no other pilot tells pilotcg
        while self.now < self._slot.lifetime - step / 2 and (self.now < retires_at or self.scheduler.asks):
            if quiet_steps >= _STEPS_BETWEEN_CYCLES:
                quiet_steps = 0
                self.negotiate(is_retired=self.now >= retires_at)
            quiet_steps += _STEPS_BETWEEN_CYCLES if self.advance(step) else 1
        for each in (*self.running.values(), *self._paused.values()):
            self.tally.cut_off += each.age * each.run.cpus
            self._sent_back.append((each.run, each.ask))
        for run, ask in self._sent_back:
            self._queue.add(run, ask)
        self.tally.seconds = self.now
        return self.tally

    def _snapshot(self) -> Snapshot:
        slot, attempts = self._slot, [*self.running.values(), *self._paused.values()]

        def measure() -> dict[str, Use]:
            self.tally.effort += 12 * len(attempts)
            return {each.id: each.use(self.now) for each in attempts}

        figures = slot.cpus, int(self._used), self.now, slot.lifetime
        return Snapshot(
            self.budget,
            *figures,
            measure,
            slot.has_cpu_classes,
            has_paused=bool(self._paused),
            retires_at=self._retires_at,
        )

    def negotiate(self, *, is_retired: bool = False) -> None:
        scheduler, pilot = self.scheduler, self._snapshot()

        def is_let_in(ask: Ask) -> bool:
            self.tally.effort += 3
            self.obstacles.add(obstacle := scheduler.obstacle(ask, pilot))
            return obstacle is None

        scheduler.reclassify(pilot)
        if (found := scheduler.must_go(pilot)) and found[0] in self.running:
            self._evict(self.running[found[0]])
        for run, ask in () if is_retired or scheduler.why_closed(pilot) else self._queue.cycle(is_let_in):
            self._launches += 1
            self.tally.effort += 12
            attempt = Attempt(str(self._launches), run, ask, self.now)
            self.running[attempt.id] = attempt
            scheduler.admit(attempt.id, ask, pilot)

    def _share_the_cores(self) -> tuple[float, float]:
        """The speed of the guaranteed payloads, and that of the extra ones."""
        running, cores = self.running, self._slot.cpus
        for each in running.values():
            phases = each.run.phases
            each.busy = phases[0 if each.age < phases[0][0] else 1 if each.age < phases[1][0] else 2][1]
        speed = (load := Load.of([each.busy for each in running.values()])).speed(cores)
        extra = self.scheduler.extra if self._slot.has_cpu_classes else ()
        if not (by_extras := sum([each.busy for id, each in running.items() if id in extra])):
            return speed, speed
        by_others = load.busy - by_extras
        of_extras = (speed * load.busy - by_others) / by_extras
        return cores / max(cores, by_others), min(1, max(_EXTRAS_FLOOR, of_extras))

    def advance(self, seconds: float) -> bool:
        """Whether any payload has ended, or moved."""
        speeds, extra, ended, before = self._share_the_cores(), self.scheduler.extra, [], len(self.running)
        self.now, self._used = self.now + seconds, 0.0
        self.tally.effort += 2 + before
        for each in self.running.values():
            each.speed, earlier = speeds[each.id in extra], each.age
            each.age += (work := seconds * each.speed)
            each.used = each.run.most_between(earlier, each.age)
            self._used += each.used
            if each.age + work / 2 >= each.run.seconds:  # it ends at the nearest step
                ended.append(each)
        for each in ended:
            self._finish(each)
            if extra and each is not ended[-1]:  # real ones never end at the same moment
                self.scheduler.reclassify(self._snapshot())
        if self._used >= self.budget.limit:
            self._settle_shortage()
        self._resume()
        return bool(ended) or len(self.running) != before

    def _remove(self, attempt: Attempt) -> None:
        if self.running.pop(attempt.id, None):
            self._used -= attempt.used
        self._paused.pop(attempt.id, None)
        self.scheduler.release(attempt.id, self.now, self._slot.lifetime)

    def _finish(self, attempt: Attempt) -> None:
        run, tally = attempt.run, self.tally
        tally.ended += (work := run.seconds * run.cpus)
        tally.ended_wall += work * (self.now - attempt.started) / attempt.age
        tally.at_limit += work * run.is_killed
        if run.succeeded:
            tally.work, tally.cpu_seconds = tally.work + work, tally.cpu_seconds + run.cpu_seconds
            tally.succeeded += run.stands_for
            if self.scheduler.has_classes:
                tally.effort += 30
                self.scheduler.note_success(attempt.id, run.habits, attempt.started)
        self._remove(attempt)

    def _settle_shortage(self) -> None:
        members = [shortage.Member(each.candidate, Life(each.started)) for each in self.running.values()]
        self.tally.effort += 5 * len(members)
        for step in self.scheduler.victims(members, int(self._used), self.budget, 0, self.now):
            attempt = self.running[step.id]
            free_swap = int(self._swap - sum(each.used for each in self._paused.values()))
            if pausing.why_not(self._policy, attempt.candidate, free_swap, has_company=len(self.running) > 1):
                self._evict(attempt)
                continue
            self.now += attempt.used / SWAP_BYTES_PER_SECOND  # the others wait at the pool's brake meanwhile
            self._used, attempt.paused_at = self._used - attempt.used, self.now
            self._paused[step.id] = self.running.pop(step.id)
            self.tally.pauses += 1

    def _evict(self, attempt: Attempt) -> None:
        run, was_alone = attempt.run, len(self.scheduler.asks) == 1
        self.scheduler.note_loss(attempt.id, run.cpu_seconds * attempt.age / run.seconds)
        self._remove(attempt)
        self.tally.lost += attempt.age * run.cpus
        self.tally.evictions += 1
        if not was_alone:  # or it would fill any other pilot too
            self._sent_back.append((run, attempt.ask._replace(needs_guarantee=True)))

    def _resume(self) -> None:
        while self._paused:
            candidates, limit = [each.candidate for each in self._paused.values()], self._slot.limit
            chosen = pausing.next_to_resume(
                candidates, int(self._used), limit, has_company=bool(self.running)
            )
            if not chosen:
                break
            self.running[chosen.id] = self._paused.pop(chosen.id)
            self._used += chosen.used
        for attempt in list(self._paused.values()):
            if self.now > attempt.paused_at + self._policy.pause_max:
                self._evict(attempt)
