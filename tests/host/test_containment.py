"""Everything else that a job can set. The container here is a mount namespace that hides the pilot's files."""

import json
import shlex
import socket

import pytest
from support.pilots import steps
from support.programs import sandbox_for

RUNAWAY = "alloc:300:0.003 hold"
HIDE = "unshare -rm sh -c 'mount -t tmpfs none ../private && exec \"$@\"' sh"


def wrapper(pilot, text):
    (path := pilot.directory / "wrapper").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def with_hook(pilot, source="ad", **flags):
    hook = "cat ../private/token; echo hook ran"
    _, popen = sandbox_for(pilot, f'PilotcgOnWarning = "{hook}"\n' * (source == "ad"))
    if source != "ad":
        popen["env"].update(PILOTCG_ON_WARNING=hook, PILOTCG_SALVAGE="../private/*", PILOTCG_PAYLOAD_ID="1-1")
    return pilot.run(flags.pop("command", RUNAWAY), popen=popen, **flags).stderr


@pytest.mark.parametrize("source", ["ad", "environment"])
@pytest.mark.parametrize("how", ["exec", ""], ids=["exec", "child"])
def test_a_hook_sees_what_the_job_sees(pilot, source, how):
    told = with_hook(pilot, source, wrapper=wrapper(pilot, f'{how} {HIDE} "$@"'))
    assert "hook ran" in told and "canary" not in told


@pytest.mark.parametrize("text", ['exec "$@"', '"$@"; exit $?'])
def test_a_job_in_no_container_keeps_its_hook(pilot, text):
    assert "canaryhook ran" in with_hook(pilot, wrapper=wrapper(pilot, text))


@pytest.mark.parametrize(
    "text",
    [f'{shlex.join(steps(RUNAWAY))}; exec {HIDE} "$@"', f"exec setpriv --nnp {shlex.join(steps(RUNAWAY))}"],
    ids=["not yet inside", "restrained"],
)
def test_where_pilotcg_cannot_tell_the_hook_does_not_run_and_the_owner_is_told(pilot, text):
    told = with_hook(pilot, wrapper=wrapper(pilot, text), command=["true"])
    assert "it did not run, because" in told and "hook ran" not in told


@pytest.mark.parametrize(("rule", "words"), [("anywhere", "canaryhook ran"), ("never", "runs no hooks")])
def test_the_operator_may_choose_otherwise(new_pilot, rule, words):
    pilot = new_pilot("polling", {"htcondor": {"job_hooks": rule}})
    assert words in with_hook(pilot, wrapper=wrapper(pilot, f'exec {HIDE} "$@"'))


def test_the_pilots_own_flags_are_free(pilot):
    _, popen = sandbox_for(pilot)
    flags = {
        "on_warning": "cat ../private/token",
        "salvage": ["../private/*"],
        "wrapper": wrapper(pilot, f'exec {HIDE} "$@"'),
    }
    assert pilot.run(RUNAWAY, popen=popen, **flags).stderr.count("canary") == 2


def test_a_job_cannot_widen_its_sandbox_through_its_environment(pilot):
    _, popen = sandbox_for(pilot, 'PilotcgSalvage = "../private/token"')
    popen["env"]["_CONDOR_SCRATCH_DIR"] = pilot.directory
    told = pilot.run(RUNAWAY, popen=popen, batch_job=True).stderr
    assert "in the job's sandbox" in told and "canary" not in told


def test_a_job_cannot_aim_the_wrappers_files_or_join_a_stranger(pilot):
    stranger = pilot.resident(1)
    _, popen = sandbox_for(pilot)
    token = pilot.directory / "private/token"
    popen["env"].update(_CONDOR_WRAPPER_ERROR_FILE=token, _CONDOR_JOB_PIDS=stranger.process.pid)
    assert pilot.launch("say:up await", popen=popen).expect("up").status["parent"] is None
    assert pilot.run(["true"], 5000, popen=popen).code == 125 and token.read_text() == "canary"


def test_a_managers_abstract_socket_tells_a_payload_only_its_own_figures(pilot):
    name = f"\0pilotcg-own-{pilot.status()['pilot_id']}"
    with socket.socket(socket.AF_UNIX) as outsider:
        outsider.connect(name)
        assert json.loads(outsider.recv(999))["kind"] == "denied"
    program = f"""if True:
        import socket
        manager = socket.socket(socket.AF_UNIX)
        manager.connect({name!r})
        manager.send(b'{{"op": "status"}}\\n')
        print(manager.recv(999).decode())
    """
    assert "unknown request" in pilot.run([steps("")[0], "-c", program]).output
