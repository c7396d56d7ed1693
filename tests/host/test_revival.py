"""There is one manager, it has the pilot's limits, and any of the pilot's commands brings it back."""

import contextlib
import os
import resource
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest
from support import PATIENCE, is_alive, wait_for
from support.pilots import PILOTCG

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def kill_keepers(pilot):
    status = pilot.status()
    os.killpg(status["watchdog_pid"], signal.SIGKILL)
    wait_for(lambda: not is_alive(status["manager_pid"]) and not is_alive(status["watchdog_pid"]))


def managers_of(pilot):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_ours = os.readlink(f"/proc/{process.pid}/fd/2").startswith(str(pilot.state_dir))
            found += [process] if is_ours and "pilotcg.manager.main" in process.cmdline() else []
    return found


def test_keepers_that_died_while_idle_come_back_once_and_keep_their_totals(new_pilot):
    pilot = new_pilot("polling")
    pilot.run(["true"])
    before = pilot.status()
    kill_keepers(pilot)
    assert [run.wait().code for run in [pilot.launch(["true"]) for _ in range(4)]] == [0] * 4
    after = pilot.status()
    assert (after["pilot_id"], after["totals"]["outcomes"]) == (before["pilot_id"], {"exited": 5})
    assert len(pilot.entries()) == 5 and len(managers_of(pilot)) == 1


def test_a_stopped_manager_and_one_whose_pilot_has_gone_stay_away(new_pilot):
    stopped, orphaned = new_pilot("polling"), new_pilot("polling", start=False)
    stopped.cli("stop")
    with subprocess.Popen(["sleep", "999"]) as owner:
        kill_keepers(orphaned.start(None, "--pilot-pid", owner.pid))
        owner.kill()
    assert [pilot.run(["true"]).code for pilot in (stopped, orphaned)] == [125, 125]


def test_a_manager_that_came_back_under_a_jobs_limits_makes_way_for_one_with_the_pilots(new_pilot):
    def narrow():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        os.sched_setaffinity(0, {0})
        os.nice(19)

    as_a_user = ["setpriv", "--bounding-set", "-all"] * (os.geteuid() == 0)  # root could undo those
    pilot = new_pilot("polling", command=[*as_a_user, *PILOTCG])
    first = pilot.resident(1, popen={"before": narrow})
    kill_keepers(pilot)
    wait_for(
        lambda: "adopted 1" in pilot.log and '"is_narrowed":true' in (pilot.home / "pilot.json").read_text()
    )
    assert pilot.run(["true"]).code == 0
    (manager,) = managers_of(pilot)
    own = psutil.Process()
    assert (manager.nice(), manager.cpu_affinity()) == (own.nice(), own.cpu_affinity())
    assert manager.rlimit(resource.RLIMIT_NOFILE)[1] == own.rlimit(resource.RLIMIT_NOFILE)[1]
    assert first.go().outcome == "exited" and pilot.entries()[-1]["report"] == first.report


def test_keepers_that_come_back_beside_nested_runs_are_no_payloads(new_pilot):
    pilot = new_pilot("polling")
    nested = shlex.join([*pilot.command, "run", "--memory", "10", "--", "sh", "-c", "echo up; read line <&3"])
    outer = pilot.launch(["sh", "-c", f"exec 3<&0; {nested} & {nested} & wait"], 60).expect("up").expect("up")
    for _ in range(3):
        kill_keepers(pilot)
        wait_for(lambda: managers_of(pilot))
        assert psutil.Process(pilot.status()["watchdog_pid"]).ppid() != outer.process.pid
    assert (outer.go().go().outcome, outer.report["leftover_processes"]) == ("exited", 0)


@as_root
@pytest.mark.parametrize("mishap", ["cat /dev/zero >filler", "chattr +i . || mount -o remount,ro ."])
def test_on_a_full_or_read_only_disk_there_is_one_manager_and_one_report(new_pilot, mishap):
    pilot = new_pilot("polling", start=False)
    pilot.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", pilot.state_dir], check=True)
    try:
        run = pilot.start().resident(1)
        subprocess.run(mishap, shell=True, cwd=pilot.state_dir, capture_output=True)
        kill_keepers(pilot)
        status = pilot.status()
        os.kill(status["watchdog_pid"], signal.SIGSTOP)  # so that the restart takes a while
        os.kill(status["manager_pid"], signal.SIGKILL)
        assert run.go().outcome == "exited" and len(managers_of(pilot)) == 1
        assert "1 exited" in pilot.cli("stop").stderr and not managers_of(pilot)
    finally:
        subprocess.run(["umount", "--lazy", pilot.state_dir], check=True)


def test_a_manager_without_a_known_pilot_ends_after_its_shell_and_the_next_run_brings_it_back(new_pilot):
    pilot = new_pilot("polling", start=False)
    pilotcg, pilot.environment["PILOTCG_STATE_DIR"] = shlex.join(pilot.command), pilot.state_dir
    script = f'eval "$(timeout 60 {pilotcg} start --memory 300 | cat)"; {pilotcg} run --memory 50 -- true; read line'
    with pilot.spawn(["bash", "-c", script], stdin=subprocess.PIPE) as shell:
        wait_for(lambda: pilot.state_dir.exists() and pilot.entries())
        assert f'"starter":[{shell.pid},' in (pilot.state_dir / "plan.json").read_text()
    wait_for(lambda: not managers_of(pilot), "the manager to end")
    assert pilot.cli("status", expect=1) and pilot.run(["true"]).code == 0
    assert "2 exited" in pilot.cli("stop").stderr


def test_a_stop_just_after_the_directory_was_deleted_still_prints_the_journal(new_pilot):
    pilot = new_pilot("polling")
    run = pilot.run(["true"])
    manager = pilot.signal_manager(signal.SIGSTOP)  # or it would make the directory again first
    shutil.rmtree(pilot.state_dir)
    with open(pilot.directory / "log", "w") as log:
        stop = pilot.spawn([*pilot.command, "stop", "--print-journal"], stderr=log)
    wait_for(lambda: stop.poll() is not None or psutil.Process(stop.pid).net_connections("unix"))
    os.kill(manager, signal.SIGCONT)
    assert stop.wait(PATIENCE) == 0
    assert run.name in pilot.cli("history", "--json", "--journal", "log").stdout
