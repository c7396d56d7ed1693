"""CPU weights as nice values, which is all that there is without cgroups."""

from __future__ import annotations

import os
from collections.abc import Callable

from pilotcg.decide import shares
from pilotcg.linux import proc
from pilotcg.serving.timers import Alarm, Timers

ThreadLister = Callable[[], list[int]]
_RECHECK_SECONDS = 2.0  # longer than the census takes to find a new process


class Nices:
    """Payloads are known by the function that lists their threads.

    A nice value counts for each thread, so a payload with more cores needs no better one. Each weight here is
    therefore over the one that the payload started with, and nobody is reniced while they are all 1.
    """

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._own = os.getpriority(os.PRIO_PROCESS, 0)
        self._weights: dict[ThreadLister, float] = {}
        self._nices: dict[ThreadLister, int] = {}
        self._by_weight: dict[float, int] = {}
        self._update = Alarm(timers, self._renice_all)

    def weigh(self, threads: ThreadLister, weight: float) -> None:
        if self._weights.get(threads) == weight:
            return
        is_newcomer = threads not in self._weights
        self._weights[threads] = weight
        if is_newcomer and weight in self._by_weight:
            self._renice(threads, self._by_weight[weight])
        else:
            self._renice_all()

    def is_reniced(self, threads: ThreadLister) -> bool:
        return threads in self._nices

    def forget(self, threads: ThreadLister) -> None:
        self._weights.pop(threads, None)
        self._nices.pop(threads, None)
        self._update.within(0.02 + len(self._weights) / 1000)

    def _renice_all(self) -> None:
        nicest_last = sorted(self._nices.items(), key=lambda pair: pair[1])
        current = {self._weights[threads]: nice for threads, nice in nicest_last}
        self._by_weight = shares.nice_values(set(self._weights.values()), current, self._own)
        for threads, weight in list(self._weights.items()):
            if self._nices.get(threads, self._own) != self._by_weight[weight]:
                self._renice(threads, self._by_weight[weight])

    def _renice(self, threads: ThreadLister, nice: int) -> None:
        def apply() -> None:
            for tid in threads() if threads in self._nices else ():
                proc.raise_nice(tid, nice)

        if nice <= self._own:
            return

        self._timers.now()  # a sign of life
        # A child born during the first pass inherits the old value.
        self._timers.after(_RECHECK_SECONDS, apply)
        self._nices[threads] = nice
        apply()
