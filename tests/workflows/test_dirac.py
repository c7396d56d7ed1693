"""DIRAC's real JobAgent, computing element and JobWrapper, with only its servers replaced."""

import json
import os
import shlex
import sys
import sysconfig
from pathlib import Path

from support import IN_GUEST, PATIENCE, ROOT, wait_for
from support.pilots import steps

CONFIGURATION = """
DIRAC { Setup = lab
  Security { UseServerCertificate = yes } }
LocalSite { LocalCE = Pilotcg
  Site = lab.example.org
  CPUNormalizationFactor = 10
  CPUTimeLeft = 1000000 }
Registry { Users { ada { DN = /CN=ada } } }
Resources { Computing {
  CEDefaults { NumberOfProcessors = 4
    MaxRAM = MIB }
  Pilotcg { Overbook = 2
    StateDirectory = state } } }
Systems { WorkloadManagement {
  JobWrapper { PollingTime = 1 }
  Agents { JobAgent { SubmissionDelay = 0
    PollingTime = 1
    StopAfterFailedMatches = 4 } } } }
"""
AGENT = """
import os, sys, time
from DIRAC.Core.Base.Script import Script
Script.parseCommandLine()
from DIRAC.WorkloadManagementSystem.Agent.JobAgent import JobAgent
agent = JobAgent("WorkloadManagement/JobAgent", "WorkloadManagement/JobAgent")
assert agent.initialize()["OK"]
while not os.path.exists("enough"):
    if os.listdir("queue"):
        assert agent.execute()["OK"]
    time.sleep(0.5)
assert agent.finalize()["OK"]
print("the agent was", "not stopped" if agent.am_getModuleParam("alive") else "stopped")
"""


def test_a_success_a_runaway_and_an_eviction(new_pilot):
    mib, mode = 1000, "delegated" if IN_GUEST else "polling"
    pilot = new_pilot(
        mode, mib=mib + 700 * IN_GUEST, start=False
    )  # there the agent and the wrappers count too
    home, before = pilot.directory, pilot.slot and pilot.slot.snapshot()
    pilot.shell(
        "mkdir queue; openssl req -x509 -newkey rsa -nodes -subj /CN=ada -keyout key.pem -out cert.pem"
    )
    lines = CONFIGURATION.replace("MIB", str(mib)).replace("{", "\n{\n").replace("}", "\n}\n")
    (home / "pilot.cfg").write_text(lines + "AgentJobRequirements\n{\nExtraOptions = pilot.cfg\n}\n")
    os.chown(home / "pilot.cfg", home.stat().st_uid, -1)
    (home / "agent.py").write_text(AGENT)

    def submit(number, text, ram):
        program, *arguments = steps(text)
        jdl = f'[JobID = {number}; Executable = "{program}"; Arguments = "{shlex.join(arguments)}"; MaxRAM = {ram};]'
        (home / "new").write_text(jdl)
        (home / "new").rename(home / f"queue/{number}")

    def calls(name, *first):
        lines = (home / "calls").read_text().splitlines() if (home / "calls").exists() else []
        return [call[1:] for call in map(json.loads, lines) if call[: 1 + len(first)] == [name, *first]]

    def await_status(number, status):
        def has_it():
            assert agent.poll() is None
            return f'"Status": "{status}"' in json.dumps(calls("setJobStatusBulk", number))

        try:
            wait_for(has_it, f"job {number} to be {status}")
        finally:
            print((home / "log").read_text()[-6000:])

    libraries = [Path(__file__).with_name("dirac_server"), ROOT / "src", sysconfig.get_path("purelib")]
    variables = {
        "PYTHONPATH": ":".join(map(str, libraries)),
        "DIRAC_SERVER_HOME": home,
        "HOME": home,
        "LOGNAME": "pilot",
        "DIRAC": home,
    }
    with open(home / "log", "w") as log:
        agent = pilot.spawn(
            [sys.executable, "agent.py", "--cfg", "pilot.cfg"], env=variables, stdout=log, stderr=log
        )
    submit(1, f"alloc:550 write:{home}/full:0 until:{home}/evicted", 900)
    submit(2, "alloc:300:0.003 hold", 100)
    await_status(2, "Failed")
    submit(3, f"until:{home}/full alloc:500:0.002 hold", 900)
    await_status(3, "Rescheduled")
    (home / "evicted").touch()
    wait_for(lambda: calls("rescheduleJob"))
    submit(4, "alloc:1", 0)  # only a submission makes the agent look at the jobs that have ended
    await_status(4, "Done")
    await_status(1, "Done")
    (home / "enough").touch()

    assert agent.wait(PATIENCE) == 0 and "the agent was not stopped" in (home / "log").read_text()
    assert calls("rescheduleJob") == [[3]] and "over its memory limit of 100 MiB" in str(
        calls("setJobStatusBulk", 2)
    )
    rooms = [element["MaxRAM"] for (element,) in calls("requestJob")]
    assert rooms[:3] == [1000, 1000, 1000]  # with 900 booked and more, in a pilot of 1000
    reports = {entry["report"]["name"]: entry["report"] for entry in pilot.entries()}
    assert [(reports[f"dirac-{n}"]["outcome"], reports[f"dirac-{n}"]["mode"]) for n in range(1, 5)] == [
        (outcome, mode) for outcome in ("exited", "memory_limit", "evicted", "exited")
    ]
    assert reports["dirac-4"]["memory"]["limit"] is None
    if pilot.slot:
        wait_for(lambda: pilot.slot.snapshot() == before, "the slot to be as it was")
