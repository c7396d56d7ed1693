"""Reads job traces: one job on each line, with `request`, `cpus`, `seconds`, `cpu_seconds` and `profile`."""

import json
import random

from pilotcg.analysis import replay
from pilotcg.base.units import GIB

MOST_JOBS = 6000


def slot_of(gib, cpus, lifetime=None):
    return replay.Slot.of(int(gib * GIB), cpus, lifetime)


def as_run(row, is_cms_analysis=False):
    times, uses = zip(*row["profile"])
    if len(times) == 2 and uses[0] == uses[1]:  # only the peak is known
        peak, seconds = min(uses[0], row["request"]), row["seconds"]
        times, uses = (0, seconds / 2), (0, peak)  # the real series climb for half their life
        if is_cms_analysis:  # snapshots of running ones show that these climb quickly
            times, uses = (0, seconds / 10, seconds), (0, 0.95 * peak, peak)
    cpu_seconds = row["cpus"] * row["seconds"] if row["cpu_seconds"] is None else row["cpu_seconds"]
    uses = [min(use, row["request"]) for use in uses]
    return replay.Run(row["request"], 0, row["seconds"], cpu_seconds, times, uses, True, row["cpus"])


def load(path, gib, seed):
    """The jobs that fit a slot of that size with 2 GiB a core, in a seeded order."""
    limit = slot_of(gib, 1).limit
    with open(path) as file:
        runs = [as_run(row, "crab" in str(path)) for row in map(json.loads, file) if row["seconds"] > 0]
    runs = [run for run in runs if run.request <= gib * GIB and run.cpus <= gib / 2 and max(run.uses) < limit]
    if len(runs) > MOST_JOBS:
        runs = [runs[index] for index in sorted(random.Random(0).sample(range(len(runs)), MOST_JOBS))]
    if seed:
        random.Random(seed).shuffle(runs)
    return runs
