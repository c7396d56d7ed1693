"""However a pilot ends, its usage record is right, and so is `sacct` where Slurm has `task_special`."""

import contextlib
import threading
import time
from pathlib import Path

import pytest
from support import LONG, PATIENCE, ROOT, counters, wait_for
from support.slurm import START, USAGE, Job, assert_nothing_is_left, run, set_up_node, shell, usage_of

PILOT = f"""mkfifo leave; {START}
trap 'echo pilot got TERM' TERM
{run("alloc:250 burn:30 say:done hold", 280)} &
echo "in $(</proc/self/cgroup)"
until read -r <leave; do :; done 2>/dev/null
pilotcg stop; wait; exit 0"""
ENDINGS = {
    "COMPLETED": "echo >{job.directory}/leave",
    "CANCELLED": "scancel {job.id}",
    "TIMEOUT": "scontrol update JobId={job.id} TimeLimit=1",
}


@pytest.fixture(scope="module", autouse=True)
def node():
    set_up_node()


class Truth(threading.Thread):
    """The last figures of the cgroup that holds both pilot and payloads."""

    def __init__(self, job):
        super().__init__(daemon=True)
        own = job.says("in 0::").output.partition("in 0::")[2].split()[0]
        self.cgroup, self.has_special_task = Path(f"/sys/fs/cgroup{own}").parent, own.endswith("task_special")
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


@pytest.mark.parametrize("trial", range(5 if LONG else 1))
def test_a_clean_exit_scancel_and_a_time_limit_are_accounted_for(trial):
    jobs = {ending: Job(PILOT) for ending in ENDINGS}
    truths = {ending: Truth(job) for ending, job in jobs.items()}
    for ending, job in reversed(jobs.items()):
        job.says("done\n", 3 * PATIENCE)  # the three jobs share one CPU, on a machine that may be busy
        shell(ENDINGS[ending].format(job=job))
    assert [job.end() for job in jobs.values()] == list(ENDINGS)
    assert_nothing_is_left()

    for (ending, job), (record,) in zip(jobs.items(), usage_of(*jobs.values())):
        truth = truths[ending]
        real, recorded = (truth.cpu_seconds, truth.peak), (record["cpu_seconds"], record["peak_bytes"])
        print(ending, "cgroup", real, "record", recorded, "sacct", in_sacct := accounted(job))
        assert recorded == pytest.approx(real, rel=0.1) and 29 < record["payload_cpu_seconds"] < 33
        assert (record["user"], record["complete"], "got TERM" in job.output) == (
            "pilot",
            True,
            ending != "COMPLETED",
        )
        # Slurm leaves out the pilot's own processes, and their share grows on a slow machine.
        expected = (truth.cpu_seconds - truth.unaccounted_seconds, truth.peak)
        print("of which in task_special", truth.unaccounted_seconds)
        assert expected[0] > 29, "the payload's CPU time must be where Slurm counts it"
        assert not truth.has_special_task or in_sacct == pytest.approx(expected, rel=0.1)
    assert truth.has_special_task == (int(shell("sinfo --version").split()[1][:2]) >= 25)
    assert USAGE in (ROOT / "docs/site-admins.md").read_text()
