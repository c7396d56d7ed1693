"""The pool inside a task, on a Slurm that confines cores and devices."""

import os
import shlex
from pathlib import Path

import pytest
from support import counters, wait_for
from support.slurm import SIGNALS, START, Job, assert_nothing_is_left, run, set_up_node, shell

OPEN = "for gpu in /dev/gpu?; do true 2>/dev/null <$gpu && echo $gpu; done | xargs"


@pytest.fixture(scope="module", autouse=True)
def node():
    shell("mknod -m 666 /dev/gpu0 c 1 7; mknod -m 666 /dev/gpu1 c 1 8")
    Path("/etc/slurm/gres.conf").write_text("Name=gpu File=/dev/gpu[0-1]\n")
    variables = f"NODE='CPUs={os.cpu_count()} Gres=gpu:2' SLURM_CONFIG=GresTypes=gpu"
    set_up_node(f"{SIGNALS}\nConstrainCores=yes\nConstrainDevices=yes", variables)


def test_each_task_keeps_its_device_and_its_pool_ends_with_it():
    look = f"echo $SLURM_PROCID has $({OPEN}) in $PILOTCG_CGROUP"
    task = f"""mkdir $SLURM_PROCID; cd $SLURM_PROCID; {START}
        pilotcg run --memory 32 -- sh -c {shlex.quote(look)}
        [ $SLURM_PROCID = 0 ] && exit
        until [ -e ../leave ]; do sleep 1; done
        pilotcg stop; echo back in $(</proc/self/cgroup)"""
    job = Job(
        f"srun -n 2 --overcommit --gpus-per-task 1 bash -c {shlex.quote(task)}", options="--mem 600 --gpus 2"
    )
    pools = []
    for number in (0, 1):
        words = job.says(f"{number} has /dev/gpu{number} in ").output.split(f"gpu{number} in ")[1].split()
        pools.append(Path(words[0]).parent)
    assert [pool.parent.name for pool in pools] == ["task_0", "task_1"]
    wait_for(lambda: not pools[0].exists(), "the first task's pool to go")
    assert pools[1].exists()
    (job.directory / "leave").touch()
    assert job.end() == "COMPLETED" and job.output.endswith("/user/task_1\n")
    assert_nothing_is_left()


def test_a_runaway_a_suspension_and_a_requeue_on_one_confined_core():
    script = f"""{START.replace("--overbook 4", "--overbook 4 --cpus 64")}
        {run("alloc:100000", flags="--report report")}
        [ $SLURM_RESTART_COUNT ] && {{ pilotcg stop; exit; }}
        pilotcg status --json | grep -o '"cpus": [0-9]*'
        pilotcg run --memory 32 -- sh -c 'echo cores $(nproc) in $PILOTCG_CGROUP; exec sleep 999'"""
    job = Job(script, options="--mem 400 -c 1 --requeue").says("cores 1 in ")
    assert '"cpus": 1\n' in job.output
    events = Path(job.output.split()[-1], "cgroup.events")
    for action, frozen in (("suspend", 1), ("resume", 0)):
        shell(f"scontrol {action} {job.id}")
        wait_for(lambda frozen=frozen: counters(events)["frozen"] == frozen, action)
    (job.directory / "report").unlink()
    shell(f"scontrol requeue {job.id}")
    wait_for(lambda: job.state == "PENDING")
    shell(f"scontrol update JobId={job.id} StartTime=now")
    assert (job.end(), job.report()["outcome"]) == ("COMPLETED", "memory_limit")
    assert_nothing_is_left()
    assert shell("journalctl -t pilotcg -o cat").count(f'job="{job.id}.batch"') == 2
