"""`run` with HTCondor's environment. The starter's side is tested on the real one, in tests/glidein."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest
from support import MIB, ROOT, wait_for
from support.pilots import PILOTCG


@pytest.fixture
def sandbox(tmp_path):
    (tmp_path / "job.ad").write_text((ROOT / "tests/data/job.ad").read_text())
    return {
        "_CONDOR_JOB_AD": tmp_path / "job.ad",
        "_CONDOR_MACHINE_AD": ROOT / "tests/data/machine.ad",
        "_CONDOR_WRAPPER_ERROR_FILE": tmp_path / "failure",
        "_CONDOR_CHIRP_CONFIG": tmp_path / "chirp",
        "_CONDOR_JOB_PIDS": "",
    }


def add_to_ad(sandbox, text):
    with open(sandbox["_CONDOR_JOB_AD"], "a") as ad:
        ad.write(text)


def wrapped(pilot, sandbox, command, **flags):
    return pilot.launch(command, None, popen={"env": sandbox}, **{"name": None, **flags})


@contextlib.contextmanager
def chirp_endpoint(sandbox, *, answers):
    heard = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile() as lines:
                    for line in lines:
                        heard.append(line.strip())
                        connection.sendall(b"0\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        sandbox["_CONDOR_CHIRP_CONFIG"].write_text(f"127.0.0.1 {listener.getsockname()[1]} biscuit\n")
        if answers:
            threading.Thread(target=serve, daemon=True).start()
        yield heard


def test_the_request_and_the_opt_ins_come_from_the_ads(pilot, sandbox):
    add_to_ad(
        sandbox,
        'pilotcgwarnsignal = "usr1"\nPilotcgOnWarning = "echo \\"hook ran\\""\n'
        'PilotcgSalvage = "no.txt, ad.log"\nPilotcgPriority = 9\n',
    )
    (pilot.directory / "ad.log").write_text("saved words")
    run = wrapped(pilot, sandbox, "trap:USR1 alloc:300:0.003 hold")
    assert (run.outcome, run.report["name"], run.report["memory"]["limit"]) == (
        "memory_limit",
        "2.0",
        128 * MIB,
    )
    assert run.output == "got USR1\n" and "hook ran" in run.stderr and "saved words" in run.stderr
    assert pilot.entries()[-1]["priority"] == 0


@pytest.mark.parametrize("command", ["exit:3", "raise:SEGV", "alloc:300 hold", ["no-such-command"]], ids=str)
def test_what_is_the_jobs_own_fault_is_not_run_again(pilot, sandbox, command):
    add_to_ad(sandbox, 'PilotcgWarnSignal = "nonsense"\n')
    assert wrapped(pilot, sandbox, command).wait().code not in (0, 125)
    assert not sandbox["_CONDOR_WRAPPER_ERROR_FILE"].exists()


def test_a_refused_job_is_sent_back_and_barred(pilot, sandbox):
    pilot.resident(1, 1000)
    assert wrapped(pilot, sandbox, "exit:0", wait="0.1").wait().code == 75
    assert "there is no room" in sandbox["_CONDOR_WRAPPER_ERROR_FILE"].read_text()
    assert "localhost#2.0#1798170070" in pilot.status()["barred_jobs"]


def test_a_login_joins_and_outlives_its_job_and_a_restart_with_stale_pids_does_not(pilot, sandbox):
    job = wrapped(pilot, sandbox, "say:up await", name="job").expect("up")
    sandbox["_CONDOR_JOB_PIDS"] = job.process.pid
    visitor = wrapped(pilot, sandbox, "say:up await alloc:300 hold", name="sshd").expect("up")
    assert (visitor.status["parent"], pilot.status()["pool"]["booked"]) == (job.status["id"], 128 * MIB)
    assert job.go().outcome == "exited" and visitor.is_running
    assert pilot.status()["pool"]["booked"] == 128 * MIB
    assert visitor.go().outcome == "memory_limit" and pilot.status()["pool"]["booked"] == 0
    assert wrapped(pilot, sandbox, "say:up await", name="again").expect("up").status["parent"] is None


@pytest.mark.parametrize("at_once", [False, True])
def test_the_outcome_is_chirped(pilot, sandbox, at_once):
    add_to_ad(sandbox, f"WantIOProxy = {at_once}\nChirpPilotcgEvictions = 2\n")
    with chirp_endpoint(sandbox, answers=True) as heard:
        wrapped(pilot, sandbox, "alloc:300 hold").wait()
    assert heard[0] == "cookie biscuit" and 'set_job_attr_delayed ChirpPilotcgOutcome "memory_limit"' in heard
    assert any(
        line.startswith('set_job_attr_delayed ChirpPilotcgReason "The\\ payload\\ went') for line in heard
    )
    assert ("set_job_attr ChirpPilotcgSuggestedMemory 192" in heard) == at_once
    assert "set_job_attr_delayed ChirpPilotcgEvictions 2" in heard


def test_a_dead_chirp_endpoint_fails_no_job(pilot, sandbox):
    with chirp_endpoint(sandbox, answers=False):
        run = wrapped(pilot, sandbox, "trap:USR1:exit:0 alloc:300:0.003 hold", warn_signal="USR1")
        assert (run.wait().code, run.stderr) == (0, "")
    assert wrapped(pilot, sandbox, "exit:0").wait().code == 0


def test_a_pilots_own_job_is_never_sent_back_for_a_payload(new_pilot, sandbox):
    pilot = new_pilot("polling", start=False).start(env=sandbox)
    assert pilot.run(["true"], 100_000, popen={"env": sandbox}).code == 125
    assert not sandbox["_CONDOR_WRAPPER_ERROR_FILE"].exists()


def test_the_wrapper_chains_and_keeps_arguments_as_text(pilot, sandbox, tmp_path):
    earlier = tmp_path / "their wrapper's.sh"
    earlier.write_text('#!/bin/sh\necho "inside $PILOTCG_NAME"\nexec "$@"\n')
    earlier.chmod(0o755)
    pilot.cli("htcondor", "configure", tmp_path / "config", "--next-wrapper", earlier)
    assert "\nMEMORY = 1024\n" in (tmp_path / "config/90-pilotcg.config").read_text()
    hostile = {**sandbox, "PYTHONHOME": "/nowhere", "PILOTCG_STATE_DIR": "/nowhere", "PATH": "/nowhere"}
    done = pilot.call([str(tmp_path / "config/pilotcg.d/job-wrapper"), "/bin/echo", "$(id) *"], env=hostile)
    assert done.stdout == "inside 2.0\n$(id) *\n"


def test_no_environment_harms_the_supervisor_and_the_job_gets_all_of_it(pilot, sandbox, tmp_path):
    for name in ("libz.so.1", "libm.so.6", "libexpat.so.1"):
        (tmp_path / name).write_text("not this one")
    assert subprocess.run([sys.executable, "-V"], env={"LD_LIBRARY_PATH": tmp_path}).returncode
    odd = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PYTHONMALLOC": "nonsense",
        "IFS": "e",
        "PS1": "$(exit 1)",
        "a.b-c": "no shell could set this",
        "BASH_FUNC_od%%": "() { exit 1\n}",
        "pilotcg_dump": "mine",
        "BYTES": "\udcff\nEND\n",
        **{f"LARGE{number}": "x" * 100_000 for number in range(10)},
    }
    pilot.cli("htcondor", "configure", tmp_path)
    command = [tmp_path / "pilotcg.d/job-wrapper", "/usr/bin/env", "-0"]
    output = os.fsdecode(subprocess.check_output(command, env={**sandbox, **odd}))
    seen = dict(entry.split("=", 1) for entry in output.split("\0")[:-1])
    assert {name: seen.get(name) for name in odd} == odd
    assert {name for name in seen if not name.startswith("PILOTCG_")} == {*odd, *sandbox}


@pytest.mark.parametrize(
    ("on_failure", "code", "output"), [("refuse", 125, ""), ("run_unmanaged", 0, "ran\n")]
)
def test_a_job_is_not_blamed_when_pilotcgs_python_has_gone(
    new_pilot, sandbox, tmp_path, on_failure, code, output
):
    pilot = new_pilot("polling", {"on_failure": on_failure})
    pilot.cli("htcondor", "configure", tmp_path)
    wrapper = tmp_path / "pilotcg.d/job-wrapper"
    wrapper.write_text(wrapper.read_text().replace(pilot.command[0], "/gone/python"))
    done = pilot.call([wrapper, "/bin/echo", "ran"], env=sandbox)
    assert (done.returncode, done.stdout) == (code, output)
    assert sandbox["_CONDOR_WRAPPER_ERROR_FILE"].exists() == bool(code)


@pytest.mark.parametrize(("code", "is_sent_back"), [(85, False), (3, True)])
def test_only_an_evicted_job_that_checkpoints_leaves_no_error_file(pilot, sandbox, code, is_sent_back):
    add_to_ad(sandbox, "WantFTOnCheckpoint = true\nSuccessCheckpointExitCode = 85\n")
    add_to_ad(sandbox, f'GlobalJobId = "checkpoints#{code}"\n')
    job = wrapped(pilot, sandbox, f"trap:USR1:exit:{code} alloc:90 say:up hold", warn_signal="USR1").expect(
        "up"
    )
    pilot.launch("alloc:380:0.002 hold", 500, priority=1)
    assert (job.outcome, job.code, job.report["checkpointed"]) == ("evicted", code, not is_sent_back)
    assert sandbox["_CONDOR_WRAPPER_ERROR_FILE"].exists() == is_sent_back


def test_the_cron_job_publishes_changes_until_its_reader_leaves(pilot, sandbox, tmp_path):
    pilot.cli("htcondor", "configure", tmp_path)
    with open(tmp_path / "ads", "w") as ads:
        pilot.spawn([str(tmp_path / "pilotcg.d/startd-cron")], stdout=ads)
    published = (tmp_path / "ads").read_text
    job = wrapped(pilot, sandbox, "await")
    wait_for(lambda: 'Name == "slot1_1@glidein@localhost"\nPilotcgState = "running"' in published())
    job.go()
    wait_for(lambda: 'PilotcgState = "idle"' in published())
    assert 'PilotcgMode = "polling"' in published() and os.listdir(tmp_path / "pilotcg.d")


@pytest.mark.parametrize("name", ["_condor_USER_JOB_WRAPPER", "_CONDOR_start", "_condor_NUM_SLOTS_TYPE_1"])
def test_configure_refuses_an_environment_that_would_beat_its_file(pilot, tmp_path, name):
    done = pilot.call(
        [*PILOTCG, "htcondor", "configure", str(tmp_path)], env={name: "1", "_CONDOR_SLOT": "1"}
    )
    assert done.returncode and f"sets {name}, which" in done.stderr and not (tmp_path / "pilotcg.d").exists()
