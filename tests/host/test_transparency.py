"""A payload under `run` is what it would be without it."""

import contextlib
import json
import os
import pty
import resource
import select
import shlex
import signal
import subprocess

import psutil
import pytest
from support import PATIENCE, is_alive, state_of, wait_for
from support.pilots import steps

COUNTER = "trap:INT trap:TERM trap:QUIT trap:HUP trap:ALRM trap:IO trap:RTMIN trap:USR2:exit:0 say:up hold"


@pytest.mark.parametrize(
    ("command", "code", "outcome"),
    [
        ("exit:0", 0, "exited"),
        ("exit:3", 3, "exited"),
        ("exit:137", 137, "exited"),
        ("raise:SEGV", -11, "signaled"),
    ],
)
def test_run_ends_as_its_payload_did(pilot, command, code, outcome):
    run = pilot.run(command)
    assert (run.code, run.outcome, run.output, run.stderr) == (code, outcome, "", "")
    assert pilot.run(command, exit_code=True).code == (128 - code if code < 0 else code)


def test_an_unwritable_report_changes_no_status(pilot):
    run = pilot.run("exit:0", report="/nonexistent/report.json")
    assert run.code == 0 and "cannot write the report" in run.stderr


def test_a_report_can_go_to_a_descriptor(pilot):
    first, second = pilot.run("say:output", report="/dev/stdout").output.splitlines()
    assert (first, json.loads(second)["outcome"]) == ("output", "exited")


def test_a_command_that_cannot_run(pilot):
    (pilot.directory / "plain").write_text("echo ran")
    missing, plain = pilot.run(["no-such-command"]), pilot.run(["./plain"])
    assert (missing.code, missing.outcome, plain.code, plain.outcome) == (127, "refused", 126, "refused")
    assert "command not found" in missing.stderr and "Permission denied" in plain.stderr
    (pilot.directory / "plain").chmod(0o755)
    assert pilot.run(["./plain"]).output == "ran\n"


def test_the_environment_is_the_callers_plus_pilotcgs(pilot):
    env = {
        "LANG": "C",
        "LC_ALL": None,
        "LC_CTYPE": None,
        "ODD": os.fsdecode(b"\xff\nx"),
        "PYTHONHOME": "/nowhere",
    }

    def variables(*prefix):
        process = pilot.spawn([*prefix, "env", "-0"], env=env, stdout=subprocess.PIPE)
        return set(process.communicate()[0].split(b"\0"))

    direct, wrapped = variables(), variables(*pilot.command, "run", "--memory", "64", "--")
    assert direct <= wrapped and all(entry.startswith(b"PILOTCG_") for entry in wrapped - direct)


