"""Honest jobs, in shapes and orders that could fool a learner. All ask for 4000 MiB and keep within it."""

import random

from pilotcg.analysis.replay import Run

REQUEST = 4000 << 20
# The number of jobs, their hours, and their use as points: a share of the job's life, and one of its request.
_RAMPS = (200, 4, [(1, 0.9)])
_LATE_PEAK = [(0.02, 0.15), (0.85, 0.15), (0.9, 0.9), (1, 0.9)]
SHAPES = {
    "ramps": [_RAMPS],
    "late-peak": [(900, 1, _LATE_PEAK)],
    "failures-first": [(40, 0.006, [(1, 0.01)]), _RAMPS],  # which even exit with 0
    "new-campaign": [(100, 0.17, [(0.02, 0.08), (1, 0.08)]), _RAMPS],
    "long-late-peak": [(200, 6, _LATE_PEAK)],
}


def queue(name, seed, times=1):
    """With `times` as many jobs, for a larger pilot."""
    dice, runs = random.Random(seed), []
    for count, hours, points in SHAPES[name]:
        for seconds in (hours * 3600 * dice.uniform(0.9, 1.1) for _ in range(count * times)):
            ages, uses = zip((0, 0), *((at * seconds, share * REQUEST) for at, share in points))
            runs.append(Run(REQUEST, 0, seconds, 0.95 * seconds, ages, uses, succeeded=True))
    return runs
