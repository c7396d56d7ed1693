"""`replays.py DIRECTORY [WORKLOAD[@CORES]]...`: the useful share and the share lost, as means over three seeds."""

import multiprocessing
import statistics
import sys
from pathlib import Path

import attrs
import traces
from results import Results

from pilotcg.analysis import replay
from pilotcg.analysis.runs import prior_from
from pilotcg.policy.keys import AUTO, Policy

BOTH_AUTO = Policy(overbook=AUTO, overbook_cpus=AUTO)
SHORT = ["eager", "sarek", "chtc@64", "cms-lobster"]
WORKLOADS = [*traces.MIXES, *SHORT, *(f"{mix}@64" for mix in traces.MIXES)]


def measure(directory, name):
    trace, _, cores = name.partition("@")
    slot = traces.slot_of(int(cores or 8))
    whole = replay.workload_for(traces.history(directory, trace, slot), slot)
    half, others = whole.halves()
    trials = {
        "none": (whole, slot, Policy()),
        "1.25 and 1.25": (whole, slot, Policy(overbook=1.25, overbook_cpus=1.25)),
        "auto": (whole, slot, BOTH_AUTO),
        "auto with a prior": (half, slot, warm := attrs.evolve(BOTH_AUTO, prior=prior_from(others))),
        "the same, polling": (half, attrs.evolve(slot, has_cpu_classes=False), warm),
    }
    cells = {}
    for label, trial in trials.items():
        found = [replay.replay(*trial, effort=1e6, seed=seed).forecast() for seed in range(3)]
        cells[label] = [
            round(statistics.fmean(getattr(each, key) for each in found), 3)
            for key in ("useful", "work_lost")
        ]
    return name, cells


def perform(name):
    return measure(Path(sys.argv[1]), name)


if __name__ == "__main__":
    results = Results("traces")
    with multiprocessing.Pool() as workers:
        for name, cells in workers.imap(perform, sys.argv[2:] or WORKLOADS):
            results.add(name, cells)