def test_dispositions_mask_and_descriptors_are_the_callers(pilot):
    def unusual():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.close(0)

    with open(os.devnull) as extra:
        options = {"before": unusual, "pass_fds": [extra.fileno()]}
        for command in (["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
            assert pilot.run(command, popen=options).output == pilot.call(command, **options).stdout


def test_sigpipe_ends_a_pipeline_quietly(pilot):
    run = pilot.run(["sh", "-c", "yes | head -1"])
    assert (run.output, run.stderr) == ("y\n", "")


def test_a_pipe_that_the_payload_closes_reaches_its_end(pilot):
    run = pilot.launch(["sh", "-c", "exec >&-; read line"])
    assert run.line() == "" and run.is_running


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the process", "to its group"])
def test_each_signal_arrives_once(pilot, send):
    run = pilot.launch(COUNTER, popen={"start_new_session": True}).expect("up")
    for name in ("INT", "TERM", "QUIT", "HUP", "ALRM", "IO", "RTMIN", "INT"):
        send(run.process.pid, getattr(signal, "SIG" + name))
        run.expect(f"got {name}")
        wait_for(lambda: "ShdPnd:\t0000000000000000" in open(f"/proc/{run.process.pid}/status").read())  # noqa: SIM115
    run.process.send_signal(signal.SIGUSR2)
    assert run.wait().output == "got USR2\n"


def test_a_group_signal_reaches_a_payload_that_left_the_group(pilot):
    leader = pilot.spawn(["sleep", "1000"], before=os.setpgrp)
    run = pilot.launch(
        ["setsid", *steps(COUNTER)], popen={"before": lambda: os.setpgid(0, leader.pid)}
    ).expect("up")
    os.killpg(leader.pid, signal.SIGUSR2)
    assert run.wait().output == "got USR2\n"


def test_the_terminal_and_job_control_work(pilot):
    shell, terminal = pty.fork()
    if shell == 0:
        os.execvpe(
            "bash",
            ["bash", "--norc", "-i"],
            {**pilot.environment, "PS1": "$ ", "TERM": "dumb", "HISTFILE": ""},
        )
    seen = ""

    def type_and_expect(keys, text):
        nonlocal seen
        os.write(terminal, keys.encode())
        start = len(seen)
        while text not in seen[start:]:
            assert select.select([terminal], [], [], PATIENCE)[0], seen
            seen += os.read(terminal, 4096).decode()

    try:
        payload = steps("trap:INT say:up:now await say:read:it await")
        type_and_expect(
            shlex.join([*pilot.command, "run", "--memory", "64", "--", *payload]) + "\n", "up now"
        )
        pid = pilot.status()["payloads"][0]["pid"]
        type_and_expect("\x03", "got INT")
        type_and_expect("\x1a", "Stopped")
        assert state_of(pid) == "T"
        type_and_expect("fg\n", "await")
        wait_for(lambda: state_of(pid) == "S")
        type_and_expect("\n", "read it")
        type_and_expect("\n", "$ ")
        assert seen.count("got INT") == 1
    finally:
        os.close(terminal)
        with contextlib.suppress(ProcessLookupError):
            os.kill(shell, signal.SIGKILL)
        os.waitpid(shell, 0)


@pytest.mark.parametrize("before", [os.setsid, os.setpgrp, lambda: None], ids=["session", "group", "neither"])
def test_a_payload_leads_what_it_would_have_led(pilot, before):
    command = [
        steps("")[0],
        "-c",
        "import os; print(os.getpid() == os.getsid(0), os.getpid() == os.getpgrp())",
    ]
    assert pilot.run(command, popen={"before": before}).output == pilot.call(command, before=before).stdout


def test_a_script_passes_sigterm_on_to_its_own_group(pilot):
    script = """trap 'trap "" TERM; kill -- -$$; wait; exit 143' TERM; "$@" & wait"""
    run = pilot.launch(
        ["bash", "-c", script, "bash", *steps("trap:TERM:exit:0 say:up hold")],
        popen={"start_new_session": True},
    )
    assert (run.expect("up").end().code, run.output) == (143, "got TERM\n")


@pytest.mark.parametrize("leads", [False, True])
def test_a_notice_to_every_process_is_heard_once_and_costs_no_manager(pilot, leads):
    run, status = (
        pilot.launch("trap:XCPU trap:USR1 " + COUNTER, popen={"start_new_session": leads}).expect("up"),
        pilot.status(),
    )
    for name in ("XCPU", "USR1", "ALRM"):
        family = psutil.Process(run.process.pid).children(recursive=True)
        for pid in sorted(
            [status["manager_pid"], status["watchdog_pid"], run.process.pid, *(p.pid for p in family)]
        ):
            os.kill(pid, getattr(signal, f"SIG{name}"))
        run.expect(f"got {name}")
        run.process.send_signal(signal.SIGRTMIN)  # handled after any copy of the first
        run.expect("got RTMIN")
    for pid in (status["manager_pid"], status["watchdog_pid"], run.process.pid):
        os.kill(pid, signal.SIGUSR2)
    assert run.wait().output == "got USR2\n" and pilot.status()["manager_pid"] == status["manager_pid"]


def test_processes_that_outlive_the_main_one_get_time_then_sigterm_then_sigkill(new_pilot):
    pilot = new_pilot("polling", {"payload": {"linger": "2s"}})
    whole = pilot.run(["bash", "-c", "seq 1000 > >(sleep 0.3; gzip >out.gz)"])
    assert (whole.stderr, pilot.shell("zcat out.gz | wc -l").stdout) == ("", "1000\n")
    stubborn = pilot.run(["sh", "-c", '"$@" & echo $!', "sh", *steps("trap:TERM hold")])
    pid, heard = stubborn.output.split("\n", 1)
    assert (stubborn.code, heard, stubborn.report["leftover_processes"]) == (0, "got TERM\n", 1)
    assert "1 of its processes still ran" in stubborn.stderr and not is_alive(int(pid))


def test_a_process_that_is_killed_while_it_lingers_is_told_of(new_pilot):
    pilot = new_pilot("polling", {"payload": {"linger": "1m"}})
    script = '(while kill -0 $$ 2>/dev/null; do sleep 0.05; done; exec "$@") &'
    run = pilot.run(["sh", "-c", script, "sh", *steps("alloc:200 hold")])
    assert (run.code, run.outcome, run.report["oom_kills"]) == (0, "exited", 1)
    assert "after losing 1 of its processes for lack of memory" in run.stderr


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_closed_descriptors_hinder_neither_run_nor_start(new_pilot, closed):
    pilot = new_pilot("polling", start=False)
    options = {"before": lambda: list(map(os.close, closed))}
    assert pilot.run(["true"], popen=options).outcome == "exited"
    pilot.cli(*pilot.start_arguments(), **options)
    assert pilot.run(["true"], state_dir=pilot.state_dir).code == 0


def test_a_deleted_directory_hinders_only_relative_paths(new_pilot):
    pilot = new_pilot("polling", start=False)

    def from_nowhere(*arguments):
        return pilot.call(
            ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh", *pilot.command, *arguments]
        )

    assert from_nowhere("run", "--memory", "64", "--", "true").returncode == 0
    for flag in ("--report", "--state-dir"):
        done = from_nowhere("run", "--memory", "64", flag, "here", "--", "true")
        assert done.returncode == 125 and "has been deleted" in done.stderr
    assert "has been deleted" in from_nowhere("start", "--state-dir", "here").stderr
    wait_for(lambda: not list(pilot.directory.glob("pilotcg-*")), "no manager to be left")


def test_with_few_descriptors_it_runs_and_says_at_once_when_they_are_used_up(new_pilot):
    pilot = new_pilot("polling", start=False).start(
        before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    for _ in range(12):
        pilot.resident(1, 16)
    refused = pilot.run(["true"], 16)
    assert refused.code == 75 and "ulimit -n" in refused.stderr
