"""A real HTCondor site with a real glidein in it, which runs pilotcg from the tarball."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import yaml

from pilotcg.wire import client, journal
from support import ROOT, glidein, wait_for
from support.pilots import steps

WORK = Path("/srv/glidein")
STATE = WORK / "pilotcg-state"
GLIDEINWMS_TIMERS = "UPDATE_INTERVAL = $RANDOM_INTEGER(270, 370, 1)\nPOLLING_INTERVAL = 5\n"
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5


def condor(*command, **options):
    environment = {"CONDOR_CONFIG": "/srv/site/config", "PATH": "/usr/bin:/usr/sbin", "HOME": "/home/pilot"}
    arguments = list(map(str, command))
    return subprocess.run(
        arguments,
        env=environment,
        user="pilot",
        group="pilot",
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    ).stdout


def ads(*command):
    return json.loads(condor(*command, "-json") or "[]")


class Job:
    def __init__(self, command, memory, lines="", count=1):
        self.directory = Path(tempfile.mkdtemp())
        shutil.chown(self.directory, "pilot")
        executable, *arguments = steps(command) if isinstance(command, str) else command
        description = f"""
            executable = {executable}
            arguments = {" ".join(arguments)}
            transfer_executable = false
            should_transfer_files = yes
            request_memory = {memory}
            request_disk = 20M
            output = out
            error = err
            log = log
            leave_in_queue = JobStatus == 4
            {lines}
            queue {count}
        """
        self.id = condor("condor_submit", "-terse", "-", input=description, cwd=self.directory).split()[0]

    def text(self, name):
        return (self.directory / name).read_text()

    @property
    def ad(self):
        return next(iter(ads("condor_q", self.id)), {})

    def await_event(self, words, times=1):
        """Reading the job's log costs far less than asking the schedd."""
        for count in range(1, times + 1):
            wait_for(lambda n=count: self.text("log").count(words) >= n, f"{words!r} in {self.directory}/log")
        return self

    def await_status(self, status):
        return wait_for(
            lambda: (ad := self.ad).get("JobStatus") == status and ad, f"job {self.id} to reach {status}"
        )

    def finished(self):
        return self.await_event("Job terminated").await_status(COMPLETED)


class Glidein:
    def __init__(self, policy, site_socket="/nonexistent", mib=768, config="", **attributes):
        for stale in ("pilotcg-state", "condor_config.d", "pilot.log", "pilot.err"):
            subprocess.run(["rm", "-rf", WORK / stale], check=True)
        glidein.prepare(
            WORK,
            **{
                "GLIDEIN_CPUS": 2,
                "GLIDEIN_OVERLOAD_MEMORY": 1.5,
                "GLIDEIN_OVERLOAD_ENABLED": "True",
                "PILOTCG_POLICY": WORK / "policy.yaml",
                **attributes,
            },
        )
        (WORK / "policy.yaml").write_text(yaml.safe_dump(policy))
        scripts = {
            WORK / "setup": "echo GLIDEIN_STARTUP_PID $PPID >>glidein_config\n"
            f"PILOTCG_SITE_SOCKET={site_socket} exec pilotcg/glidein/pilotcg_setup.sh glidein_config client",
            WORK / "cleanup": "exec .gwms.d/exec/cleanup/pilotcg_cleanup.sh glidein_config",
        }
        for path, text in scripts.items():
            path.write_text(f"#!/bin/sh\ncd {WORK}\n{text}\n")
            path.chmod(0o755)
        subprocess.run(
            [ROOT / "scripts/lab/condor-pool", *scripts],
            check=True,
            env={
                **os.environ,
                "PATH": "/usr/sbin:/usr/bin",
                "PILOT_MEMORY": str(mib),
                "GLIDEIN_CONFIG": config,
            },
        )
        (self.ad,) = ads("condor_q", "-constraint", "IsPilot")

    def status(self):
        return client.ask(str(STATE), {"op": "status", "fresh": True})["status"]

    def payload_of(self, job, at_least=0):
        def find():
            return next(
                (
                    p
                    for p in self.status()["payloads"]
                    if p["name"] == job.id and p["memory"]["used"] >= at_least
                ),
                None,
            )

        return wait_for(find, f"job {job.id} to run")

    def report_of(self, payload):
        reports = (entry["report"] for entry in journal.Reader(journal.files_at(str(STATE))))
        return next(report for report in reports if report["id"] == payload["id"])

    def slots(self):
        return ads("condor_status", "-constraint", "PilotcgMode =!= undefined")

    def assert_alive(self):
        (ad,) = ads("condor_q", "-constraint", "IsPilot")
        assert (ad["JobStatus"], ad["NumShadowStarts"]) == (RUNNING, 1)

    def shut_down(self):
        """As glideinWMS does on SIGTERM. Returns the glidein's standard error."""
        pids = subprocess.check_output(["pgrep", "-u", "pilot", "-x", "condor_master"], text=True)
        os.kill(int(pids), signal.SIGQUIT)
        wait_for(lambda: "Job terminated" in (WORK / "pilot.log").read_text(), "the pilot to end")
        self.remove_jobs()
        return (WORK / "pilot.err").read_text()

    def remove(self):
        condor("condor_rm", self.ad["ClusterId"])
        wait_for(lambda: not ads("condor_q", "-constraint", "IsPilot"), "the pilot to leave")
        self.remove_jobs()

    def remove_jobs(self):
        subprocess.run(
            ["condor_rm", "-all"],
            env={**os.environ, "CONDOR_CONFIG": "/srv/site/config"},
            capture_output=True,
        )
