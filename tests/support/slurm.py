"""Jobs on a real Slurm, with the deb's site service and config/site-slurm.yaml."""

import json
import shlex
import subprocess
from pathlib import Path

from support import PATIENCE, ROOT, wait_for
from support.pilots import steps

POLICY = Path("/etc/pilotcg/site.yaml")
START = 'eval "$(pilotcg start --mode admin --overbook 4 --state-dir "$PWD/state")"'
SIGNALS = "SignalChildrenProcesses=yes"
USAGE = "journalctl -t pilotcg _UID=0 --since yesterday --until today | pilotcg site usage"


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
    def __init__(self, script, user="pilot", options="--mem 400 -c 2"):
        self.directory = Path(shell(f"runuser -u {user} -- mktemp -d -p /home/{user}"))
        (self.directory / "script").write_text(f"#!/bin/bash\n{script}\n")
        self.id = shell(
            f"cd {self.directory}; runuser -u {user} -- sbatch --parsable {options} -o out script"
        )

    @property
    def output(self):
        return (self.directory / "out").read_text() if (self.directory / "out").exists() else ""

    def says(self, words, patience=PATIENCE):
        wait_for(
            lambda: words in self.output or self.state not in ("PENDING", "RUNNING", "SUSPENDED"),
            repr(words),
            patience,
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
    assert shell("pgrep -f 'boot[.]py.*(manager|run|relay)|steps[.]py' || true; sinfo -h -o %T") == "idle"


def set_up_node(cgroup_config=SIGNALS, variables="ACCOUNTING=1"):
    shell(f"{variables} CGROUP_CONFIG={shlex.quote(cgroup_config)} {ROOT}/scripts/lab/slurm-cluster")
    if not Path("/opt/pilotcg").exists():
        install(1)
        shell(f"cp /opt/pilotcg/config/site-slurm.yaml {POLICY}; systemctl enable --now pilotcg-site")


def usage_of(*jobs):
    """Their usage records, by the command in the docs."""
    names = [f"{job.id}.batch" for job in jobs]
    wait_for(
        lambda: all(f'job="{step}"' in shell("sleep 1; journalctl -t pilotcg -o cat") for step in names),
        "the records",
    )
    records = json.loads(shell(f"{USAGE.replace('yesterday --until today', 'yesterday')} --json"))["pilots"]
    return [[record for record in records if record["job"] == step] for step in names]
