"""`live.py TRACE WAY...`: a trace, scaled down in size and time, as real payloads beside its replay.

A WAY is a factor, `auto`, `pause` (auto with swap) or `plain` (sub-cgroups at 1.5, without pilotcg).
The last two need the guest.
"""

import collections
import contextlib
import statistics
import sys
import time
from pathlib import Path

import attrs
import traces
from plain import plain_launcher
from results import Results
from support import IN_GUEST, MIB
from support.pilots import Pilot
from support.slots import Slot, swap_device

from pilotcg.analysis import replay
from pilotcg.policy.keys import Policy

# The slot, how many times smaller the jobs are, their number, and their mean length in seconds.
SLOT_MIB, SHRINK, COUNT, SECONDS = (1024, 20, 48, 150) if IN_GUEST else (4096, 16, 160, 20)
SPREAD = 1.5 if IN_GUEST else 3
INTERPRETER_MIB, WAITING = 3, 2 if IN_GUEST else 6


def scaled(path):
    """Lengths are kept near the mean, so that a run takes minutes."""
    runs = [
        run for run in traces.load(path, SLOT_MIB * SHRINK / 1024, seed=1) if run.request >= 48 * SHRINK * MIB
    ][:COUNT]
    mean = statistics.fmean(run.seconds for run in runs)
    for run in runs:
        seconds, request = (
            SECONDS * min(SPREAD, max(1 / SPREAD, run.seconds / mean)),
            run.request // SHRINK // MIB,
        )
        times = [age * seconds / run.seconds for age in run.times]
        uses = [min(0.93 * request, max(INTERPRETER_MIB, use / SHRINK / MIB)) * MIB for use in run.uses]
        yield attrs.evolve(run, request=request * MIB, seconds=seconds, cpu_seconds=0, times=times, uses=uses)


def steps_of(run):
    points = [*zip(run.times, run.uses), (run.seconds, run.uses[-1])]
    return "follow:" + ":".join(f"{age:.2f}={use / MIB - INTERPRETER_MIB:.0f}" for age, use in points)


def drive(runs, launch, has_room, is_lost):
    """Returns the cores at work until the last job has started, as a Forecast has them, and the outcomes."""
    queue, running, outcomes = collections.deque(enumerate(runs)), {}, collections.Counter()
    start, until, work = time.monotonic(), None, 0.0
    while (queue or running) and not is_lost():
        while queue and has_room(queue[0][1], [job[1] for job, _ in running.values()]):
            job = queue.popleft()
            running[launch(*job)] = job, time.monotonic()
        until = until or (None if queue else time.monotonic())
        time.sleep(2.5 if IN_GUEST else 0.1)
        for poll in list(running):
            if outcome := poll():
                job, started = running.pop(poll)
                outcomes[outcome] += 1
                if outcome == "exited":
                    now = time.monotonic()
                    work += (
                        job[1].cpus
                        * job[1].seconds
                        * max(0, min(until or now, now) - started)
                        / (now - started)
                    )
                elif outcome in ("evicted", "refused"):
                    queue.appendleft(job)
    return work / ((until or time.monotonic()) - start), outcomes


def under_pilotcg(runs, way):
    settings = {
        "overbook": "auto" if way == "pause" else way,
        "on_shortage": "pause" if way == "pause" else "evict",
    }
    swap = swap_device() if way == "pause" else contextlib.nullcontext()
    with swap, Pilot("delegated" if IN_GUEST else "polling", mib=SLOT_MIB) as pilot:
        if way == "pause":
            (pilot.slot.path / "memory.swap.max").write_text("max")
        pilot.start({"pool": settings}, "--cpus", "9999")

        def launch(number, run):
            started = pilot.launch(
                steps_of(run), run.request // MIB, name=f"job{number}", cpus=run.cpus, wait="1h"
            )
            return lambda: None if started.is_running else started.outcome

        def has_room(run, running):  # a few wait at the head of the queue, so that a start takes no time
            return len(running) < len(pilot.status(fresh=False)["payloads"]) + WAITING

        work, outcomes = drive(runs, launch, has_room, lambda: False)
        limit = statistics.median_low(entry["pool"]["limit"] for entry in pilot.entries())
        outcomes["pauses"] = sum(entry["report"]["pauses"] for entry in pilot.entries())
        is_lost = bool(pilot.slot and pilot.slot.pilot.poll() is not None)
    policy = Policy.of({f"pool.{key}": value for key, value in settings.items()})
    forecast = replay.replay(runs, replay.Slot(SLOT_MIB * MIB, limit, 9999, 0.9), policy, 512 * MIB)
    return {
        "live": round(work, 2),
        "replay": round(forecast.cores_at_work, 2),
        "pilot lost": is_lost,
        **outcomes,
    }


def under_plain_cgroups(runs):
    slot = Slot("scope", SLOT_MIB)
    launch = plain_launcher(slot)
    try:
        work, outcomes = drive(
            runs,
            lambda _, run: launch(run.request // MIB, steps_of(run)),
            lambda run, running: sum(each.request for each in (run, *running)) <= 1.5 * SLOT_MIB * MIB,
            lambda: slot.pilot.poll() is not None,
        )
        return {"live": round(work, 2), "pilot lost": slot.pilot.poll() is not None, **outcomes}
    finally:
        slot.clean_up()


trace = Path(sys.argv[1])
jobs = list(scaled(trace))
for each in sys.argv[2:]:
    figures = under_plain_cgroups(jobs) if each == "plain" else under_pilotcg(jobs, each)
    Results(f"live-{trace.stem}-{each}").add(f"{trace.stem} {each}", figures)
