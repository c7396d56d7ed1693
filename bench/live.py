"""`live.py [SECONDS]`: a pilot of one core whose payloads really compute, beside the replay of the same queue.

It runs once without overbooking, and once with both factors on `auto`. SECONDS is the pilot's life.
"""

import collections
import os
import random
import select
import statistics
import sys
import time

from results import Results
from support import IN_GUEST, MIB
from support.pilots import Pilot

from pilotcg.analysis.negotiator import Negotiator
from pilotcg.analysis.replayed_pilot import ReplayedPilot, Slot
from pilotcg.analysis.runs import Run
from pilotcg.policy.keys import Policy

LIFETIME = float(sys.argv[1]) if sys.argv[1:] else 900 if IN_GUEST else 180
SLOT_MIB, REQUEST_MIB, INTERPRETER_MIB, RETIRES_AT = 1024, 512, 5, 0.85 * LIFETIME
KINDS = {"reader": (0.2, 60), "fitter": (0.4, 120)}  # the share of a core, and MiB


def queue():
    dice = random.Random(1)
    for name in dice.choices(list(KINDS), k=200):
        (busy, mib), seconds = KINDS[name], LIFETIME / 12 * dice.uniform(0.8, 1.2)
        yield Run(REQUEST_MIB * MIB, 0, seconds, busy * seconds, (0, 1), (0, mib * MIB), True, kind_name=name)


def drive(pilot):
    """The runs that succeeded with their reports, and for how long the pilot held its slot. One always waits."""
    start, runs, started = time.monotonic(), collections.deque(queue()), []
    while (left := start + RETIRES_AT - time.monotonic()) > 0:
        run = runs.popleft()
        steps = (
            f"say:up alloc:{run.peak // MIB - INTERPRETER_MIB} work:{run.cpu_seconds:.3f}:{run.seconds:.3f}"
        )
        started.append((run, pilot.launch(steps, REQUEST_MIB, kind=run.kind_name, wait=f"{left:.2f}")))
        select.select([started[-1][1].process.stdout], [], [])
    while any(process.is_running for _, process in started) and time.monotonic() < start + LIFETIME:
        time.sleep(0.5)
    ended = [(run, process) for run, process in started if not process.is_running]
    done = [(run, process.report) for run, process in ended if process.outcome == "exited"]
    return done, time.monotonic() - start


def trial(mode, factor):
    settings = {"overbook": factor, "overbook_cpus": factor}
    with Pilot(mode, mib=SLOT_MIB) as pilot:
        pilot.start({"pool": settings}, "--cpus", 1, "--lifetime", LIFETIME)
        done, seconds = drive(pilot)
        entries = pilot.entries()
    sizes = SLOT_MIB * MIB, entries[0]["pool"]["limit"], 1, 0.9, LIFETIME
    slot = Slot(*sizes, has_cpu_classes=mode != "polling")
    policy = Policy.of({f"pool.{key}": value for key, value in settings.items()})
    replayed = ReplayedPilot(slot, policy, Negotiator(queue(), 1)).live(
        RETIRES_AT, LIFETIME / 1000, is_glidein=False
    )
    were_extra = {
        each["report"]["id"] for each in entries if any("extra" in text for _, text in each["timeline"])
    }
    slowdowns = [
        report["wall_seconds"] / run.seconds for run, report in done if report["id"] not in were_extra
    ]
    return {
        "live": round(sum(run.cpu_seconds for run, _ in done) / seconds, 3),
        "replay": round(replayed.cpu_seconds / replayed.seconds, 3),
        "guaranteed take": round(statistics.fmean(slowdowns), 3),
        "evicted": sum(each["report"]["outcome"] == "evicted" for each in entries),
    }


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    mode = "delegated" if IN_GUEST else "polling"
    results = Results(f"live-{mode}")
    for factor in ("1", "auto"):
        results.add(factor, trial(mode, factor))
