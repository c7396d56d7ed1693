"""How full a stock glidein stays on a mixed queue, on real HTCondor without emulation."""

import os
import random
import time

from results import Results
from support.condor import STATE, VERSION, Glidein, Job

from pilotcg.wire import client

CORES, MIB, NEGOTIATION_SECONDS, STARTS = 32, 8000, 20, 100
# Request and use in MiB, and cores. A pilot full of the first kind can be booked, but does not fit.
HUNGRY, SMALL, WIDE = (384, 320, 1), (256, 40, 1), (256, 80, 2)
MIX = [HUNGRY] * 10 + [SMALL] * 2 + [WIDE]


def submit():
    dice = random.Random(1)
    for request, use, cores in dice.choices(MIX, k=2 * STARTS):
        steps = f"sleep:{dice.randint(40, 80)} alloc:{use}:0.01 sleep:{dice.randint(180, 300)}"
        Job(steps, request, f"request_cpus = {cores}")
    Job("alloc:40 sleep:300", 256, count=STARTS)  # so that one that fits is always waiting


def started(samples):
    return len(set().union(*(running for *_, running in samples)))


def watch():
    """The time, the booked cores, the evictions so far and the running payloads, each second once it is full."""
    samples = []
    while started(samples) < STARTS:
        status = client.ask(str(STATE), {"op": "status", "fresh": False})["status"]
        booked, evictions = status["pool"]["booked_cpus"], status["totals"]["outcomes"].get("evicted", 0)
        if samples or booked == CORES:
            samples.append((time.monotonic(), booked, evictions, {each["id"] for each in status["payloads"]}))
        time.sleep(1)
    return samples


def seconds_to_next_start(samples):
    for before, (evicted_at, _, evictions, running) in zip(samples, samples[1:]):
        if evictions > before[2]:
            starts = (at for at, _, _, later in samples if at > evicted_at and later - running)
            if started_at := next(starts, None):
                yield round(started_at - evicted_at)


def main():
    os.environ["SITE_CONFIG"] = f"NEGOTIATOR_INTERVAL = {NEGOTIATION_SECONDS}"
    with Glidein(mib=MIB, GLIDEIN_CPUS=CORES):
        submit()
        samples, results = watch(), Results("matching")
    core_seconds = sum((after[0] - before[0]) * before[1] for before, after in zip(samples, samples[1:]))
    results.add("HTCondor", ".".join(map(str, VERSION)))
    results.add("share of cores booked", round(core_seconds / CORES / (samples[-1][0] - samples[0][0]), 3))
    results.add("evictions", samples[-1][2])
    results.add("jobs started", started(samples))
    results.add("seconds from an eviction to the next start", list(seconds_to_next_start(samples)))


if __name__ == "__main__":
    main()
