"""Pilots on a real Slurm, with the deb's site service and config/site-slurm.yaml. The tests share a node, in order."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import LONG, MIB, ROOT, is_alive, wait_for
from support.pilots import steps

from pilotcg.analysis import sacct
from pilotcg.analysis.reader import Reader

POLICY = Path("/etc/pilotcg/site.yaml")
START = 'eval "$(pilotcg start --mode admin --overbook 4 --state-dir "$PWD/state")"'


def shell(script, check=True):
    done = subprocess.run(
        ["sh", "-ec", script],
        capture_output=True,
        text=True,
        env={"PATH": "/usr/sbin:/usr/bin", "IN_GUEST": "1"},
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip() if check else done


def install(release):
    shell(f"dpkg --force-unsafe-io -i {ROOT}/build/packages/pilotcg_*-{release}_all.deb")


def run(text, memory=64, flags=""):
    return f"pilotcg run --memory {memory} {flags} -- {shlex.join(steps(text))}"


class Job:
    def __init__(self, script, user="pilot"):
        self.directory = Path(shell(f"runuser -u {user} -- mktemp -d -p /home/{user}"))
        (self.directory / "script").write_text(f"#!/bin/bash\n{script}\n")
        self.id = shell(
            f"cd {self.directory}; runuser -u {user} -- sbatch --parsable --mem 400 -c 2 -o out script"
        )

    @property
    def output(self):
        return (self.directory / "out").read_text() if (self.directory / "out").exists() else ""

    def says(self, words):
        wait_for(
            lambda: words in self.output or self.state not in ("PENDING", "RUNNING", "SUSPENDED"), repr(words)
        )
        assert words in self.output, self.output
        return self

    @property
    def state(self):
        return shell(f"sleep 0.5; squeue -h -t all -j {self.id} -o %T")

    def end(self):
        wait_for(lambda: self.state not in ("PENDING", "RUNNING", "COMPLETING"), f"job {self.id} to end", 240)
        return self.state

    def report(self):
        return json.loads((self.directory / "report").read_text())


def assert_nothing_is_left():
    wait_for(
        lambda: not list(Path("/sys/fs/cgroup/system.slice").glob("*slurmstepd.scope/*/step_*")),
        "no step's cgroup",
    )
    scope = next(Path("/sys/fs/cgroup/system.slice").glob("*slurmstepd.scope"))
    wait_for(
        lambda: {path.name for path in scope.iterdir() if path.is_dir()} <= {"system"}, "no job's cgroup"
    )
    assert shell("pgrep -f 'boot[.]py.*(manager|run)|steps[.]py' || true; sinfo -h -o %T") == "idle"


@pytest.fixture(scope="module", autouse=True)
def node():
    # Without this setting Slurm sends SIGTERM to the batch script alone, with or without pilotcg.
    shell(f"ACCOUNTING=1 CGROUP_CONFIG=SignalChildrenProcesses=yes {ROOT}/scripts/lab/slurm-cluster")
    shell("useradd -m -G pilots other; useradd -m stranger")
    install(1)
    shell(f"cp /opt/pilotcg/config/site-slurm.yaml {POLICY}; systemctl enable --now pilotcg-site")


def test_advise_reads_what_sacct_prints(tmp_path):
    count = 30 if LONG else 3  # a replay needs 30
    submit = "cd /home/pilot; runuser -u pilot -- sbatch -o /dev/null"
    holding = Job(f"srun {shlex.join(steps('alloc:120 sleep:11'))}")
    shell(f"{submit} --array 1-{count - 1} --mem-per-cpu 64 --wrap 'sleep 1'; {submit} --wrap false")
    wait_for(
        lambda: shell("sleep 1; sacct -anXP -o State").split().count("COMPLETED") == count, "the jobs", 240
    )
    wait_for(lambda: "FAILED" in shell("sacct -anXP -o State"))
    shell(f"{sacct.COMMAND} >{tmp_path}/history")
    found = json.loads(shell(f"pilotcg advise --memory 2G --cpus 8 --json <{tmp_path}/history"))
    assert (found["payloads"], found["left_out"], bool(found["forecasts"])) == (
        count,
        {"failed": 1},
        bool(LONG),
    )
    first = next(Reader([f"{tmp_path}/history"]).read_with_history())
    assert (holding.end(), first.owner, first.request, first.cpus) == ("COMPLETED", "pilot", 400 * MIB, 2)
    assert 120 * MIB < first.peak < 200 * MIB and first.seconds > 11 and first.cpu_seconds > 0
    assert sacct.COMMAND in (ROOT / "docs/reference.md").read_text()


def test_a_pilot_with_a_runaway_completes():
    for trial in range(20 if LONG else 1):
        doctor = "pilotcg doctor --json >doctor" * (trial == 0)
        job = Job(f"{doctor}\n{START}\n{run('alloc:100000', flags='--report report')}\npilotcg stop")
        assert (job.end(), job.report()["outcome"], job.report()["mode"]) == (
            "COMPLETED",
            "memory_limit",
            "admin",
        ), job.output
        if trial == 0:
            glob = json.loads((job.directory / "doctor").read_text())["suggested_slot_glob"]
            assert glob == "/sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_*/user/task_*"
    assert_nothing_is_left()
    log = shell("journalctl -t pilotcg -o cat")
    assert (
        all(f"event={event} " in log for event in ("start", "kill", "stop"))
        and 'outcome="memory_limit"' in log
    )


STUBBORN = f"""{START}
trap 'echo pilot got TERM' TERM
{run("trap:TERM alloc:100 say:up hold", 150, "--name stubborn")} &
until wait; do :; done"""


def test_suspend_resume_an_upgrade_and_scancel():
    job = Job(STUBBORN).says("up\n")
    (pilot,) = json.loads(shell("pilotcg site status --json"))["pilots"]
    status, payload = pilot["status"], pilot["status"]["payloads"][0]
    events = Path(payload["cgroup"], "cgroup.events")
    seen = shell(f"sstat -nP -j {job.id}.batch -o MaxRSS --noconvert")
    assert pilot["user"] == "pilot" and int(seen or 0) < 100 * MIB  # as the docs say, it misses the payloads
    print("sstat's MaxRSS:", seen)

    shell(f"scontrol suspend {job.id}")
    wait_for(
        lambda: "frozen 1" in events.read_text()
        or "T (stopped)" in Path(f"/proc/{payload['pid']}/status").read_text()
    )
    shell(f"scontrol resume {job.id}")
    wait_for(
        lambda: "frozen 0" in events.read_text()
        and "S (sleeping)" in Path(f"/proc/{payload['pid']}/status").read_text()
    )

    before = POLICY.read_text()
    install(2)
    shell(f"kill -9 {status['manager_pid']}")
    wait_for(lambda: 'pilotcg_site_payloads{user="pilot"' in shell("pilotcg site status --prometheus"))
    assert POLICY.read_text() == before and is_alive(payload["pid"])

    shell(f"scancel {job.id}")
    assert job.end() == "CANCELLED" and sorted(re.findall(r".*got TERM", job.output)) == [
        "got TERM",
        "pilot got TERM",
    ]
    assert_nothing_is_left()


def test_a_time_limit_and_a_pilot_that_exits_without_stop_after_its_manager_was_killed():
    timed = Job(STUBBORN).says("up\n")
    careless = Job(
        f"{START}\n{run('say:up hold')} &\nuntil [ -e leave ]; do sleep 0.5; done", user="other"
    ).says("up\n")
    pilots = json.loads(shell("pilotcg site status --json"))["pilots"]
    watchdog = next(pilot["status"]["watchdog_pid"] for pilot in pilots if pilot["user"] == "other")
    shell("systemctl stop pilotcg-site.service pilotcg-site.socket")
    shell(f"/bin/kill -9 -- -{watchdog}; touch {careless.directory}/leave")
    assert careless.end() == "COMPLETED"
    shell(f"systemctl start pilotcg-site; scontrol update JobId={timed.id} TimeLimit=1")
    assert timed.end() == "TIMEOUT" and sorted(re.findall(r".*got TERM", timed.output)) == [
        "got TERM",
        "pilot got TERM",
    ]
    assert_nothing_is_left()


def test_groups_a_reload_a_step_and_a_stranger():
    good = (
        POLICY.read_text()
        + """  groups:
    - users: [other]
      pool: {overbook: 1.25}
      payload: {files: {cpu.max: 1.5 cores}, pids_max: 99}
