"""What `advise` predicts for 1.5 from a run at 1.0, against a real run at 1.5."""

import json
import sys

from results import Results
from support import workload
from support.pilots import Pilot

SLOT_MIB = 768
FACTOR = 1.5
TOLERANCE = 0.15


def predicted_rate(jobs):
    with Pilot("polling", mib=SLOT_MIB) as pilot:
        workload.through(pilot.start(None, "--cpus", "8"), jobs)
        forecasts = json.loads(pilot.cli("advise", "--json", pilot.state_dir).stdout)["forecasts"]
    return next(row["payloads_per_hour"] for row in forecasts if row["overbook"] == FACTOR)


def real_rate(jobs):
    with Pilot("polling", mib=SLOT_MIB) as pilot:
        tally = workload.through(pilot.start({"pool": {"overbook": FACTOR}}, "--cpus", "8"), jobs)
    return tally.outcomes["exited"] / tally.seconds * 3600


def main():
    results, errors = Results("advice"), []
    for seed in (5, 6, 7):
        jobs = workload.make(seed=seed, count=60, requests=[64, 96, 128], seconds=(6, 9))
        predicted, real = predicted_rate(jobs), real_rate(jobs)
        errors.append(predicted / real - 1)
        figures = {"predicted": round(predicted), "real": round(real), "error": round(errors[-1], 3)}
        results.add(f"seed {seed}", figures)
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
