"""What `advise` predicts for 1.5 from a run at 1.0, against a real run at 1.5."""

import json
import sys

from results import Results
from support import workload
from support.pilots import Pilot

SLOT_MIB = 768
FACTOR = 1.5
TOLERANCE = 0.15
LEAST_GAIN = 1.2


def predicted_rates(jobs):
    with Pilot("polling", mib=SLOT_MIB) as pilot:
        workload.through(pilot.start(None, "--cpus", "64"), jobs)
        forecasts = json.loads(pilot.cli("advise", "--json", pilot.state_dir).stdout)["forecasts"]
    return {row["overbook"]: row["payloads_per_hour"] for row in forecasts}


def real_rate(jobs):
    with Pilot("polling", mib=SLOT_MIB) as pilot:
        tally = workload.through(pilot.start({"pool": {"overbook": FACTOR}}, "--cpus", "64"), jobs)
    return tally.outcomes["exited"] / tally.seconds * 3600


def main():
    results, errors, gains = Results("advice"), [], []
    for seed in (5, 6, 7):
        jobs = workload.make(seed=seed, count=60, requests=[64, 96, 128], seconds=(6, 9))
        predicted, real = predicted_rates(jobs), real_rate(jobs)
        errors.append(predicted[FACTOR] / real - 1)
        gains.append(predicted[FACTOR] / predicted[1.0])
        figures = {"predicted": predicted[FACTOR], "real": real, "error": errors[-1], "gain": gains[-1]}
        results.add(f"seed {seed}", {name: round(value, 3) for name, value in figures.items()})
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")
    if min(gains) <= LEAST_GAIN:
        sys.exit(f"a predicted gain is no more than {LEAST_GAIN}")


if __name__ == "__main__":
    main()
