"""What polling mode must do by hand, where a cgroup would do it for every process at once."""

import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest
from support import LONG, MIB, state_of, wait_for
from support.pilots import PILOTCG, Pilot, steps


def test_a_child_born_as_its_payload_is_frozen_is_frozen_and_thawed_too(new_pilot):
    pilot = new_pilot("polling", {"warning": {"at": 0.25, "grace": "10m"}})
    script = f"""
        {shlex.join(steps("await alloc:120 hold"))} <&0 &
        for i in $(seq 40); do sleep 999 & done
        (while :; do last=$!; sleep 999 & kill -9 $last; done) 2>/dev/null &
        echo $$; wait
    """
    run = pilot.launch(["bash", "-c", script], 300, on_warning=shlex.join(steps("say:hooked until:thaw")))
    shell = psutil.Process(int(run.line()))

    def states():
        return {state_of(child.pid) for child in shell.children(recursive=True)} - {None, "Z", "X"}

    run.go()
    wait_for(lambda: "hooked" in run.stderr)
    wait_for(lambda: states() == {"T"}, "every process to stop")
    (pilot.directory / "thaw").touch()
    wait_for(lambda: "T" not in states(), "every process to go on")


def test_the_pool_of_a_quiet_16000_mib_pilot_reaches_15200(new_pilot):
    pilot = new_pilot("polling", mib=16_000)
    for _ in range(8):
        pilot.resident(1)
    assert pilot.status()["pool"]["limit"] >= 15_200 * MIB


SHARERS = {
    "a child spawned from a second thread": """
        os.mkfifo("fifo")
        slow = [(os.POSIX_SPAWN_OPEN, 0, "fifo", os.O_RDONLY, 0)]
        subprocess.Popen(["sh", "-c", "sleep 2; : <>fifo"])
        threading.Thread(target=lambda: os.posix_spawn("/bin/true", ["true"], {}, file_actions=slow)).start()
    """,
    "children that /proc will not describe": """
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
        for _ in range(3):
            os.fork() or (time.sleep(2), os._exit(0))
        os.wait()
    """,
    "children that come and go": """
        for _ in range(60):
            os.fork() or (time.sleep(0.1), os._exit(0))
            time.sleep(0.02)
    """,
    "children whose parent lets go of it": """
        for _ in range(8):
            children = [os.fork() or (time.sleep(0.3), os._exit(0)) for _ in range(3)]
            del held
            [os.waitpid(child, 0) for child in children]
            held = b'x' * (200 << 20)
    """,
    "daemons": """
        for _ in range(4):
            os.fork() or (os.fork() or time.sleep(1), os._exit(0))
        time.sleep(1.2)
    """,
    "one file mapped twice": """
        del held
        file = open(f"/dev/shm/twice-{os.getpid()}", "w+b")
        os.unlink(file.name), file.truncate(200 << 20)
        for block in [mmap.mmap(file.fileno(), 0) for _ in range(2)]:
            block[::4096] = bytes(len(block) // 4096)
            globals()[id(block)] = block
        time.sleep(1)
    """,
    "workers on one shared mapping": """
        del held
        block = mmap.mmap(-1, 200 << 20)
        for _ in range(4):
            os.fork() or ([block.__setitem__(i, 1) for i in range(0, len(block), 4096)], time.sleep(1), os._exit(0))
        os.wait()
    """,
}


@pytest.mark.parametrize("kind", SHARERS)
def test_shared_memory_counts_once(pilot, tmp_path, kind):
    start = "import ctypes, mmap, os, subprocess, threading, time\nheld = b'x' * (200 << 20)\nif True:"
    run = pilot.run([sys.executable, "-c", start + SHARERS[kind]], 300, popen={"cwd": tmp_path})
    assert (run.outcome, run.code) == ("exited", 0) and run.report["memory"]["peak"] < 300 * MIB


def test_what_forks_allocate_before_they_are_first_seen_does_count(pilot):
    program = """if True:
        import os, time
        for _ in range(24):
            if os.fork() == 0:
                held = b"x" * (5 << 20)
                break
        time.sleep(999)
    """
    assert pilot.run([sys.executable, "-c", program], 120).outcome == "memory_limit"


def test_shared_memory_of_one_process_counts(pilot):
    assert pilot.run("shared:200 hold", 100).outcome == "memory_limit"


def test_pages_that_forked_workers_make_their_own_do_count(pilot):
    program = """if True:
        import os, time
        held = bytearray(b"x" * (100 << 20))
        for _ in range(3):
            if os.fork() == 0:
                time.sleep(0.3)
                held[::4096] = bytes(len(held) // 4096)
                break
        time.sleep(999)
    """
    assert pilot.run([sys.executable, "-c", program], 300).outcome == "memory_limit"


