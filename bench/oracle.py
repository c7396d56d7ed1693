"""The yardstick: a pilot that knows every job's profile, and starts the next as soon as that will never cause a shortage.

It keeps the queue's order and takes no risks, so a policy that gambles can beat it.
"""

import statistics

import numpy

TICKS_PER_RUN, TICKS_BETWEEN_TRIES = 400, 8


def uses_by_tick(run, tick):
    count = max(1, round(run.seconds / tick))
    edges = numpy.interp(numpy.linspace(0, run.seconds, count + 1), run.times, run.uses)
    return numpy.maximum(edges[:-1], edges[1:])


def cores_at_work(runs, slot):
    """As a Forecast's. Jobs that want more cores than there are slow each other down."""
    tick = statistics.fmean(run.seconds for run in runs) / TICKS_PER_RUN
    profiles = [uses_by_tick(run, tick) for run in runs]
    future, running = numpy.zeros(max(map(len, profiles)) + TICKS_BETWEEN_TRIES), []
    seconds = work = 0.0
    for run, uses in zip(runs, profiles):
        while running and (future[: len(uses)] + uses).max() >= slot.limit:
            ticks = min(TICKS_BETWEEN_TRIES, *(left for left, _ in running))
            demand = sum(each.cpu_seconds / each.seconds for _, each in running)
            seconds += ticks * max(1, demand / slot.cpus)
            work += ticks * sum(each.cpus for _, each in running)
            running = [(left - ticks, each) for left, each in running if left > ticks]
            future = numpy.concatenate([future[ticks:], numpy.zeros(ticks)])
        future[: len(uses)] += uses
        running.append((len(uses), run))
    return work / seconds
