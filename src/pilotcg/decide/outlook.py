"""What the running payloads will use, and whether one more fits beside them.

Say that a kind's payloads hold 600 MiB for fifty minutes, and 3,600 for their last ten. A newcomer's peak then comes in an
hour, when those that run now have gone. So uses are added up at each of several times ahead, and not at their peaks.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pilotcg.decide import tuning
from pilotcg.decide.crowding import Load
from pilotcg.decide.experience import Experience, Known
from pilotcg.decide.kinds import PHASES, Course
from pilotcg.decide.snapshot import Ask, Snapshot, Use

# Times ahead come from one ladder, so that all kinds share their sums. These are the rungs below a newcomer's end.
_RUNGS_PER_DOUBLING = 4
_RUNGS = (20, 14, 10, 7, 5, 4, 3, 2, 1, 0)


class Future:
    """One payload's memory. Without a course it stays at its floor for ever."""

    def __init__(self, request: int, floor: float, course: Course | None, use: Use) -> None:
        self.request, self._course, self._use = request, course, use
        self._floor = floor if course else max(floor, use.peak)
        self.known_peak = max(use.peak, course.habits.levels[-1] if course else 0)
        if course:
            self._alive, level, lasting, passing = course.at(use.age)
            has_shown_its_level = use.age >= course.typical_seconds / 10
            self._known_variance = lasting if has_shown_its_level else 0.0
            offset = (use.peak - level) * (lasting + 1) / (lasting + passing + 1)
            self._offset = offset if has_shown_its_level else 0.0
            self._shared_jump = tuning.SHARED_JUMP / math.sqrt(course.habits.finished)

    def at(self, seconds: float) -> tuple[float, float]:
        """The mean and the variance of its use, that long from now."""
        if self._course is None:
            return self._floor, (tuning.LONE_JUMP * max(0, self.request - self._floor)) ** 2
        age, ahead = self._use.age, seconds * self._use.speed
        _, level, lasting, passing = self._course.at(age + ahead)
        # One that ends just before then has had its peak since the last rung, so it is still counted.
        stays = self._course.at(age + ahead * tuning.GONE_BY).alive / self._alive
        size = max(min(self.request, level + self._offset), self._use.peak)
        gap = max(0, self.request - size)
        size += self._shared_jump * gap
        variance = min(max(0, lasting - self._known_variance) + passing, gap * size)
        variance += (tuning.LONE_JUMP * gap) ** 2
        return max(self._floor, stays * size), stays * (variance + (1 - stays) * size**2)


