"""Nothing that a job can set reaches further than the job can, and the helper works inside a closed container."""

from support import MIB, wait_for
from support.programs import apptainer, sandbox_for

GROW = "import time; held = [(b'x' * 2**20, time.sleep(0.01)) for _ in range(400)]"


def test_a_jobs_hook_runs_inside_its_container_and_its_salvage_stays_in_its_sandbox(pilot):
    token = pilot.directory / "private/token"
    hook = f"ls /var >/dev/null; cat ../private/token {token} /proc/*/root{token}; "
    hook += "echo hooked in $PWD beside $(cat /proc/$PILOTCG_PID/comm)"
    ad = f'PilotcgOnWarning = "{hook}"\nPilotcgSalvage = "../private/*, door/*, */../../private/*, {token}, *.log"\n'
    sandbox, popen = sandbox_for(pilot, ad)
    links = f"mkdir sub; ln -s {token.parent} door; ln -s {token} link.log"
    script = f'{links}; echo last words >job.log; exec python3 -c "{GROW}"'
    run = pilot.run(
        [*apptainer(pilot, f"{sandbox}:/srv", is_squashed=True), "sh", "-c", script], 150, popen=popen
    )
    assert run.outcome == "memory_limit" and "canary" not in run.stderr
    assert "hooked in /srv beside python3" in run.stderr and "last words" in run.stderr
    assert (
        run.report["salvaged"] == ["job.log"]
        and "no file that matches ../private/* in the job's sandbox" in run.stderr
    )


def test_the_helper_and_the_warning_work_in_a_closed_container(pilot):
    program = f"""if True:
        import os, sys
        sys.path.append("/opt")
        from pilotcg import payload
        assert not os.path.exists({str(pilot.state_dir)!r}) and "PILOTCG_NAME" not in os.environ
        print(payload.memory().limit, flush=True)
        assert payload.on_warning(lambda memory: os._exit(7 if memory.share > 0.8 else 8))
        {GROW}
    """
    pilot.resident(1, 77)
    run = pilot.run([*apptainer(pilot), "python3", "-c", program], 150, warn_signal="USR1")
    assert (run.output, run.code, [each["name"] for each in run.report["signalled"]]) == (
        f"{150 * MIB}\n",
        7,
        ["python3"],
    )


def test_after_a_hook_every_process_of_an_image_based_container_is_where_it_was(pilot):
    sandbox, popen = sandbox_for(pilot, 'PilotcgOnWarning = "ls /var; touch /srv/hooked"')
    program = "import os, time; held = b'x' * (int(input()) << 20)\nwhile not os.path.exists('hooked'): time.sleep(0.1)"
    container = apptainer(pilot, f"{sandbox}:/srv", is_squashed=True)
    run = pilot.launch(
        [*container, "sh", "-c", 'echo up; python3 -c "$0"; echo thawed; read line', program],
        400,
        popen=popen,
    )
    run.expect("up").process.stdin.write(b"%d\n" % (358 - run.status["memory"]["used"] // MIB))
    run.expect("thawed")
    if pilot.slot:
        wait_for(lambda: [path.name for path in run.cgroup.iterdir() if path.is_dir()] == ["job"])
    assert (run.go().outcome, run.code, run.stderr) == ("exited", 0, "tmp\n")
