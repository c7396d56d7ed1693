"""Pilots on a real Slurm, with the deb's site service and config/site-slurm.yaml. The tests share a node, in order."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import LONG, MIB, PATIENCE, ROOT, is_alive, wait_for
from support.pilots import steps
from support.slurm import (
    POLICY,
    START,
    Job,
    assert_nothing_is_left,
    install,
    run,
    set_up_node,
    shell,
    usage_of,
)

from pilotcg.analysis import sacct
from pilotcg.analysis.reader import Reader


@pytest.fixture(scope="module", autouse=True)
def node():
    set_up_node()
    shell("useradd -m -G pilots other; useradd -m stranger")


def test_advise_reads_what_sacct_prints(tmp_path):
    count = 30 if LONG else 3  # a replay needs 30
    submit = "cd /home/pilot; runuser -u pilot -- sbatch -o /dev/null"
    since = shell("sleep 1; date +%FT%T")  # other tests' jobs are in the history too
    holding = Job(f"srun {shlex.join(steps('alloc:120 sleep:11'))}")
    shell(f"{submit} --array 1-{count - 1} --mem-per-cpu 64 --wrap 'sleep 1'; {submit} --wrap false")
    wait_for(
        lambda: shell(f"sleep 1; sacct -anXP -o State -S {since}").split().count("COMPLETED") == count,
        "the jobs",
        240,
    )
    wait_for(lambda: "FAILED" in shell(f"sacct -anXP -o State -S {since}"))
    shell(f"{sacct.COMMAND} -S {since} >{tmp_path}/history")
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
    assert pilot["user"] == "pilot" and "/task_0/" in payload["cgroup"]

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
    ((record,),) = usage_of(job)
    assert record["user"] == "pilot" and record["peak_bytes"] > record["payload_peak_bytes"] > 100 * MIB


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
    shell(f"scontrol update JobId={timed.id} TimeLimit=1")
    assert timed.end() == "TIMEOUT"
    shell("mv /dev/log /dev/log.aside; systemctl start pilotcg-site")
    assert [len(records) for records in usage_of(timed, careless)] == [1, 1]
    shell("mv /dev/log.aside /dev/log")
    assert timed.end() == "TIMEOUT" and sorted(re.findall(r".*got TERM", timed.output)) == [
        "got TERM",
        "pilot got TERM",
    ]
    assert_nothing_is_left()


def test_two_tasks_each_have_a_pool_and_each_hears_of_scancel():
    task = f"mkdir $SLURM_PROCID; cd $SLURM_PROCID; {STUBBORN}"
    job = Job(f"srun -n 2 bash -c {shlex.quote(task)}", options="--mem 700 -n 2").says(
        "up\nup\n", 3 * PATIENCE
    )
    pools = [pilot["pool"] for pilot in json.loads(shell("pilotcg site status --json"))["pilots"]]
    assert sorted(Path(pool).parent.name for pool in pools) == ["task_0", "task_1"]
    shell(f"scancel --signal TERM {job.id}.0")
    wait_for(lambda: job.output.count("got TERM") == 4)
    shell(f"scancel {job.id}")
    assert job.end() == "CANCELLED"
    assert_nothing_is_left()


def reload_with(command):
    """A signal only asks for a reload, so the file must stay as it is until the service has read it."""

    def reloads():
        return shell("journalctl -t pilotcg -o cat").count("event=reload")

    before = reloads()
    shell(command)
    wait_for(lambda: reloads() > before, "the service to read its policy")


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
    reload_with("systemctl reload pilotcg-site")
    assert "fatal" not in shell("journalctl -u pilotcg-site")
    POLICY.write_text(good + "typo: 1\n")
    assert shell("systemctl reload pilotcg-site", check=False).returncode
    reload_with("systemctl kill -s HUP --kill-whom=main pilotcg-site")
    POLICY.write_text(good)

    say = "echo book $PILOTCG_ADVERTISE_MEMORY cap $(cat $PILOTCG_CGROUP/cpu.max)"
    look = f"pilotcg run --memory 32 --cpus 2 -- sh -c '{say}'"
    step = f"srun --mem 300 {run('alloc:100000', flags='--exit-code --report report')}"
    jobs = [
        Job(f"{START}\n{look}\n{step}\necho done"),
        Job(f"{START}\n{look}\nuntil [ -e leave ]; do sleep 1; done", "other"),
    ]
    # The node claims eight cores, but the guest has one.
    jobs[1].says("book 500 cap 150000 100000")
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
    shell("mkdir -p /run/pilotcg/pilots/1-1; touch /run/pilotcg/pilots/1-1/pool")
    assert "1 pilots still run" in shell("dpkg -r pilotcg 2>&1")
    assert POLICY.exists() and not Path("/opt/pilotcg").exists() and not Path("/usr/bin/pilotcg").exists()
    assert shell("systemctl is-active pilotcg-site.socket", check=False).returncode
