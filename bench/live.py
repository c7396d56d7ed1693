"""`live.py WORKLOAD [FACTOR]...`: a pilot of a day, scaled down in size and time, beside its replay.

WORKLOAD is a trace's file or a name in shapes.py. A FACTOR for memory is `auto` or a number.
The payloads follow their memory profiles, but sleep, since there are not eight cores to keep busy. So cores are booked
by a fixed factor, both here and in the replay.
"""

import collections
import concurrent.futures
import random
import statistics
import sys
import time
from pathlib import Path

import attrs
import shapes
import traces
from results import Results
from support import IN_GUEST, MIB
from support.pilots import Pilot

from pilotcg.analysis import replay
from pilotcg.policy.keys import Policy

SHRINK, CORES, CORE_FACTOR, LIFETIME, SEEDS = 8, 8, "1.25", 240, (1, 2, 3)
SLOT_MIB, INTERPRETER_MIB, WAITING = 16384 // SHRINK, 3, 2


def scaled(workload, seed):
    if workload in shapes.SHAPES:
        runs = shapes.queue(workload, seed)
    else:
        runs = random.Random(seed).sample(traces.load(workload, 16, seed=0), 200)
    for run in runs:
        faster, request = 24 * 3600 / LIFETIME, run.request // SHRINK // MIB * MIB
        uses = [min(0.97 * request, max(INTERPRETER_MIB * MIB, use / SHRINK)) for use in run.uses]
        times = [age / faster for age in run.times]
        yield attrs.evolve(
            run, request=request, seconds=run.seconds / faster, cpu_seconds=0, times=times, uses=uses
        )


def steps_of(run):
    points = [*zip(run.times, run.uses), (run.seconds, run.uses[-1])]
    return "follow:" + ":".join(f"{age:.2f}={use / MIB - INTERPRETER_MIB:.0f}" for age, use in points)


def drive(pilot, runs):
    """The core-seconds of those that succeeded within the pilot's life. A few wait in line until it retires."""
    start, queue, started = time.monotonic(), collections.deque(runs), []
    retires_at = start + LIFETIME - min(replay.nearly_all_within(runs), LIFETIME / 2)
    while (now := time.monotonic()) < retires_at:
        alive = sum(process.is_running for _, process in started)
        if alive < len(pilot.status(fresh=False)["payloads"]) + WAITING:
            run = queue.popleft()
            started.append(
                (run, pilot.launch(steps_of(run), run.request // MIB, wait=f"{retires_at - now:.2f}"))
            )
        else:
            time.sleep(0.1)
    time.sleep(max(0, start + LIFETIME - time.monotonic()))
    ended = [(run, process.outcome) for run, process in started if not process.is_running]
    work = sum(run.seconds * run.cpus for run, outcome in ended if outcome == "exited")
    return work, collections.Counter(outcome for _, outcome in ended)


def trial(workload, factor, seed):
    runs, settings = list(scaled(workload, seed)), {"overbook": factor, "overbook_cpus": CORE_FACTOR}
    with Pilot("delegated" if IN_GUEST else "polling", mib=SLOT_MIB) as pilot:
        pilot.start({"pool": settings}, "--cpus", CORES, "--lifetime", LIFETIME)
        work, outcomes = drive(pilot, runs)
        limit = statistics.median_low(entry["pool"]["limit"] for entry in pilot.entries())
    slot = replay.Slot(SLOT_MIB * MIB, limit, CORES, 0.9, LIFETIME)
    policies = Policy(), Policy.of({f"pool.{key}": value for key, value in settings.items()})
    base, forecast = (replay.replay(runs, slot, policy, queues=[runs]).cores_at_work for policy in policies)
    return {"live": work / LIFETIME / base, "replay": forecast / base, "evicted": outcomes["evicted"]}


if __name__ == "__main__":
    name = Path(sys.argv[1]).stem
    for factor in sys.argv[2:] or ["auto"]:
        with concurrent.futures.ProcessPoolExecutor(len(SEEDS)) as workers:  # they mostly sleep
            trials = list(workers.map(trial, *zip(*((sys.argv[1], factor, seed) for seed in SEEDS))))
        means = {key: round(statistics.fmean(each[key] for each in trials), 3) for key in trials[0]}
        Results(f"live-{name}-{factor}").add(f"{name} {factor}", {**means, "runs": trials})
