"""A payload under `run` is what it would be without it."""

import contextlib
import json
import os
import pty
import select
import shlex
import signal
import subprocess

import pytest
from support import PATIENCE, state_of, wait_for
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
    run = pilot.launch(["setsid", *steps(COUNTER)], popen={"start_new_session": True}).expect("up")
    os.killpg(run.process.pid, signal.SIGUSR2)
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
