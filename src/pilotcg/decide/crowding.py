"""How much payloads that share cores wait for each other.

Two payloads that each compute for two fifths of their time fit one core on average, yet each takes 16% longer, because
they often want it at the same moment. This is the machine-repair model of queueing theory.
"""

from __future__ import annotations

import functools
import math


def unsteadiness(busy: float) -> float:
    """The variance of the cores that a payload wants. It is the least that it can be: one thread comes and goes."""
    return busy % 1 * (1 - busy % 1)


def speed(busy: float, variance: float, cores: float) -> float:
    """Of payloads with these sums, as a share of their speed with cores to spare."""
    if abs(busy - cores) >= 4 * math.sqrt(variance) or not busy:
        return cores / max(busy, cores)
    # As many equal threads as have that mean and variance
    threads = round(busy**2 / max(busy - variance, 1e-9))
    if threads <= max(busy, cores):
        return cores / max(busy, cores)
    return min(cores / busy, _speed_of_threads(threads, min(0.999, round(busy / threads, 3)) or 0.001, cores))


def cores_for(measured_speed: float, busy: float, variance: float, most: float) -> float:
    """The cores that such payloads must really have, if that is their speed."""
    low, high = 0.0, most
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (middle, high) if speed(busy, variance, middle) < measured_speed else (low, middle)
    return high


@functools.lru_cache(maxsize=4096)
def _speed_of_threads(threads: int, share: float, cores: float) -> float:
    logs = [0.0]  # of the odds that so many want a core
    for wanting in range(1, threads + 1):
        wakings = (threads - wanting + 1) * share / (1 - share)
        logs.append(logs[-1] + math.log(wakings / min(wanting, cores)))
    top = max(logs)
    odds = [math.exp(each - top) for each in logs]
    return (
        sum(each * min(wanting, cores) for wanting, each in enumerate(odds)) / sum(odds) / (threads * share)
    )
