"""A seeded synthetic workload: payloads that use 40 to 70% of their requests, and 5% runaways."""

import collections
import random
import time
from typing import NamedTuple

from support import IN_GUEST, PATIENCE


def make(seed, count, requests, seconds):
    """(request in MiB, steps) for each payload. They wait rather than compute, so memory is the bound."""
    dice = random.Random(seed)
    runaways = set(dice.sample(range(count), round(count * 0.05)))
    jobs = []
    for index in range(count):
        request, share, length = dice.choice(requests), dice.uniform(0.4, 0.7), dice.uniform(*seconds)
        use = request * 3 if index in runaways else round(request * share) - 3  # less the interpreter's own
        jobs.append((request, f"alloc:{use} sleep:{length:.2f}"))
    return jobs


class Tally(NamedTuple):
    outcomes: collections.Counter
    work_lost: float  # the share of running time that went into evicted payloads
    seconds: float
    steady_rate: float  # payloads finished per second, from the first one until the queue ran dry


def drive(jobs, bookable, launch, is_lost=lambda: False):
    """Act as a startd: keep `bookable` MiB of requests running, and requeue what is not at fault.

    `launch(request, steps)` gives a function that returns None until it returns the outcome.
    """
    queue, running, outcomes = collections.deque(jobs), {}, collections.Counter()
    time_by_outcome, start = collections.Counter(), time.monotonic()
    last_end, steady = start, []
    while (queue or running) and not is_lost():
        assert time.monotonic() < last_end + 2 * PATIENCE
        while queue and queue[0][0] + sum(job[0] for job, _ in running.values()) <= bookable:
            job = queue.popleft()
            running[launch(*job)] = job, time.monotonic()
        time.sleep(0.1 if IN_GUEST else 0.01)
        for poll in list(running):
            if outcome := poll():
                job, started = running.pop(poll)
                last_end = time.monotonic()
                outcomes[outcome] += 1
                time_by_outcome[outcome] += last_end - started
                if outcome == "exited" and queue:
                    steady.append(last_end)
                if outcome in ("evicted", "refused"):
                    queue.append(job)
    lost = time_by_outcome["evicted"] / (sum(time_by_outcome.values()) or 1)
    rate = (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else 0.0
    return Tally(outcomes, lost, time.monotonic() - start, rate)


def through(pilot, jobs):
    def launch(request, steps):
        run = pilot.launch(steps, request, wait="1m")
        return lambda: None if run.is_running else run.outcome

    return drive(jobs, int(pilot.environment["PILOTCG_ADVERTISE_MEMORY"]), launch)
