"""The steps of docs/rolling-out.md, with its own commands, on a real pool. The tests run in order."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, wait_for
from support.condor import Glidein, Job, ads, condor

DESK = Path("/tmp/desk")
STEPS = (ROOT / "docs/rolling-out.md").read_text().split("\n## ")
BUSY = ["/usr/bin/awk", "BEGIN{while(i++<8e7);}"]  # history counts whole seconds of CPU time
IN_HISTORY = "leave_in_queue = false"


@pytest.fixture(scope="module", autouse=True)
def desk():
    os.environ["SITE_CONFIG"] = (ROOT / "config/schedd.config").read_text()
    (DESK / "logs").mkdir(parents=True)


def shell(line):
    pilotcg = f'pilotcg() {{ PYTHONPATH={ROOT}/src {sys.executable} -m pilotcg "$@"; }}'
    return condor("bash", "-ec", f"{pilotcg}\n{line}", cwd=DESK)


def follow(step):
    return [shell(line) for line in re.findall(r"^    (.+)", STEPS[step], re.MULTILINE)]


def finish(count, command="alloc:30 sleep:0.5"):
    Job(command, 128, IN_HISTORY, count).await_event("Job terminated", times=count)
    wait_for(lambda: not ads("condor_q"), "the jobs to reach the history")


def test_history_from_before_pilotcg_gives_a_policy():
    with Glidein(before="true", GLIDEIN_CPUS=4):
        Job("exit:3", 128, IN_HISTORY).await_event("Job terminated")
        finish(31)
    assert follow(1)[1].splitlines()[-1].startswith("Recommended: ")
    for form in ("-long", "-json", "-jsonl"):
        found = json.loads(shell(f"condor_history {form} | pilotcg advise --memory 1G --cpus 4 --json"))
        assert (found["payloads"], found["left_out"]) == (31, {"failed": 1})
        assert found["assumed"] == {"shape": 31, "stale_peak": 31}


def test_observing_gives_exact_peaks():
    glidein = Glidein(GLIDEIN_CPUS=4, PILOTCG_OBSERVE="True", GLIDEIN_Entry_Name="first")
    finish(30)
    wait_for(lambda: not glidein.status()["payloads"], "the startd to say how they ended")
    (DESK / "logs/job.1.0.err").write_text(glidein.shut_down())
    summary, _, advice = follow(2)
    assert "would have ended none" in summary
    assert summary.startswith("30 payloads: 30 exited") and "30 jobs, of the 30" in advice
    assert 0.2 < yaml.safe_load((DESK / "policy.yaml").read_text())["pool"]["prior"]["memory"] < 0.5


def test_a_killed_glidein_counts_against_its_factor_in_logs_and_in_history():
    follow(3)
    policy = yaml.safe_load((DESK / "policy.yaml").read_text())
    doomed = Glidein(policy, PILOTCG_OVERBOOK=2, PILOTCG_OVERBOOK_CPUS=1, GLIDEIN_Entry_Name="second")
    finish(2, BUSY)
    lost = Job("until:/tmp/go-on", 128, f"{IN_HISTORY}\njob_lease_duration = 20")
    doomed.payload_of(lost)
    (DESK / "logs/job.2.0.err").write_text(doomed.kill())
    Path("/tmp/go-on").touch()
    glidein = Glidein(policy, PILOTCG_OVERBOOK=1.5, PILOTCG_OVERBOOK_CPUS=1, GLIDEIN_Entry_Name="second")
    lost.await_event("Job terminated")
    finish(2, BUSY)
    (DESK / "logs/job.3.0.err").write_text(glidein.shut_down())

    _, by_factor, by_entry, by_owner, advice = follow(5)
    assert re.search(r"pilot / observing +1 +0 +30 ", by_owner)
    assert (
        "too little data" in by_factor
        and re.search(r"second +2 +1 +6 ", by_entry)
        and "REALLY LOST" in advice
    )
    for source, in_the_killed_one in {"logs": {}, "jobs.txt": {"exited": 2, "interrupted": 1}}.items():
        found = json.loads(shell(f"pilotcg fleet --json --by factor {source}"))
        assert {
            row["name"]: (row["pilots"], row["pilots_lost"], row["outcomes"]) for row in found["groups"]
        } == {
            "observing": (1, 0, {"exited": 30}),
            "memory 2, cores 1": (1, 1, in_the_killed_one),
            "memory 1.5, cores 1": (1, 0, {"exited": 3}),
        }
