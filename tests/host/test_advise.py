"""advise against a real run. This checks a prediction, and times nothing against a fixed bound."""

import json

import pytest
from support import workload


def test_a_journal_at_1_predicts_a_real_run_at_1_5(new_pilot):
    jobs = workload.make(seed=5, count=40, requests=[64, 96, 128], seconds=(1.5, 2.5))
    recorded = new_pilot("polling", None, "--cpus", "8", mib=768)
    workload.through(recorded, jobs)
    advice = json.loads(recorded.cli("advise", "--json", recorded.state_dir / "journal.jsonl").stdout)
    predicted = {row["overbook"]: row["payloads_per_hour"] for row in advice["forecasts"]}

    real = workload.through(new_pilot("polling", {"pool": {"overbook": 1.5}}, mib=768), jobs)
    assert predicted[1.5] == pytest.approx(real.outcomes["exited"] / real.seconds * 3600, rel=0.15)
    assert predicted[1.5] > 1.2 * predicted[1.0] and advice["recommended"] > 1
    assert "Recommended: overbook:" in recorded.cli("advise", recorded.state_dir).stdout