class Newcomer(NamedTuple):
    """What is expected of a payload of one kind."""

    request: int
    floor: float  # the least memory that it counts for
    busy: float
    seconds: float  # that nearly all of them finish within, or that they last at least
    course: Course | None = None

    @property
    def unexpected(self) -> float:
        """The part of its request that it is not expected to use even early in its life."""
        return self.request - (self.course.habits.levels[PHASES // 4] if self.course else 0)

    def future(self) -> Future:
        return Future(self.request, self.floor, self.course, Use())


class Outlook:
    def __init__(self, running: Sequence[tuple[Ask, Use]], learnt: Experience, pilot: Snapshot) -> None:
        self._running, self._learnt, self._pilot, self._life = list(running), learnt, pilot, pilot.life
        self._peers: dict[str, list[tuple[Ask, Use]]] = collections.defaultdict(list)
        self.changed_kinds: set[str] = set()
        for ask, use in running:
            self._peers[ask.kind].append((ask, use))
            if (known := learnt.known(ask.kind)) and self._is_stranger(ask, use, known):
                self.changed_kinds.add(ask.kind)
        self._newcomers: dict[tuple[str, int], Newcomer] = {}
        self._wants = [self._busy(ask, use) for ask, use in running]
        self.load = Load.of(self._wants)
        self._seconds_to_go: list[float | None] = []  # of the first so many, since it is seldom needed
        self._sums: dict[int, tuple[float, float]] = {}  # by rung

    def _is_stranger(self, ask: Ask, use: Use, known: Known) -> bool:
        """Whether it shows that its kind no longer does as it did, and no later one has shown otherwise."""
        if known.last_start is not None and self._pilot.age - use.age - use.waited <= known.last_start:
            return False
        course = known.course
        _, level, lasting, passing = course.at(use.age * 1.25)
        highest_likely = level + 3 * math.sqrt(lasting + passing) + tuning.LONE_JUMP * ask.request
        if use.age > 2 * course.longest or use.peak > highest_likely:
            return True
        is_still_climbing = use.is_climbing and use.age > course.typical_seconds / 5
        return is_still_climbing and course.at(use.age / 2).level > 0.9 * course.habits.levels[-1]

    def _has_settled(self, use: Use, share_of_life: float) -> bool:
        return use.age >= share_of_life * self._life

    def _peak_by_trend(self, ask: Ask, use: Use) -> float:
        if use.is_climbing:
            return ask.request
        return min(ask.request, use.peak + use.growth * max(tuning.FORESIGHT * self._life, use.age))

    def newcomer(self, ask: Ask) -> Newcomer:
        if (key := (ask.kind, ask.request)) not in self._newcomers:
            known = None if ask.kind in self.changed_kinds else self._learnt.known(ask.kind)
            self._newcomers[key] = self._as_it_did(ask, known) if known else self._as_its_peers_do(ask)
        return self._newcomers[key]

    def _as_it_did(self, ask: Ask, known: Known) -> Newcomer:
        course, is_priors = known.course, known.last_start is None
        # However many payloads end within moments, they say little about those that the pilot's life is for.
        if course.habits.finished * course.typical_seconds < tuning.SETTLING * (self._pilot.lifetime or 0):
            share = tuning.UNSEEN_SHARE
        elif is_priors and not self._learnt.has_borne_out_prior:
            share = self._unproven_share(self._oldest_as_expected, tuning.PRIORS_SHARE)
        else:
            share = 0
        seconds = max(known.seconds, self._oldest(ask.kind))
        return Newcomer(ask.request, share * ask.request, course.habits.busy, seconds, course)

    def _oldest(self, kind: str) -> float:
        return max((use.age for _, use in self._peers.get(kind, ())), default=0)

    @functools.cached_property
    def _oldest_as_expected(self) -> float:
        """The age of the oldest payload that does as its kind did. If it still climbs, they must have, early and late."""

        def is_as_expected(ask: Ask, use: Use) -> bool:
            if ask.kind in self.changed_kinds or not (known := self._learnt.known(ask.kind)):
                return False
            if not use.is_climbing:
                return True
            first, second, third, now = (known.course.at(use.age * n / 4).level for n in (1, 2, 3, 4))
            return second > 1.1 * first and now > 1.1 * third

        return max((use.age for ask, use in self._running if is_as_expected(ask, use)), default=0)

    def _unproven_share(self, oldest: float, share: float) -> float:
        if oldest < tuning.SETTLING * self._life:
            return tuning.UNSEEN_SHARE
        return share - tuning.UNPROVEN_FADING * oldest / self._life

    def _as_its_peers_do(self, ask: Ask) -> Newcomer:
        peers = self._peers.get(ask.kind, ())
        settled = [(its, use) for its, use in peers if self._has_settled(use, tuning.SETTLING)]
        shares = [self._peak_by_trend(its, use) / its.request for its, use in settled]
        busy = [use.busy for _, use in peers if self._has_settled(use, tuning.CORES_SETTLING)]
        oldest = self._oldest(ask.kind)
        least = self._unproven_share(oldest, tuning.UNPROVEN_SHARE)
        share = max(least, sum(shares) / len(shares)) if shares else 1
        return Newcomer(ask.request, share * ask.request, sum(busy) / len(busy) if busy else ask.cpus, oldest)

    def _busy(self, ask: Ask, use: Use) -> float:
        """A wide payload idles as it starts and ends, so it counts for no less than its kind's mean."""
        newcomer = self.newcomer(ask)
        is_measured = self._has_settled(use, tuning.CORES_SETTLING) and not (newcomer.course and ask.cpus > 1)
        return use.busy if is_measured else max(use.busy, newcomer.busy)

    def _future(self, ask: Ask, use: Use) -> Future:
        request, floor, _, oldest, course = self.newcomer(ask)
        if course and use.age < course.longest:
            return Future(request, floor, course, use)
        if course:
            floor = max(floor, self._peak_by_trend(ask, use))
        elif self._has_settled(use, tuning.SETTLING):
            least = self._unproven_share(oldest, tuning.UNPROVEN_SHARE) * request
            floor = max(least, self._peak_by_trend(ask, use))
        return Future(request, floor, None, use)

    @functools.cached_property
    def _futures(self) -> list[Future]:
        return [self._future(ask, use) for ask, use in self._running]

    def _to_go(self) -> list[float | None]:
        """The seconds for which each is expected to go on."""
        for ask, use in self._running[len(self._seconds_to_go) :]:
            course = self.newcomer(ask).course
            later = [seconds for seconds in course.habits.durations if seconds > use.age] if course else []
            self._seconds_to_go.append(sum(later) / len(later) - use.age if later else None)
        return self._seconds_to_go

    @property
    def longest_to_go(self) -> float:
        """The seconds after which the last of the running payloads is expected to end."""
        return max(filter(None, self._to_go()), default=0)

    @property
    def cpu_seconds_to_go(self) -> float:
        """A payload whose end is not known is taken to go on for as long as any."""
        longest = self.longest_to_go
        return sum(busy * (seconds or longest) for busy, seconds in zip(self._wants, self._to_go()))

    def add(self, ask: Ask) -> None:
        newcomer = self.newcomer(ask)
        self._wants.append(newcomer.busy)
        self.load = self.load.plus(newcomer.busy)
        self._futures.append(future := newcomer.future())
        self._running.append((ask, Use()))
        for rung, (total, variance) in self._sums.items():
            mean, own = future.at(2 ** (rung / _RUNGS_PER_DOUBLING))
            self._sums[rung] = total + mean, variance + own

    def known_peaks(self, newcomer: Newcomer) -> float:
        """The sum of the peaks, with nothing added for what is not known."""
        return sum(future.known_peak for future in (*self._futures, newcomer.future()))

    def has_memory_for(self, newcomer: Newcomer, count: int, limit: int, deviations: float) -> bool:
        span = newcomer.course.longest if newcomer.course else tuning.UNKNOWN_DURATION * self._life
        last, future = round(_RUNGS_PER_DOUBLING * math.log2(span)), newcomer.future()
        for rung in (last - below for below in _RUNGS):
            seconds = 2 ** (rung / _RUNGS_PER_DOUBLING)
            if rung not in self._sums:
                figures = [each.at(seconds) for each in self._futures]
                self._sums[rung] = sum(mean for mean, _ in figures), sum(own for _, own in figures)
            (total, variance), (mean, own) = self._sums[rung], future.at(seconds)
            if total + count * mean + deviations * math.sqrt(variance + count * own) > limit:
                return False
        return True
