"""Time that is the job's is not cut short by pilotcg's timers."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from support import PATIENCE, is_alive, wait_for
from support.pilots import steps

IMPATIENT = {"warning": {"grace": "0.5s"}, "payload": {"linger": "0.5s", "linger_max": "5s"}}
SAVER = """if True:
    import os, signal, time
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN), time.sleep(3.5), print("saved", flush=True), os._exit(0)
    signal.signal(signal.SIGTERM, save), print("up", flush=True), time.sleep(999)
"""


@pytest.mark.parametrize(
    "way",
    ["plain", "under a script that dies", "under a script that dies first", "the pilot dies", "foreground"],
)
def test_a_payload_has_all_of_the_sites_grace(new_pilot, way):
    pilot = new_pilot("polling", start=False)
    owner = pilot.spawn(["sleep", "999"])
    if way == "foreground":
        command = [*pilot.command, *map(str, pilot.start_arguments(IMPATIENT)), "--foreground"]
        owner = pilot.spawn(command, stdout=subprocess.PIPE)
        owner.stdout.read()
    else:
        pilot.start(IMPATIENT, "--pilot-pid", owner.pid)
    script = ["sh", "-c", '"$@"; exit', "sh"] if "script" in way else []
    run = pilot.launch([*script, sys.executable, "-c", SAVER], state_dir=pilot.state_dir).expect("up")
    status, supervisor = pilot.status(), psutil.Process(run.process.pid)
    keepers = [status["watchdog_pid"], status["manager_pid"]] if way != "the pilot dies" else []
    pilots = [owner.pid] if way in ("the pilot dies", "foreground") else []
    for pid in (
        *(each.pid for each in supervisor.children(recursive=True)),
        supervisor.pid,
        *keepers,
        *pilots,
    ):
        if pid == supervisor.pid and "first" in way:
            wait_for(lambda: not psutil.pid_exists(status["payloads"][0]["pid"]), "the script to be reaped")
        with contextlib.suppress(ProcessLookupError):  # the supervisor dismisses its own helpers
            os.kill(pid, signal.SIGTERM)
    assert (run.wait().output, run.report["cause"], run.report["terminated"]) == ("saved\n", None, True)
    wait_for(lambda: not is_alive(status["manager_pid"]), "the manager to end")


LEFTOVERS = {
    "one that writes": ("for n in $(seq 12); do echo $n; sleep 0.2; done; echo whole", True),
    "one that computes": (shlex.join(steps("burn:1.5 say:whole")), True),
    "an idle one": ("sleep 3; echo whole", False),
    "one that never ends": ("while echo; do sleep 0.1; done", False),
}


@pytest.mark.parametrize("kind", LEFTOVERS)
def test_a_leftover_is_waited_for_while_it_makes_progress(new_pilot, kind):
    script, is_whole = LEFTOVERS[kind]
    run = new_pilot("polling", IMPATIENT).run(["bash", "-c", f"({script}) &"])
    assert ("whole" in run.output, run.report["leftover_processes"] == 0) == (is_whole, is_whole)


def test_a_python_pilots_payload_stays_in_its_session(tmp_path):
    program = """if True:
        import os
        from pilotcg.pilot import Pilot
        with Pilot.start(memory="400M", mode="polling", state_dir=".") as pilot:
            pilot.run(["sh", "-c", "ps -o sid=,pgid= $$"], memory=50).wait()
    """
    options = {"start_new_session": True, "cwd": tmp_path, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **options) as pilot:
        session, group = map(int, pilot.communicate(timeout=PATIENCE)[0].split())
    assert session == pilot.pid != group


def test_a_hook_does_not_stop_a_traced_process(pilot):
    tracer = """if True:
        import ctypes, os
        if (child := os.fork()) == 0:
            ctypes.CDLL(None).ptrace(0, 0, 0, 0)  # PTRACE_TRACEME
            held = b"x" * (82 << 20)
            while not os.path.exists("hooked"):
                os.sched_yield()
            os._exit(0)
        print(os.waitpid(child, 0)[1])  # as a debugger does, it would hear of any signal
    """
    run = pilot.run(
        [os.path.realpath(sys.executable), "-ISc", tracer], 95, on_warning="sleep 0.3; touch hooked"
    )
    (pilot.directory / "hooked").unlink()
    assert run.output == "0\n"
