"""`independent.py SIMULATOR [WORKLOAD]...`: pilotcg's scheduler, called from a simulator that shares no code with it.

SIMULATOR is a file with the interface of `fleet.py`, beside its traces. The scheduler hears only what a manager could
measure. Each cell is the useful share and the share lost to evictions, as means over three seeds.
"""

import argparse
import functools
import importlib.util
import itertools
import multiprocessing
import random
import statistics
import sys

from pilotcg.decide import kinds
from pilotcg.decide.budget import Budget
from pilotcg.decide.scheduler import Scheduler
from pilotcg.decide.snapshot import Ask, Snapshot, Use
from pilotcg.policy.keys import AUTO, Policy
from pilotcg.policy.prior import Prior

SEEDS = (0, 1, 2)


def kind_of(job):
    return named(job["kind"], job["request"], job["cpus"])


@functools.cache
def named(kind, request, cpus):
    return kinds.kind_of(kind if isinstance(kind, str) else ":".join(map(str, kind[:2])), request, cpus)


def ask_of(job):
    return Ask(job["request"], job["cpus"], kind_of(job), needs_guarantee=job["was_evicted"], name="")


def habits_of(job):
    return kinds.Habits.of_one(job["seconds"], job["seconds"] * job["demand"], job["profile"], job["peak"])


def prior_of(jobs):
    ordered = sorted(jobs, key=kind_of)
    groups = itertools.groupby(ordered, key=kind_of)
    return Prior(
        1, 1, None, {kind: kinds.Habits.of_all(map(habits_of, each)).as_text() for kind, each in groups}
    )


class Auto:
    has_classes = True

    def __init__(self, prior=None):
        self._policy = Policy(overbook=AUTO, overbook_cpus=AUTO, prior=prior)

    def begin(self, pilot):
        self._scheduler, self._seen = Scheduler(self._policy), None
        self._budget = Budget(pilot.size, 0, int(pilot.limit), int(pilot.limit))

    def _look(self, pilot):
        """The simulator gives out the classes itself, after each round of matching."""
        if self._seen and self._seen.age == pilot.now:
            for each in pilot.running[len(self._scheduler.asks) :]:
                self._scheduler.admit(str(id(each)), ask_of(each.job), self._seen)
            return self._seen
        uses = {}
        for each, speed in zip(pilot.running, pilot.speeds()):
            self._scheduler.book(str(id(each)), ask_of(each.job), is_extra=not each.is_guaranteed)
            growth = kinds.growth_at(each.job["profile"], each.done)
            busy = each.job["demand"] if each.wall else 0
            uses[str(id(each))] = Use(each.done, each.peak, growth, busy, speed, each.wall - each.done)
        self._seen = Snapshot(
            self._budget,
            pilot.cores,
            int(pilot.used),
            pilot.now,
            pilot.life,
            lambda: uses,
            True,
            retires_at=pilot.retires_at,
        )
        self._scheduler.reclassify(self._seen)
        return self._seen

    def admits(self, pilot, job):
        return self._scheduler.obstacle(ask_of(job), self._look(pilot)) is None

    def note_end(self, pilot, each, has_finished):
        self._scheduler.book(
            key := str(id(each)), ask_of(each.job)._replace(name=""), is_extra=not each.is_guaranteed
        )
        if has_finished:
            self._scheduler.note_success(key, habits_of(each.job), pilot.now - each.wall)
        else:
            self._scheduler.note_loss(key, each.done * each.job["demand"])
        self._scheduler.book(key, ask_of(each.job), is_extra=True)  # the simulator keeps places itself
        self._scheduler.release(key, pilot.now, pilot.life)


def load(path):
    spec = importlib.util.spec_from_file_location("simulator", path)
    spec.loader.exec_module(simulator := importlib.util.module_from_spec(spec))
    return simulator


def measure(path, workload, prior_from, seed, cores=8, pilots=60):
    """For a prior, each trace is split: every other job gives the prior, and the rest are run."""
    simulator, prior = load(path), None
    if prior_from in simulator.SHAPES:
        others = itertools.islice(simulator.arrivals(prior_from, cores, random.Random(9)), 300)
        prior = prior_of(dict(job, kind=workload) for job in others)
    elif prior_from:
        whole, names = simulator.trace, simulator.MIXES.get(workload, [workload])
        prior = prior_of(job for name in names for job in whole(name, cores)[1::2])
        simulator.trace = lambda name, cores: whole(name, cores)[::2]
    options = argparse.Namespace(cores=cores, hours=24, pilots=pilots, seed=seed)
    return simulator.measure(workload, Auto(prior), options)


def main(path, *workloads):
    simulator = load(path)
    with multiprocessing.Pool() as workers:
        for workload in workloads or [*simulator.MIXES, *simulator.SHAPES]:
            for prior in (None, *(simulator.SHAPES if workload in simulator.SHAPES else ["other jobs"])):
                rows = workers.starmap(measure, [(path, workload, prior, seed) for seed in SEEDS])
                useful, lost, _, slower = map(statistics.fmean, zip(*rows))
                print(
                    f"{workload}, prior from {prior}: {useful:.3f}, {lost:.1%} lost, {slower:.0%} longer",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
