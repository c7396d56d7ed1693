"""Reads job traces: one job on each line, with `kind`, `request`, `cpus`, `seconds`, `cpu_seconds` and `profile`."""

import json

from pilotcg.analysis.replayed_pilot import Slot
from pilotcg.analysis.runs import Run, core_seconds
from pilotcg.base.units import GIB

HOUR = 3600
_OTHERS = ["epi-sim", "ams-io", "icecube-4c", "cms-wprime", "cms-gen-8c"]
# Each trace's share of the core time. The proportions are assumed.
MIXES = {
    "production": dict.fromkeys(["atlas-1c", "atlas-8c-a", "atlas-4to16c"], 7 / 3)
    | dict.fromkeys([*_OTHERS, "cms-crab-2025"], 1 / 2),
    "open": dict.fromkeys(["atlas-1c", "atlas-8c-a", *_OTHERS, "cms-crab-2017"], 1),
    "analysis": dict.fromkeys(["cms-crab-2017", "cms-crab-2018", "cms-crab-2025"], 1),
}


def slot_of(cores):
    """A pilot of a day, with 2 GiB a core, of which it keeps a twentieth for itself."""
    return Slot(2 * GIB * cores, int(1.9 * GIB * cores), cores, 0.9, 24 * HOUR)


def as_run(row, owner):
    seconds, request = row["seconds"], row["request"]
    times, uses = zip(*((age, min(use, request)) for age, use in row["profile"]))
    if len(times) == 2 and uses[0] == uses[1]:  # only the peak is known
        times, uses = (0, seconds / 10, seconds), (0, 0.95 * uses[0], uses[0])
    cpu_seconds = row["cpus"] * seconds if row["cpu_seconds"] is None else row["cpu_seconds"]
    return Run(
        request, 0, seconds, cpu_seconds, times, uses, True, row["cpus"], owner=owner, kind_name=row["kind"]
    )


def load(path, slot):
    """The jobs that fit, and last at most half of the pilot's life."""
    with open(path) as file:
        runs = [
            as_run(row, path.stem) for row in map(json.loads, file) if 0 < row["seconds"] <= slot.lifetime / 2
        ]
    return [
        run
        for run in runs
        if run.cpus <= slot.cpus and run.request <= slot.allocation and run.peak < slot.limit
    ]


def history(directory, name, slot):
    """A mix, or one trace. Each trace is repeated or thinned to its share."""
    runs = []
    for trace, share in MIXES.get(name, {name: None}).items():
        own = load(directory / f"{trace}.jsonl", slot)
        count = round(len(own) * share * 4000 * HOUR / core_seconds(own)) if share else len(own)
        runs += [own[n * len(own) // count] for n in range(count)]
    return runs
