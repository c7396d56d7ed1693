"""A real HTCondor pool with a glidein in it, which runs pilotcg from the tarball.

In the guest the glidein is a job of the site's, and gets a cgroup. Under `native` it is a plain process.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import yaml

from pilotcg.wire import client, journal
from support import IN_GUEST, ROOT, glidein, wait_for
from support.pilots import steps

WORK = Path("/srv/glidein")
STATE = WORK / "pilotcg-state"
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
VERSION = tuple(map(int, re.findall(r"\d+", subprocess.check_output("condor_version", text=True))[:3]))
HEEDS_PUSHES = VERSION >= (25, 11)
# For tests of what reaches the collector when no job starts or ends.
WITHOUT_PUSHES = "" if HEEDS_PUSHES else "UPDATE_INTERVAL = 5\n"


def condor(*command, check=True, **options):
    environment = {"CONDOR_CONFIG": "/srv/site/config", "PATH": "/usr/bin:/usr/sbin", "HOME": "/home/pilot"}
    user = {"user": "pilot", "group": "pilot"} if IN_GUEST else {}
    return subprocess.run(
        list(map(str, command)),
        env=environment,
        check=check,
        stdout=subprocess.PIPE,
        text=True,
        **user,
        **options,
    ).stdout


def recipe(name):
    return (ROOT / "config" / f"{name}.sub").read_text()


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

        def events():
            return sum(words in event for event in self.text("log").split("\n...\n"))

        for count in range(1, times + 1):
            wait_for(lambda n=count: events() >= n, f"{words!r} in {self.directory}/log")
        return self

    def await_status(self, status):
        return wait_for(
            lambda: (ad := self.ad).get("JobStatus") == status and ad, f"job {self.id} to reach {status}"
        )

    def finished(self):
        return self.await_event("Job terminated").await_status(COMPLETED)


class Glidein:
    """By default a partitionable one with two cores, whose memory glideinWMS overloads by half.

    `before` runs in the work directory in place of pilotcg's setup script.
    """

    def __init__(
        self, policy=None, site_socket="/nonexistent", mib=768, config="", before=None, **attributes
    ):
        subprocess.run([ROOT / "scripts/lab/condor-pool"], check=True)
        shutil.rmtree(WORK, ignore_errors=True)
        glidein.prepare(
            WORK,
            **{
                "SLOTS_LAYOUT": "partitionable",
                "GLIDEIN_CPUS": 2,
                "GLIDEIN_MaxMemMBs": "" if IN_GUEST else mib,
                "GLIDEIN_OVERLOAD_MEMORY": 1.5,
                "GLIDEIN_OVERLOAD_ENABLED": "True",
                "PILOTCG_POLICY": WORK / "policy.yaml",
                "PILOTCG_REQUIRED": "True",
                **attributes,
            },
        )
        (WORK / "policy.yaml").write_text(yaml.safe_dump(policy or {}))
        (WORK / "more.config").write_text(config)
        before = before or f'PILOTCG_SITE_SOCKET={site_socket} exec pilotcg/glidein/pilotcg_setup.sh "$@"'
        (WORK / "setup").write_text(f"#!/bin/sh\n{before}\n")
        (WORK / "setup").chmod(0o755)
        command = [ROOT / "scripts/lab/glidein", WORK, WORK / "setup"]
        if IN_GUEST:
            self._submit(command, mib)
        else:
            with open(WORK / "pilot.err", "w") as errors:
                self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        wait_for(lambda: self.has_ended() or self.slots(), "the glidein's slots")
        assert not self.has_ended(), (WORK / "pilot.err").read_text() + self.log("MasterLog") + self.log()

    def _submit(self, command, mib):
        subprocess.run(["chown", "-R", "pilot:", WORK], check=True)
        description = f"""
            executable = {command[0]}
            arguments = {command[1]} {command[2]}
            request_memory = {mib}
            request_cpus = 2
            error = pilot.err
            log = pilot.log
            should_transfer_files = no
            +IsPilot = true
            queue
        """
        self._id = condor("condor_submit", "-terse", "-", input=description, cwd=WORK).split()[0]

    def has_ended(self):
        if IN_GUEST:
            return "Job terminated" in (WORK / "pilot.log").read_text()
        return self._process.poll() is not None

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
        reports = (entry["report"] for entry in journal.entries_at(str(STATE)))
        return next(report for report in reports if report["id"] == payload["id"])

    def slots(self):
        return ads("condor_status", "-constraint", "IS_GLIDEIN")

    def main_slot(self):
        return next(slot for slot in self.slots() if slot["Name"].startswith("slot1@"))

    def log(self, name="StartLog"):
        return (WORK / "log" / name).read_text()

    def assert_alive(self):
        assert not self.has_ended()
        for ad in ads("condor_q", "-constraint", "IsPilot"):
            assert (ad["JobStatus"], ad["NumShadowStarts"]) == (RUNNING, 1)

    def shut_down(self):
        """As glideinWMS does on SIGTERM. Returns the glidein's standard error."""
        if not self.has_ended():
            pid = subprocess.check_output(["pgrep", "-u", "pilot", "-f", "^condor_master -f$"])
            os.kill(int(pid), signal.SIGQUIT)
            wait_for(self.has_ended, "the pilot to end")
        self._clear_away()
        return (WORK / "pilot.err").read_text()

    def kill(self):
        """As a site does that gives no warning. Its jobs stay in the queue. Returns its standard error."""
        status, own = self.status(), psutil.Process(self._process.pid)
        keepers = [psutil.Process(status[key]) for key in ("watchdog_pid", "manager_pid")]
        victims = [own, *own.children(recursive=True), *keepers]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.send_signal(number)
        self._process.wait()
        self._forget_ads()
        return (WORK / "pilot.err").read_text()

    def remove(self):
        """As the site does."""
        condor("condor_rm", self._id)
        wait_for(lambda: not ads("condor_q", "-constraint", "IsPilot"), "the pilot to leave")
        self._clear_away()

    def _clear_away(self):
        """So that the next glidein meets neither this one's jobs nor its ads."""
        condor("condor_rm", "-constraint", "true", check=False, stderr=subprocess.DEVNULL)
        self._forget_ads()

    def _forget_ads(self):
        for slot in self.slots():
            name = f'Name = "{slot["Name"]}"\nMyAddress = "{slot["MyAddress"]}"\n'
            condor(
                "condor_advertise",
                "INVALIDATE_STARTD_ADS",
                input=f'MyType = "Query"\nTargetType = "Machine"\n{name}',
            )
        wait_for(lambda: not self.slots(), "the glidein's ads to go")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shut_down()
