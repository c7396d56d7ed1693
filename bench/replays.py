"""`replays.py DIRECTORY [TABLE]...`: the traces in it, and made-up shapes, under each policy.

The tables are `day`, `two-days`, `node` and `endless`. In the last, a trace's slot has 64 GiB unless its file is
named NAME@GIB.jsonl.
"""

import multiprocessing
import statistics
import sys
from pathlib import Path

import attrs
import shapes
import traces
from results import Results

from pilotcg.analysis import replay
from pilotcg.policy.keys import AUTO, Policy

DIRECTORY, HOUR = Path(sys.argv[1]), 3600
BOTH_AUTO = Policy(overbook=AUTO, overbook_cpus=AUTO)
MORTAL_SLOTS = {"day": (16, 8, 24 * HOUR), "two-days": (16, 8, 48 * HOUR), "node": (128, 64, 24 * HOUR)}
MORTAL_POLICIES = {
    "1.25 and 1.25": Policy(overbook=1.25, overbook_cpus=1.25),
    "2 and 1.125": Policy(overbook=2, overbook_cpus=1.125),
    "auto": BOTH_AUTO,
}
SEEDS, UNBOUNDED, LARGER_SLOTS = (1, 2, 3), 1e6, {"chtc": 256}
# name: the policy, and whether there are only as many cores as 2 GiB each gives
ENDLESS_POLICIES = {
    "auto": (Policy(overbook=AUTO), False),
    "auto and pause": (Policy(overbook=AUTO, on_shortage="pause"), False),
    "both auto, cores bound": (BOTH_AUTO, True),
}
CMS = sorted(DIRECTORY.glob("cms-crab-*.jsonl"))


def cell(found, base):
    work = found.cores_at_work / base.cores_at_work
    return [round(work, 3), round(found.work_lost, 4), round(found.slowdown / base.slowdown, 3)]


def mortal(table, workload):
    """For each policy: the work over that without overbooking, the share lost, and how much longer jobs took."""
    slot, queues = traces.slot_of(*MORTAL_SLOTS[table]), ()
    if workload in CMS:
        runs = traces.load(workload, 16, seed=0)
    else:
        queues = [
            shapes.queue(workload, seed, slot.cpus // 8) for seed in range(replay.PILOTS * 8 // slot.cpus)
        ]
        runs = queues[0]
    base = replay.replay(runs, slot, Policy(), queues=queues)
    found = {
        name: replay.replay(runs, slot, policy, queues=queues) for name, policy in MORTAL_POLICIES.items()
    }
    if workload in CMS:
        found["auto with a prior"] = replay.with_prior_from_others(runs, slot, BOTH_AUTO)
    elif CMS:
        prior = replay.prior_from(traces.load(CMS[-1], 16, seed=0))
        found["auto with a prior"] = replay.replay(
            runs, slot, attrs.evolve(BOTH_AUTO, prior=prior), queues=queues
        )
    return f"{table}: {getattr(workload, 'stem', workload)}", {
        name: cell(each, base) for name, each in found.items()
    }


def endless(path, gib):
    """The same, as means over the orders."""
    cells = {name: [] for name in ENDLESS_POLICIES}
    for runs in (traces.load(path, gib, seed) for seed in SEEDS):
        for is_bound in (False, True) if len(runs) >= 30 else ():
            slot = traces.slot_of(gib, gib / 2 if is_bound else UNBOUNDED)
            base = replay.replay(runs, slot, Policy())
            for name, (policy, bound) in ENDLESS_POLICIES.items():
                if bound == is_bound:
                    cells[name].append(cell(replay.replay(runs, slot, policy, slot.allocation // 2), base))
    means = {
        name: [round(statistics.fmean(each), 4) for each in zip(*found)] for name, found in cells.items()
    }
    return f"endless, {gib:g} GiB: {path.stem}", means


def tasks(table):
    if table != "endless":
        return [(mortal, table, workload) for workload in (*CMS, *shapes.SHAPES)]
    paths = sorted(set(DIRECTORY.glob("*.jsonl")) - set(CMS))
    own = [(path, float(path.stem.partition("@")[2] or LARGER_SLOTS.get(path.stem, 64))) for path in paths]
    return [(endless, *each) for each in (*own, *((path, 16) for path in paths))]


def perform(task):
    return task[0](*task[1:])


if __name__ == "__main__":
    results, tables = Results("traces"), sys.argv[2:] or [*MORTAL_SLOTS, "endless"]
    with multiprocessing.Pool() as workers:
        for label, figures in workers.imap(perform, [task for table in tables for task in tasks(table)]):
            results.add(label, figures)
