"""However a pilot ends, `sacct` has its payloads, and in admin mode its usage record is right."""

import contextlib
import json
import shlex
import threading
import time
from pathlib import Path

import pytest
from support import LONG, MIB, PATIENCE, ROOT, counters, wait_for
from support.pilots import steps
from support.slurm import (
    SIGNALS,
    START,
    USAGE,
    Job,
    assert_nothing_is_left,
    run,
    set_up_node,
    shell,
    usage_of,
)

BURN = 15
WORK = f"alloc:250 burn:{BURN} say:done hold"
PILOT = f"""mkfifo leave; {START.replace("admin", "auto")}
trap 'echo pilot got TERM' TERM
{run(WORK, 280)} &
echo "$PILOTCG_MODE in $(</proc/self/cgroup)"
until read -r <leave; do :; done 2>/dev/null
pilotcg stop; wait; exit 0"""
ENDINGS = {
    "COMPLETED": "echo >{job.directory}/leave",
    "CANCELLED": "scancel {job.id}",
    "TIMEOUT": "scontrol update JobId={job.id} TimeLimit=1",
}


IS_NEW = int(shell("slurmd -V").split()[1][:2]) >= 25
# Each has its cgroup.conf, its slurm.conf, and the setting that it lacks for admin mode.
NODES = {
    "as it comes": ("", "", None if IS_NEW else SIGNALS),
    "gathering by process": (
        SIGNALS,
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherType=jobacct_gather/cgroup",
    ),
    "signalling children": (SIGNALS, "", None),
}


class Truth(threading.Thread):
    """The last figures of the cgroup that holds both pilot and payloads."""

    def __init__(self, job):
        super().__init__(daemon=True)
        own = job.says("in 0::").output.partition("in 0::")[2].split()[0]
        self.cgroup, self.has_special_task = (
            Path(f"/sys/fs/cgroup{own.partition('/task_')[0]}"),
            own.endswith("task_special"),
        )
        self.unaccounted_seconds = 0
        self.start()

    def run(self):
        with contextlib.suppress(OSError):
            while True:
                self.cpu_seconds = counters(self.cgroup / "cpu.stat")["usage_usec"] / 1e6
                self.peak = int((self.cgroup / "memory.peak").read_text())
                if self.has_special_task:
                    special = counters(self.cgroup / "task_special/cpu.stat")
                    self.unaccounted_seconds = special["usage_usec"] / 1e6
                time.sleep(0.5)


def accounted(job):
    rows = f"sleep 1; sacct -nP --noconvert -j {job.id}.batch -o MaxRSS,TotalCPU"
    peak, cpu = wait_for(lambda: (row := shell(rows).split("|"))[0] and row, "sacct")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(cpu.split(":")))), int(peak)


def accounted_without_pilotcg():
    job = Job(f"mkfifo leave; {shlex.join(steps(WORK))} & read -r <leave; kill $!; wait; exit 0")
    job.says("done\n", 3 * PATIENCE)
    shell(ENDINGS["COMPLETED"].format(job=job))
    assert job.end() == "COMPLETED"
    return accounted(job)


def end_in_each_way(endings):
    jobs = {ending: Job(PILOT) for ending in endings}
    truths = {ending: Truth(job) for ending, job in jobs.items()}
    for ending, job in reversed(jobs.items()):
        job.says("done\n", 3 * PATIENCE)  # the jobs share one CPU, on a machine that may be busy
        shell(ENDINGS[ending].format(job=job))
    assert [job.end() for job in jobs.values()] == list(endings)
    assert_nothing_is_left()
    return jobs, truths


@pytest.mark.parametrize("trial", range(3 if LONG else 1))
@pytest.mark.parametrize("node", ["as it comes"] if IS_NEW and not LONG else NODES)
def test_a_clean_exit_scancel_and_a_time_limit_are_accounted_for(node, trial, capsys):
    cgroup_config, slurm_config, lacking = NODES[node]
    set_up_node(cgroup_config, f"ACCOUNTING=1 SLURM_CONFIG={slurm_config}")
    checked = json.loads(shell("pilotcg site check --json", check=False).stdout)
    assert checked["service"] == ("declines" if lacking else "serves")
    assert (lacking or "no pilots") in shell("COLUMNS=300 pilotcg site status")
    jobs, truths = end_in_each_way(["COMPLETED"] if slurm_config else ENDINGS)
    for ending, job in jobs.items():
        truth = truths[ending]
        # From 25.05 Slurm leaves out the pilot's own processes, and their share grows on a slow machine.
        expected = (truth.cpu_seconds - truth.unaccounted_seconds, truth.peak)
        in_sacct = accounted(job)
        with capsys.disabled():  # the benchmarks quote these
            print(node, ending, "cgroup", (truth.cpu_seconds, truth.peak), "sacct", in_sacct)
        assert in_sacct[0] > BURN - 1 and in_sacct[1] > 250 * MIB, "the payload must be where Slurm counts it"
        if slurm_config:  # it adds up processes, so pilotcg's own come on top
            alone = accounted_without_pilotcg()
            with capsys.disabled():
                print("without pilotcg", alone)
            assert in_sacct[0] >= 0.97 * alone[0] and 0.97 * alone[1] <= in_sacct[1] <= alone[1] + 80 * MIB
        else:
            assert in_sacct == pytest.approx(expected, rel=0.1)
        assert ("got TERM" in job.output) == (ending != "COMPLETED")
        assert ("polling in" if lacking else "admin in") in job.output
    if lacking:
        doctor = Job("pilotcg doctor --json")
        doctor.end()
        assert all(
            lacking in text
            for text in (doctor.output, checked["problems"][0], shell("journalctl -t pilotcg"))
        )
        return
    for ending, (record,) in zip(jobs, usage_of(*jobs.values())):
        real, recorded = (
            (truths[ending].cpu_seconds, truths[ending].peak),
            (record["cpu_seconds"], record["peak_bytes"]),
        )
        assert (
            recorded == pytest.approx(real, rel=0.1) and BURN - 1 < record["payload_cpu_seconds"] < BURN + 3
        )
        assert (record["user"], record["host"], record["complete"]) == ("pilot", "localhost", True)
    assert USAGE in (ROOT / "docs/site-admins.md").read_text()
