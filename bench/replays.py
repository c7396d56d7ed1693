"""`replays.py DIRECTORY`: each policy on each trace in it, against the oracle.

A trace's slot has 64 GiB, unless its file is named NAME@GIB.jsonl.
"""

import statistics
import sys
from pathlib import Path

import oracle
import traces
from results import Results

from pilotcg.analysis import replay
from pilotcg.policy.keys import AUTO, Policy

SEEDS, UNBOUNDED = (1, 2, 3), 1e6
LARGER_SLOTS = {"chtc": 256}
# name: the policy, and whether there are only as many cores as 2 GiB each gives
POLICIES = {
    "factor 1.5": (Policy(overbook=1.5), False),
    "factor 3": (Policy(overbook=3), False),
    "auto": (Policy(overbook=AUTO), False),
    "auto and pause": (Policy(overbook=AUTO, on_shortage="pause"), False),
    "factor 1.5, cores bound": (Policy(overbook=1.5), True),
    "both auto, cores bound": (Policy(overbook=AUTO, overbook_cpus=AUTO), True),
}


def measure(path, gib):
    """For each policy: its gain over factor 1.0, its loss and the oracle's gain, as means over the orders."""
    rows = {name: [] for name in POLICIES}
    for seed in SEEDS:
        runs = traces.load(path, gib, seed)
        for is_bound in (False, True) if len(runs) >= 30 else ():
            slot = traces.slot_of(gib, gib / 2 if is_bound else UNBOUNDED)
            base, best = replay.replay(runs, slot, Policy()).cores_at_work, oracle.cores_at_work(runs, slot)
            for name, (policy, bound) in POLICIES.items():
                if bound == is_bound:
                    found = replay.replay(runs, slot, policy, swap=slot.allocation // 2)
                    rows[name].append((found.cores_at_work / base, found.work_lost, best / base))
    return {
        name: [round(statistics.fmean(each), 4) for each in zip(*found)]
        for name, found in rows.items()
        if found
    }


results = Results("traces")
for label in ("own slots", "16 GiB"):
    found = {}
    for path in sorted(Path(sys.argv[1]).glob("*.jsonl")):
        name, _, size = path.stem.partition("@")
        found[name] = measure(path, 16 if label == "16 GiB" else float(size or LARGER_SLOTS.get(name, 64)))
    for policy in POLICIES:
        row = {name: figures[policy] for name, figures in found.items() if figures}
        share = statistics.fmean(gain / best for gain, _, best in row.values())
        results.add(f"{label}: {policy}", {**row, "share of the oracle": round(share, 3)})
