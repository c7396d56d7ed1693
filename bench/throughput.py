"""Payloads finished per minute in one slot, under pilotcg and under plain sub-cgroups."""

import itertools
import subprocess

from results import Results
from support import MIB, counters, workload
from support.pilots import Pilot, steps
from support.slots import Slot

SLOT_MIB = 1536
FACTORS = (1.0, 1.5, 2.0)
JOBS = workload.make(seed=11, count=60, requests=[128, 192, 256], seconds=(40, 70))


def under_pilotcg(factor):
    with Pilot("delegated", mib=SLOT_MIB) as pilot:
        result = workload.through(pilot.start({"pool": {"overbook": factor}}), JOBS)
        return result, pilot.slot.pilot.poll() is not None


def under_plain_cgroups(factor):
    """As pilots make them today: each payload's limit directly under the slot's."""
    slot, numbers = Slot("scope", SLOT_MIB), itertools.count()

    def launch(request, text):
        cgroup = slot.path / f"job{next(numbers)}"
        cgroup.mkdir()
        (cgroup / "memory.max").write_text(str(request * MIB))
        (cgroup / "memory.oom.group").write_text("1")
        process = subprocess.Popen(steps(text), preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"))

        def outcome():
            if process.poll() is None:
                return None
            hit_its_own = counters(cgroup / "memory.events.local")["oom"]
            return "exited" if process.returncode == 0 else "memory_limit" if hit_its_own else "evicted"

        return outcome

    def is_lost():
        return slot.pilot.poll() is not None

    try:
        return workload.drive(JOBS, SLOT_MIB * factor, launch, is_lost), is_lost()
    finally:
        slot.clean_up()


def main():
    results = Results("throughput")
    for factor, way in itertools.product(FACTORS, (under_pilotcg, under_plain_cgroups)):
        tally, pilot_lost = way(factor)
        figures = {
            "way": way.__name__,
            "factor": factor,
            "per minute": round(tally.steady_rate * 60, 1),
            "work lost": round(tally.work_lost, 3),
            "pilot lost": pilot_lost,
            "seconds": round(tally.seconds),
            "outcomes": tally.outcomes,
        }
        results.add(f"{way.__name__} {factor}", figures)


if __name__ == "__main__":
    main()
