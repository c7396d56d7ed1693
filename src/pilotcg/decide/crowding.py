"""How much payloads that share cores wait for each other.

Two payloads that each compute for two fifths of their time fit one core on average, yet each takes 16% longer, because
they often want it at the same moment. This is the machine-repair model of queueing theory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Load(NamedTuple):
    """The mean and the variance of the cores that some payloads want together."""

    busy: float
    variance: float

    @classmethod
    def of(cls, wants: Sequence[float]) -> Load:
        """Each one's variance is taken to be the least that it can be: one thread comes and goes."""
        return cls(sum(wants), sum([busy % 1 * (1 - busy % 1) for busy in wants]))

    def plus(self, busy: float, count: int = 1) -> Load:
        return Load(self.busy + count * busy, self.variance + count * Load.of([busy]).variance)

    def speed(self, cores: float) -> float:
        """As a share of their speed with cores to spare."""
        busy, variance = self
        if abs(busy - cores) >= 4 * math.sqrt(variance) or not busy:
            return cores / max(busy, cores)
        # As many equal threads as have that mean and variance
        threads = round(busy**2 / max(busy - variance, 1e-9))
        if threads <= max(busy, cores):
            return cores / max(busy, cores)
        share = min(0.999, round(busy / threads, 3)) or 0.001
        return min(cores / busy, _speed_of_threads(threads, share, cores))

    def cores_for(self, measured_speed: float, most: float) -> float:
        """The cores that they must really have, if that is their speed."""
        low, high = 0.0, most
        for _ in range(7):
            middle = (low + high) / 2
            low, high = (middle, high) if self.speed(middle) < measured_speed else (low, middle)
        return high


@functools.lru_cache(maxsize=4096)
def _speed_of_threads(threads: int, share: float, cores: float) -> float:
    logs = [0.0]  # of the odds that so many want a core
    for wanting in range(1, threads + 1):
        wakings = (threads - wanting + 1) * share / (1 - share)
        logs.append(logs[-1] + math.log(wakings / min(wanting, cores)))
    top = max(logs)
    odds = [math.exp(each - top) for each in logs]
    running = sum(each * min(wanting, cores) for wanting, each in enumerate(odds)) / sum(odds)
    return running / (threads * share)
