"""Warnings before a kill, hooks, and salvage after one."""

import shlex
import sys

import pytest
from support import MIB, ROOT, wait_for
from support.pilots import steps

# Sampling cannot promise a warning at full speed, so the host's runaways pause after each MiB.
PACE = {"polling": 0.003}


def runaway(pilot, mib=300):
    return f"alloc:{mib}:{PACE.get(pilot.mode, 0)} hold".replace(":0 ", " ")


@pytest.mark.both_modes
def test_a_runaway_is_warned_and_then_killed(pilot):
    run = pilot.run(f"trap:USR1 {runaway(pilot)}", warn_signal="USR1")
    assert (run.output, run.outcome, run.report["warnings"]) == ("got USR1\n", "memory_limit", 1)
    assert 0 < run.report["grace_seconds"] < run.report["wall_seconds"]
    assert "it was warned" in run.stderr and "largest processes" in run.stderr


@pytest.mark.parametrize(
    "script", ['"$@"; echo "script went on"', 'trap "echo script went on" EXIT; "$@"; :']
)
@pytest.mark.long
def test_the_signal_reaches_the_program_and_spares_its_wrapper_script(pilot, script):
    run = pilot.run(
        ["bash", "-c", script, "bash", *steps(f"trap:USR1:exit:0 {runaway(pilot)}")], warn_signal="USR1"
    )
    assert (run.output, run.code) == ("got USR1\nscript went on\n", 0)


def test_a_warning_that_nobody_handles_harms_nobody(pilot):
    run = pilot.launch("alloc:88 say:up await", 100, warn_signal="USR2").expect("up")
    wait_for(lambda: run.status["warnings"])
    assert (run.go().outcome, run.code) == ("exited", 0)


def test_a_payload_that_backs_off_is_warned_again_later(pilot):
    run = pilot.launch("trap:USR1 " + "alloc:88 await free:88 say:freed await " * 2, 100, warn_signal="USR1")
    for _ in range(2):
        run.expect("got USR1")
        wait_for(lambda: run.status["state"] == "warned")
        run.go().expect("freed")
        wait_for(lambda: run.status["state"] == "running")
        run.go()
    assert (run.outcome, run.report["warnings"]) == ("exited", 2)


@pytest.mark.both_modes
def test_the_payload_is_frozen_while_its_hook_runs(pilot):
    frozen = (
        'grep -q "^frozen 1" "$PILOTCG_CGROUP/cgroup.events"'
        if pilot.slot
        else "grep -q '^State:.T' /proc/$PILOTCG_PID/status"
    )
    hook = f'until {frozen}; do sleep 0.05; done; echo "hook: $PILOTCG_WARNING_REASON $PILOTCG_MEMORY_LIMIT"'
    run = pilot.run(runaway(pilot), on_warning=hook)
    assert (run.outcome, run.output) == ("memory_limit", "")
    assert f"hook: limit {64 * MIB}" in run.stderr


def test_a_hook_is_bounded_in_time_and_in_memory(new_pilot, mode):
    pilot = new_pilot(mode, {"warning": {"grace": "3s"}})
    for hook in ("exec sleep 1000", "exec " + shlex.join(steps("alloc:600 hold"))):
        run = pilot.launch("alloc:88 await", 100, on_warning=hook)
        wait_for(lambda run=run: "--on-warning command failed" in run.stderr)
        assert run.go().outcome == "exited"
    pilot.assert_settled()


def test_a_victim_is_warned_before_its_eviction(pilot):
    room = pilot.status()["pool"]["limit"] // MIB
    victim = pilot.launch(f"trap:TERM:exit:3 alloc:{room // 2} say:up hold", room, warn_signal="TERM").expect(
        "up"
    )
    protected = pilot.launch(f"alloc:{room * 6 // 10}:0.002 say:up await", room, priority=1)
    assert (victim.outcome, victim.code, victim.output) == ("evicted", 3, "got TERM\n")
    assert protected.expect("up").go().outcome == "exited"


def test_a_victim_that_ignores_its_warning_is_evicted_all_the_same(pilot):
    room = pilot.status()["pool"]["limit"] // MIB
    victim = pilot.launch(f"trap:USR1 alloc:{room // 2} say:up hold", room, warn_signal="USR1").expect("up")
    protected = pilot.launch(f"alloc:{room * 7 // 10} say:up await", room, priority=1)
    assert (victim.outcome, victim.output, victim.report["warnings"]) == ("evicted", "got USR1\n", 1)
    assert protected.expect("up").go().outcome == "exited"


def test_a_log_written_just_before_the_kill_is_salvaged_whole(pilot):
    saved = pilot.directory / "saved"
    command = f"write:whole.log:3 {runaway(pilot)}"
    run = pilot.run(command, salvage=["whole.log"], salvage_dir=saved)
    assert (run.outcome, run.report["salvaged"]) == ("memory_limit", [str(saved / "whole.log")])
    assert (saved / "whole.log").read_bytes() == b"x" * 3 * MIB
    assert pilot.entries()[-1]["report"] == run.report


@pytest.mark.long
def test_without_a_directory_a_bounded_tail_goes_to_standard_error(pilot):
    script = r'seq 100000 >tail.log; printf "marker \033[31m\n" >>tail.log; exec "$@"'
    run = pilot.run(["sh", "-c", script, "sh", *steps(runaway(pilot))], salvage=["tail.*"])
    assert "100000\nmarker \\x1b[31m\n" in run.stderr and "memory limit" in run.stderr
    assert len(run.stderr) < 20_000


@pytest.mark.long
def test_a_python_payload_reads_its_use_and_hears_its_warning(pilot):
    program = f"""if True:
        import os, sys, time
        sys.path.insert(0, {str(ROOT / "src")!r})
        from pilotcg import payload
        print(payload.memory().limit, flush=True)
        assert payload.on_warning(lambda memory: os._exit(7 if memory.share > 0.8 else 8))
        held = [(b"x" * 2**20, time.sleep(0.005)) for _ in range(300)]
    """
    run = pilot.run([sys.executable, "-IS", "-c", program], 100, warn_signal="USR1")
    assert (run.output, run.code) == (f"{100 * MIB}\n", 7)


@pytest.mark.long
@pytest.mark.parametrize("listens", [False, True])
def test_a_script_that_traps_the_signal_gets_it_and_a_program_below_only_by_saying_so(pilot, listens):
    """Without `on_warning`, the handler stands for one that a library such as ROOT has set unasked."""
    program = f"""if True:
        import os, signal, sys, time
        sys.path.insert(0, {str(ROOT / "src")!r})
        from pilotcg import payload
        heard = []
        payload.on_warning(heard.append) if {listens} else signal.signal(signal.SIGUSR2, lambda *_: heard.append(1))
        held = b"x" * (84 << 20)
        while not os.path.exists("trapped{listens}") or {listens} > len(heard):
            time.sleep(0.05)
        print(len(heard))
    """
    script = f'trap "touch trapped{listens}" USR2; "$@" & until wait; do :; done'
    run = pilot.run(["bash", "-c", script, "", sys.executable, "-ISc", program], 100, warn_signal="USR2")
    assert (run.output, len(run.report["signalled"])) == (f"{listens:d}\n", 1 + listens)
