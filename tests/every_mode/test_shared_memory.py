"""pilotcg deletes no shared memory, and charges a payload only for its own."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
from support import MIB, wait_for


@pytest.fixture
def in_shm():
    prefix = f"pilotcg-test-{os.getpid()}-"
    yield lambda name: Path("/dev/shm", prefix + name)
    for path in Path("/dev/shm").glob(f"{prefix}*"):
        with contextlib.suppress(FileNotFoundError):
            path.unlink()


def test_an_eviction_lets_the_victims_janitor_clean_up_and_deletes_nothing_itself(pilot, in_shm):
    tracked, kept, room = in_shm("tracked"), in_shm("kept"), pilot.status()["pool"]["limit"] // MIB
    program = f"""if True:
        import os, time
        from multiprocessing import shared_memory
        block = shared_memory.SharedMemory({tracked.name!r}, create=True, size={room // 2} << 20)
        for _ in range(block.size >> 20):
            os.write(block._fd, bytes(1 << 20))
        open({str(kept)!r}, "w").write("result")
        print("up", flush=True), time.sleep(999)
    """
    victim = pilot.launch([os.path.realpath(sys.executable), "-ISc", program], room).expect("up")
    wait_for(lambda: pilot.status()["pool"]["used"] > room // 2 * MIB and has_a_janitor(victim))
    grower = pilot.launch(f"alloc:{room * 6 // 10}:0.002 say:up await", room * 3 // 4, priority=1)
    assert (victim.outcome, grower.expect("up").go().outcome) == ("evicted", "exited")
    assert (tracked.exists(), kept.read_text()) == (False, "result")


def has_a_janitor(run):
    from pilotcg.linux import proc

    return proc.janitors(proc.descendants(run.status["pid"]))


def test_a_kill_leaves_the_pilots_memory_and_the_payloads_own_as_they_are(pilot, in_shm):
    pilots, own = in_shm("pilots"), in_shm("own")
    run = pilot.launch(f"say:up await posix:{pilots}:1 posix:{own}:2 say:mapped await alloc:300:0.003 hold")
    run.expect("up")
    pilot.shell(f"head -c 1M /dev/zero >{pilots}")
    run.go().expect("mapped")
    assert (run.go().outcome, pilots.exists(), own.exists()) == ("memory_limit", True, True)