"""
    )
    POLICY.write_text(good)
    shell("systemctl reload pilotcg-site")
    POLICY.write_text(good + "typo: 1\n")
    assert shell("systemctl reload pilotcg-site", check=False).returncode
    shell("systemctl kill -s HUP --kill-whom=main pilotcg-site")
    POLICY.write_text(good)

    say = "echo book $PILOTCG_ADVERTISE_MEMORY cap $(cat $PILOTCG_CGROUP/cpu.max)"
    look = f"pilotcg run --memory 32 --cpus 2 -- sh -c '{say}'"
    step = f"srun --mem 300 {run('alloc:100000', flags='--exit-code --report report')}"
    jobs = [
        Job(f"{START}\n{look}\n{step}\necho done"),
        Job(f"{START}\n{look}\nuntil [ -e leave ]; do sleep 1; done", "other"),
    ]
    jobs[1].says("book 500 cap 300000 100000")
    assert "pids controller" in shell("pilotcg site check", check=False).stdout
    (jobs[1].directory / "leave").touch()
    assert (jobs[0].says("book 800 cap max 100000").end(), jobs[0].report()["outcome"]) == (
        "COMPLETED",
        "memory_limit",
    )
    assert jobs[1].end() == "COMPLETED"
    assert "site.users" in shell("runuser -u stranger -- pilotcg start --mode admin", check=False).stderr
    shown = shell("pilotcg site status")
    assert "is not in the site's policy" in shown and "last good policy" in shown
    assert_nothing_is_left()


def test_a_broken_service_fails_its_restart_and_removal_leaves_only_the_policy():
    POLICY.write_text("typo: 1\n")
    assert shell("systemctl restart pilotcg-site", check=False).returncode
    assert "polling" in shell("runuser -u pilot -- pilotcg start --memory 300 --pilot-pid $$")
    shell("dpkg -r pilotcg")
    assert POLICY.exists() and not Path("/opt/pilotcg").exists() and not Path("/usr/bin/pilotcg").exists()
    assert shell("systemctl is-active pilotcg-site.socket", check=False).returncode
