"""Flags, exit statuses and errors."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import MIB, ROOT, is_alive, oom_score, wait_for
from support.pilots import steps

from pilotcg import __version__
from pilotcg.cli import COMMANDS


@pytest.fixture
def idle(new_pilot):
    return new_pilot("polling", start=False)


def test_both_entry_points_work():
    for command in ([sys.executable, "-m", "pilotcg"], [Path(sys.executable).with_name("pilotcg")]):
        assert subprocess.check_output([*command, "--version"], text=True) == f"pilotcg {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_examples(idle, command):
    assert f"pilotcg {command}" in idle.cli(command, "--help").stdout.partition("examples:")[2]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("statsu", 2, "Did you mean status?"),
        ("status", 2, "PILOTCG_STATE_DIR"),
        ("status --state-dir /nonexistent", 1, "no manager answers"),
        ("start --overbook 0.5", 2, "from 1 to 100"),
        ("start --memory 0", 2, "no memory at all"),
        ("start --memory 4", 2, "nothing for payloads"),
        ("start --pilot-pid 4194304", 2, "no process"),
        ("start --mode admin", 1, "pilotcg site serve"),
        ("start --state-dir /proc/nowhere", 1, "writable directory"),
        ("config check /nonexistent", 2, "Check the path"),
        ("history --journal /nonexistent", 1, "cannot read the journal"),
        ("run -- true", 125, "no memory request"),
        ("run --memory 1G", 125, "no command"),
        ("run --memory -1 -- true", 125, "not a size"),
        ("run --memory 0 -- true", 125, "no memory at all"),
        ("run --memory 1G --warn-signal KILL -- true", 125, "not a signal"),
        ("run --memory 1G --colour -- true", 125, "no such flag"),
        ("run --memory -- true", 125, "needs a SIZE"),
        ("run --memory 1G --config /nonexistent -- true", 125, "Check the path"),
        ("run --memory 1G --seal -- true", 125, "cannot be sealed"),
    ],
)
def test_bad_input_gets_its_status_and_a_clear_error(idle, arguments, status, words):
    done = idle.cli(*arguments.split(), expect=status)
    assert words in done.stderr and done.stdout == ""
    assert not list(idle.directory.iterdir())


def test_start_prints_only_exports_and_holds_no_descriptor(idle):
    reader, writer = os.pipe()
    idle.state_dir = idle.directory / ("it's $long " * 12)
    idle.start({"pool": {"overbook": 1.5}}, pass_fds=[writer])
    os.close(writer)
    assert os.read(reader, 1) == b""
    script = idle.started.stdout + 'echo "$PILOTCG_STATE_DIR|$PILOTCG_MODE|$PILOTCG_ADVERTISE_MEMORY"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{idle.state_dir}|polling|768\n"
    assert "best effort" in idle.started.stderr and idle.run(["true"]).code == 0


def test_the_manager_ends_with_the_pilot_that_it_was_given(idle):
    owner = idle.spawn(["sleep", "1000"])
    run, status = idle.start(None, "--pilot-pid", owner.pid).resident(1), idle.status()
    owner.kill()
    assert run.report["cause"] == "pilot_stopped"
    wait_for(lambda: not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"]))


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ({"_CONDOR_MACHINE_AD": ROOT / "tests/data/machine.ad"}, 128),
        ({"SLURM_MEM_PER_NODE": "4096"}, 4096),
        ({"SLURM_MEM_PER_CPU": "300", "SLURM_CPUS_ON_NODE": "4"}, 1200),
        ({"SLURM_MEM_PER_CPU": "300", "SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_NODE": "9000"}, 1200),
        (
            {
                "SLURM_MEM_PER_NODE": "3000",
                "SLURM_STEP_ID": "0",
                "SLURM_NODEID": "2",
                "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
            },
            1000,
        ),
    ],
)
def test_the_allocation_is_the_batch_systems_word(idle, variables, mib):
    idle.mib = None
    assert idle.start(env=variables).status()["pool"]["allocation"] == mib * MIB


def test_headroom_and_memory_max(idle):
    idle.start({"payload": {"headroom": 1.5, "memory_max": "200M"}})
    assert [idle.run(["true"], mib).report["memory"]["limit"] // MIB for mib in (100, 180)] == [150, 200]
    assert idle.run(["true"], 201).code == 125


@pytest.mark.parametrize(("choice", "code", "output"), [("refuse", 125, ""), ("run_unmanaged", 0, "ran\n")])
def test_on_failure_decides_what_happens_without_a_manager(idle, choice, code, output):
    status = idle.start({"on_failure": choice}).status()
    os.killpg(status["watchdog_pid"], 9)
    wait_for(lambda: not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"]))
    (idle.state_dir / "plan.json").unlink()  # so it cannot be brought back
    run = idle.run("say:ran")
    assert (run.code, run.output, run.report["memory"]["limit"]) == (code, output, None)
    assert "no manager answers" in run.stderr


def test_nobody_is_reniced_for_its_cores(idle):
    idle.start(None, "--cpus", "9")
    runs = [idle.resident(1, cpus=cpus) for cpus in (1, 8)]
    assert {os.getpriority(os.PRIO_PROCESS, run.status["pid"]) for run in runs} == {os.nice(0)}


def test_a_weight_that_the_pilot_sets_becomes_nice_values(idle):
    idle.start(None, "--cpus", "8")
    light, heavy = idle.resident(1), idle.resident(1)
    idle.cli("set", heavy.name, "cpu.weight", "400")
    pilots, heavys, lights = (
        os.getpriority(os.PRIO_PROCESS, pid) for pid in (0, heavy.status["pid"], light.status["pid"])
    )
    assert (heavys, lights) == (pilots, min(19, pilots + 6))


def test_children_born_while_the_order_changes_get_their_parents_new_place(idle):
    def place(process):
        return oom_score(process.pid), process.nice()

    idle.start(None, "--cpus", "8")
    heavy = idle.resident(1, priority=1)
    breed = "for i in $(seq {}); do sleep 999 & sleep 0.002; done".format
    script = f"read line; {breed(50)}; echo $$; {breed(150)}; echo bred; read line"
    breeders = [idle.launch(["sh", "-c", script], 100, priority=1) for _ in range(3)]
    for breeder in breeders:
        breeder.go()
    parents = [psutil.Process(int(breeder.line())) for breeder in breeders]
    idle.cli("set", heavy.name, "cpu.weight", "400")
    idle.resident(1)
    for breeder, parent in zip(breeders, parents):
        breeder.expect("bred")
        wait_for(lambda p=parent: place(p)[0] < 1000 and {place(c) for c in p.children()} == {place(p)})


def test_doctor_explains_each_mode_and_warns_of_an_old_htcondor(idle):
    environment = {"_CONDOR_MACHINE_AD": ROOT / "tests/data/machine.ad"}
    facts = json.loads(idle.cli("doctor", "--json", env=environment).stdout)
    assert facts["modes"]["polling"]["available"] and "site serve" in facts["modes"]["admin"]["reason"]
    assert "23.9.6" in facts["warnings"][0] and "24.0.7" in facts["warnings"][0]
    assert "not admin" in idle.cli("doctor").stdout


def test_salvage_is_not_hung_or_misled_by_fifos_and_links(pilot, tmp_path):
    work, secret, saved = tmp_path / "work", tmp_path / "secret", tmp_path / "saved"
    for directory in (work / "sub", secret, saved):
        directory.mkdir(parents=True)
    (secret / "key.log").write_text("secret")
    (work / "sub/real.log").write_text("real")
    (work / "top.log").write_text("top")
    os.mkfifo(work / "pipe.log")
    (work / "link.log").symlink_to(secret / "key.log")
    (work / "door").symlink_to(secret)
    (saved / "top.log").symlink_to(secret / "key.log")

    run = pilot.run(steps("exit:0"), salvage=["**/*.log"], salvage_dir=saved, popen={"cwd": work})
    assert run.report["salvaged"] == [str(saved / "sub/real.log"), str(saved / "top.log.1")]
    assert [
        path.read_text() for path in (saved / "sub/real.log", saved / "top.log.1", secret / "key.log")
    ] == ["real", "top", "secret"]


def test_a_failed_salvage_changes_no_status_and_falls_back_to_tails(pilot, tmp_path):
    (tmp_path / "a.log").write_text("last words")
    run = pilot.run("raise:TERM", salvage=[f"{tmp_path}/*.log"], salvage_dir="/proc/nowhere")
    assert run.code == -15 and "cannot salvage into" in run.stderr and "last words" in run.stderr


def test_salvage_may_go_to_a_directory_above_the_job(pilot, tmp_path):
    (work := tmp_path / "job").mkdir()
    (work / "a.log").write_text("words")
    (work / "everything").symlink_to("/")
    run = pilot.run("raise:KILL", salvage=["**/*.log"], salvage_dir="..", popen={"cwd": work})
    assert (run.report["salvaged"], run.stderr) == (["../a.log"], "")
    assert (tmp_path / "a.log").read_text() == "words"


def test_a_private_managers_cpu_time_is_not_the_payloads(new_pilot):
    assert new_pilot("polling", start=False).run(["true"]).report["cpu_seconds"] < 0.1


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({}, (), None),
        ({"SLURM_JOB_END_TIME": 7200}, (), 7200),
        ({"SLURM_JOB_END_TIME": 365 * 86_400}, (), None),
        ({"SLURM_JOB_END_TIME": 7200}, ("--lifetime", "3h"), 10_800),
        ({"_CONDOR_MACHINE_AD": "TimeToLive = 9000"}, (), 9000),
        (
            {"_CONDOR_MACHINE_AD": "TimeToLive = 2147483647", "_CONDOR_JOB_AD": "AllowedJobDuration = 8000"},
            (),
            8000,
        ),
    ],
)
def test_the_lifetime_comes_from_the_flag_or_the_site(new_pilot, tmp_path, variables, arguments, expected):
    environment = {}
    for name, value in variables.items():
        (tmp_path / name).write_text(f"{value}\n")
        environment[name] = str(int(time.time()) + value if name.startswith("SLURM") else tmp_path / name)
    pilot = new_pilot("polling", start=False).start(None, *arguments, env=environment)
    assert pilot.status()["pool"]["lifetime"] == (expected and pytest.approx(expected, abs=120))
