"""The claim is the booking: a job that the startd has taken is never turned away, and no claim is cut off."""

import collections
import json
import random
import subprocess

from support import wait_for
from support.condor import STATE, WITHOUT_PUSHES, WORK, Glidein, Job, ads, condor

from pilotcg.wire import journal

AUTO = {"PILOTCG_OVERBOOK": "auto", "PILOTCG_OVERBOOK_CPUS": "auto"}


def test_200_short_jobs_on_auto_are_never_refused_and_start_again_only_after_an_eviction():
    """Most use a fifth of their request. The others use most of it, and all are of one kind."""
    dice = random.Random(1)
    uses = "\n".join(f"{dice.choice([40] * 5 + [200])}, {dice.uniform(1, 4):.1f}" for _ in range(200))
    with Glidein(mib=1024, config=WITHOUT_PUSHES, GLIDEIN_CPUS=4, LAB_SECONDS_TO_DIE=1500, **AUTO) as glidein:
        jobs = Job("alloc:$(mib):0.002 sleep:$(seconds)", 256, count=f"mib, seconds from (\n{uses}\n)")
        jobs.await_event("Job terminated", times=200)
        status, log = glidein.status(), glidein.log()
        reports = [entry["report"] for entry in journal.entries_at(str(STATE))]
        evictions = collections.Counter(
            report["job_id"] for report in reports if report["outcome"] == "evicted"
        )
        starts = {ad["GlobalJobId"]: ad["NumShadowStarts"] for ad in ads("condor_q")}
    print(json.dumps(status["totals"]))
    assert status["totals"]["outcomes"]["exited"] == 200 and "refused" not in status["totals"]["outcomes"]
    assert {job: count for job, count in starts.items() if count > 1 + evictions[job]} == {}
    assert status["totals"]["most_booked"] > status["pool"]["allocation"]
    # A reconfiguration would draw another broker, and leave the claims with a dead address.
    assert "SIGHUP" not in log and log.count("registered with CCB server") == 1


def test_a_claim_that_can_no_longer_be_covered_ends_with_its_job(tmp_path):
    """A payload that the pilot starts with a claim of its own overfills the pool, as a falling factor would."""
    (tmp_path / "job.ad").write_text('GlobalJobId = "other"')
    (tmp_path / "machine.ad").write_text('Name = "other"\nMemory = 768')
    environment = {"_CONDOR_JOB_AD": tmp_path / "job.ad", "_CONDOR_MACHINE_AD": tmp_path / "machine.ad"}
    with Glidein(mib=1024, GLIDEIN_CPUS=2, PILOTCG_OVERBOOK=1) as glidein:
        jobs = Job(f"until:{tmp_path}/end$(Process)", 512, "request_cpus = 2", count=2)
        glidein.payload_of(jobs)
        startd = ["condor_status", "-direct", glidein.main_slot()["MyAddress"], "-af", "PilotcgEndsClaim"]
        wrapper = WORK / "condor_config.d/pilotcg.d/job-wrapper"
        with subprocess.Popen([wrapper, "/bin/cat"], env=environment, stdin=subprocess.PIPE):
            wait_for(lambda: "true" in condor(*startd), "the startd to hear")
            (tmp_path / "end0").touch()
            wait_for(lambda: len(condor(*startd).splitlines()) == 1, "the slot of that claim to go")
            assert [ad.get("NumShadowStarts", 0) for ad in ads("condor_q")] == [1, 0]
        (tmp_path / "end1").touch()
        Job("exit:0", 128).finished()  # its claim makes the startd report the room
        jobs.await_event("Job terminated", times=2)