@pytest.mark.parametrize("crowd", [f"alloc:{1000 if LONG else 200} forks:750", "threads:4000"])
def test_a_crowded_payload_costs_no_manager_and_no_neighbours_limit(new_pilot, crowd):
    """How soon the limit holds is for the benchmark. Here the runaways stop by themselves, far above it."""
    pilot = new_pilot("polling", mib=4000)
    limit = 256 if "threads" in crowd else 1400 if LONG else 600
    crowded = pilot.launch(f"{crowd} say:up await alloc:1200:0.004 say:survived hold", limit).expect("up")
    for _ in range(3):
        neighbour = pilot.run("alloc:600:0.005 say:survived hold", 100)
        assert (neighbour.outcome, neighbour.output) == ("memory_limit", "")
    assert crowded.is_running and (crowded.go().outcome, crowded.output) == ("memory_limit", "")
    assert pilot.status()["totals"]["managers"] == 1 and pilot.entries()[-1]["report"] == crowded.report


@pytest.fixture
def in_shm():
    path = Path(f"/dev/shm/pilotcg-test-{os.getpid()}")
    yield path
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("mode_of_opening", ["rb", "r+b"])
@pytest.mark.parametrize("is_made_later", [False, True])
def test_a_payload_is_not_charged_for_what_it_only_shares(pilot, in_shm, mode_of_opening, is_made_later):
    program = f"""if True:
        import mmap, os, sys
        print("up", flush=True), sys.stdin.readline()
        file = open({str(in_shm)!r}, {mode_of_opening!r})
        table = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ)
        table[::4096]
        print("read", flush=True), sys.stdin.readline()
    """
    if not is_made_later:
        in_shm.write_bytes(bytes(200 * MIB))
    run = pilot.launch([sys.executable, "-c", program], 100).expect("up")
    if is_made_later:
        await_looks(run)
        in_shm.write_bytes(bytes(200 * MIB))
    await_looks(run)
    await_looks(run.go().expect("read"))
    assert run.go().outcome == "exited" and run.report["memory"]["peak"] < 30 * MIB and in_shm.exists()


def await_looks(run):
    age = run.status["wall_seconds"]
    wait_for(lambda: run.status["wall_seconds"] > age + 1)


MAKERS = {
    "deleted files": "tempfile.TemporaryFile(dir='/dev/shm')",
    "memory files": "open(ctypes.CDLL(None).memfd_create(b'batch', 0), 'wb')",
}


@pytest.mark.parametrize("kind", MAKERS)
def test_memory_that_it_made_counts_though_it_is_not_mapped(pilot, kind):
    program = f"""if True:
        import ctypes, tempfile, time
        waiting = []
        for _ in range(12):
            waiting.append({MAKERS[kind]})
            waiting[-1].write(bytes(16 << 20)), time.sleep(0.1)
        time.sleep(999)
    """
    assert pilot.run([sys.executable, "-c", program], 100).outcome == "memory_limit"


def test_a_process_that_proc_hides_is_named_as_a_limitation():
    as_a_user = ["setpriv", "--bounding-set", "-all"] * (os.geteuid() == 0)  # root may read every process
    with Pilot("polling", command=[*as_a_user, *PILOTCG]).start() as pilot:
        assert len(pilot.status()["limitations"]) == 1
        hide = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); held = b'x' * (40 << 20); input()"
        pilot.launch([sys.executable, "-c", hide], 100)
        wait_for(lambda: "undumpable" in str(pilot.status()["limitations"]))


def test_a_hold_leaves_the_job_as_it_was(pilot):
    """Its own stopped process stays stopped, and a shell with job control sees nothing stop."""
    script = f"""set -m; sleep 999 & kill -STOP $!; stopped=$!
        {shlex.join(steps("alloc:88 until:hooked sleep:0.5"))}; echo $? $(ps -o state= -p $stopped); kill -9 $stopped"""
    run = pilot.run(["bash", "-c", script], 100, on_warning="sleep 0.5; touch hooked")
    (pilot.directory / "hooked").unlink()
    assert run.output == "0 T\n"


def test_a_payload_that_has_long_slept_is_seen_as_soon_as_it_forks_a_runaway(pilot):
    """After 13 s its next look is 6 s away. The runaway would have ended by then."""
    script = f"echo up; read line; {shlex.join(steps('alloc:300:0.005 say:survived'))}; exit"
    run = pilot.launch(["sh", "-c", script]).expect("up")
    wait_for(lambda: pilot.status(fresh=False)["payloads"][0]["wall_seconds"] > 13)
    assert (run.go().outcome, run.output) == ("memory_limit", "")
