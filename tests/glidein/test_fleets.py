"""The schedds' two switches, thrown under running jobs, and the three sources of a fleet's counts."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import MIB, ROOT, wait_for
from support.condor import IDLE, RUNNING, WITHOUT_PUSHES, Glidein, Job, ads, condor

from pilotcg.analysis import collector


@pytest.fixture(scope="module", autouse=True)
def schedd():
    os.environ["SITE_CONFIG"] = (ROOT / "config/schedd.config").read_text()


def cycles():
    return Path("/srv/site/log/NegotiatorLog").read_text().count("Finished Negotiation Cycle")


@contextlib.contextmanager
def switched(name):
    def reconfigure():
        before = (log := Path("/srv/site/log/SchedLog")).read_text().count("Got SIGHUP")
        subprocess.run(["pkill", "-HUP", "-x", "condor_schedd"], check=True)
        wait_for(lambda: log.read_text().count("Got SIGHUP") > before, "the schedd to read its settings")

    (copy := Path("/srv/site/condor_config.d", name)).write_text((ROOT / "config" / name).read_text())
    reconfigure()
    yield
    copy.unlink()
    reconfigure()


def statuses():
    return sorted(ad["JobStatus"] for ad in ads("condor_q"))


@pytest.mark.parametrize("factor", [2, "auto"])
def test_one_switch_stops_overbooking_and_the_other_lifts_limits(factor):
    prior = {
        "memory": 0.1,
        "cpus": 0.1,
        "kinds": ["pilot/128/1/ = 90 0.01; 1 3000 3600 3600;" + " 30" * 10 + ";" + " 0" * 10],
    }
    policy = {"pool": {"overbook": factor, "overbook_cpus": factor, "prior": prior}}
    mib = 256 if factor == 2 else 128
    gate, gone = f"/tmp/gate-{factor}", "leave_in_queue = false"
    with Glidein(policy, mib=512 if factor == 2 else 1024, config=WITHOUT_PUSHES) as glidein:
        first = Job(f"until:{gate}", mib, gone, count=4).await_event("Job executing", times=4)
        claimed_at = int(time.time())
        # One that ended much sooner than any in the prior would discredit that.
        wait_for(lambda: sum(each["wall_seconds"] > 3 for each in glidein.status()["payloads"]) == 4)
        wait_for(lambda: time.time() > claimed_at + 1, "the next second")
        with switched("no-overbooking.config"):
            second = Job(f"until:{gate}-2", mib, gone, count=4)
            Path(gate).touch()
            first.await_event("Normal termination (return value 0)", times=4)
            second.await_event("Job executing", times=2)
            enough = cycles() + 3
            wait_for(lambda: cycles() >= enough, "further negotiation cycles")
            assert statuses() == [IDLE, IDLE, RUNNING, RUNNING]
        second.await_event("Job executing", times=4)
        Path(f"{gate}-2").touch()
        second.await_event("Normal termination (return value 0)", times=4)
        assert "evicted" not in first.text("log") + second.text("log")
        if factor == 2:
            limited = glidein.payload_of(Job("hold", 128))
            with switched("no-limits.config"):
                job = Job("hold", 128)
                glidein.payload_of(job)
                assert Job("alloc:170 sleep:1", 128).finished()["ExitCode"] == 0
            limits = [each["memory"]["limit"] for each in glidein.status()["payloads"]]
            assert limits[0] == limited["memory"]["limit"] == 128 * MIB != limits[1]
            condor("condor_vacate_job", "-fast", job.id)
            job.await_event("Job executing", times=2)
            assert glidein.payload_of(job)["memory"]["limit"] == 128 * MIB


def test_logs_history_and_the_collector_give_the_same_counts():
    def counts(text):
        command = [sys.executable, "-m", "pilotcg", "fleet", "--json", "--by", "entry"]
        rows = json.loads(subprocess.check_output(command, input=text, text=True))["groups"]
        return {row["name"]: (row["pilots"], row["pilots_lost"], row["outcomes"]) for row in rows}

    def from_the_collector():
        return counts(condor("sh", "-c", collector.COMMAND))

    glidein = Glidein(mib=1024, config="UPDATE_INTERVAL = 5", GLIDEIN_CPUS=4, GLIDEIN_Entry_Name="whole")
    ad = Job("exit:0", 128).finished()
    assert [ad[f"ChirpPilotcg{name}"] for name in ("Class", "Overbook", "OverbookCpus")] == [
        "guaranteed",
        1.5,
        1,
    ]
    Job("alloc:300 hold", 128).await_event("Job was held")
    glidein.payload_of(stays := Job("alloc:500 until:/tmp/end", 640), at_least=500 * MIB)
    evicted = Job("alloc:500 until:/tmp/end", 640).await_event("not its fault")
    Path("/tmp/end").touch()
    stays.finished(), evicted.finished()
    whole = {"whole": (1, 0, {"exited": 3, "memory_limit": 1, "evicted": 1})}
    wait_for(lambda: from_the_collector() == whole, "the collector to hear of them all")
    condor("condor_qedit", "-constraint", "true", "LeaveJobInQueue", "false")
    wait_for(lambda: len(ads("condor_q")) == 1, "the ended jobs to reach the history")
    logs = glidein.shut_down()

    preempted = Glidein(GLIDEIN_Entry_Name="preempted")
    preempted.payload_of(lost := Job("hold", 128, "job_lease_duration = 20"))
    logs += preempted.kill()
    lost.await_status(IDLE)
    assert counts(logs) == {**whole, "preempted": (1, 1, {})}
    found = counts(condor("condor_q", "-long") + condor("condor_history", "-long"))
    assert {name: found[name] for name in ("whole", "preempted")} == {
        **whole,
        "preempted": (1, 1, {"interrupted": 1}),
    }
