"""The queue that a fleet of replayed pilots shares."""

from __future__ import annotations

import bisect
import collections
import copy
import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from pilotcg.analysis.runs import Run, by_kind, core_seconds
from pilotcg.decide.snapshot import Ask

_TURN = 1 / 12  # of a pilot's core time: how much of one kind comes in a row
_MOST_LINES = 48


class Workload:
    """Kinds take turns by fair share, and each has the share of core time that it had in the history."""

    def __init__(self, runs: Sequence[Run], lifetime: float, shortest: float = 0) -> None:
        """A kind whose payloads last less than `shortest` on average is slowed down to that, to keep the replay quick."""
        self._kinds: list[tuple[float, list[Run]]] = []
        for group in by_kind(runs).values():
            factor = shortest * len(group) / sum(run.seconds for run in group)
            slowed = (run.stretched(max(1, min(factor, lifetime / 4 / run.seconds))) for run in group)
            self._kinds.append((core_seconds(group), list(slowed) if factor > 1 else group))
        self.runs = [run for _, group in self._kinds for run in group]
        weighed = sorted(
            (run.seconds, share * run.seconds * run.cpus / whole)
            for share, group in self._kinds
            for whole in [core_seconds(group)]
            for run in group
        )
        sums = list(itertools.accumulate(weight for _, weight in weighed))
        # As a glidein does, a pilot retires when a tenth of the queue's work would no longer finish.
        self.retires_at = lifetime - min(weighed[bisect.bisect(sums, 0.9 * sums[-1])][0], lifetime / 2)

    def halves(self) -> tuple[Workload, list[Run]]:
        """The same mix with every other payload of each kind, and the payloads that it leaves out."""
        half = copy.copy(self)
        half._kinds = [(share, group[::2]) for share, group in self._kinds]
        return half, [run for _, group in self._kinds for run in group[1::2]] or self.runs

    def arrivals(self, pilots_core_seconds: float, seed: int) -> Iterator[Run]:
        dice, turn = random.Random(seed), _TURN * pilots_core_seconds
        due = [
            (dice.random() * max(turn, core_seconds(group) / len(group)) / share, number)
            for number, (share, group) in enumerate(self._kinds)
        ]
        heapq.heapify(due)
        while True:
            when, number = due[0]
            (share, group), had, wanted = self._kinds[number], 0.0, turn * dice.uniform(0.5, 1.5)
            for at in itertools.count(dice.randrange(len(group))):
                yield (run := group[at % len(group)])
                if (had := had + run.seconds * run.cpus) >= wanted:
                    break
            heapq.heapreplace(due, (when + had / share, number))


class Negotiator:
    """It passes over jobs that do not fit, but only over so many, so that no policy gains by picking easy ones."""

    def __init__(self, arrivals: Iterable[Run], core_seconds_in_view: float) -> None:
        self._arrivals, self._room = enumerate(arrivals), core_seconds_in_view
        self._lines: dict[Ask, collections.deque[tuple[int, Run]]] = {}

    def add(self, run: Run, ask: Ask, number: int = -1) -> None:
        self._lines.setdefault(ask, collections.deque()).append((number, run))
        self._room -= run.seconds * run.cpus

    def cycle(self, is_let_in: Callable[[Ask], bool]) -> Iterator[tuple[Run, Ask]]:
        """Each job must have been booked before the next is asked for. A line that was refused is not tried again."""
        refused: set[Ask] = set()
        while True:
            while (
                self._room > 0 and len(self._lines) < _MOST_LINES and (arrival := next(self._arrivals, None))
            ):
                self.add(arrival[1], arrival[1].ask, arrival[0])
            for ask in sorted(self._lines.keys() - refused, key=lambda each: (self._lines[each][0][0], each)):
                if is_let_in(ask):
                    break
                refused.add(ask)
            else:
                return
            _, run = self._lines[ask].popleft()
            if not self._lines[ask]:
                del self._lines[ask]
            self._room += run.seconds * run.cpus
            yield run, ask
