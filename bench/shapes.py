"""Honest jobs, in shapes and orders that could fool a learner. All ask for 4000 MiB and keep within it."""

import random

from pilotcg.analysis.replay import Run

REQUEST = 4000 << 20


def queue(name, seed):
    dice = random.Random(seed)

    def jobs(count, hours, *shape):
        """The shape's points are shares of the job's life, and of its request."""
        for seconds in [hours * 3600 * dice.uniform(0.9, 1.1) for _ in range(count)]:
            times, uses = zip((0, 0), *((at * seconds, share * REQUEST) for at, share in shape))
            yield Run(REQUEST, 0, seconds, 0.95 * seconds, times, uses, succeeded=True)

    ramps = list(jobs(200, 4, (1, 0.9)))
    return {
        "ramps": lambda: ramps,
        "late-peak": lambda: list(jobs(900, 1, (0.02, 0.15), (0.85, 0.15), (0.9, 0.9), (1, 0.9))),
        "failures-first": lambda: [*jobs(40, 0.006, (1, 0.01)), *ramps],  # and they even exit with 0
        "new-campaign": lambda: [*jobs(100, 0.17, (0.02, 0.08), (1, 0.08)), *ramps],
    }[name]()


NAMES = ("ramps", "late-peak", "failures-first", "new-campaign")
